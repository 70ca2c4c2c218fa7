"""Both learning policies time a task's variants, and use the fastest."""

from collections import Counter

import pytest

import dselect as ds
from dselect.testing import SimulatedDevice, Simulator


class VariantSimulator(Simulator):
    """A job takes as many seconds as its implementation returns."""

    def submit(self, resource, job):
        self.call_after(seconds := job.run(), lambda: job.finish(None, seconds))


SORT = ds.Task("sort", work=lambda size: size).extend(
    simulated={
        "insertion": lambda device, size: device.seconds * (1e-4 + size * 1e-5),
        "radix": lambda device, size: device.seconds * (5e-3 + size * 1e-6),
    }
)


@pytest.fixture(params=[ds.AutoTunePolicy, ds.EarliestFinishPolicy])
def session(request, tmp_path):
    def run(task, sizes, way="alone", slowness=(1,)):
        simulator = VariantSimulator(SimulatedDevice(f"d{each}", each) for each in slowness)
        submissions = []
        with request.param(simulator.resources, backend=simulator, store=tmp_path / "s") as policy, simulator:
            for size in sizes:
                submissions.append(
                    policy.enqueue(task, size) if way == "enqueue" else simulator.place(policy, task, size)
                )
                if way == "alone":
                    simulator.drain()
        return submissions

    return run


def variants(submissions):
    return [each.variant for each in submissions]


def test_each_size_gets_its_fastest_variant(session):
    chosen = variants(session(SORT, [10] * 8 + [10**5] * 8 + [30, 10**4, 3, 10**6]))
    assert chosen[:4] == ["insertion", "radix"] * 2
    assert chosen[-4:] == ["insertion", "radix"] * 2


def test_a_variant_is_chosen_with_its_resource(session):
    last = session(SORT, [10**5] * 12, slowness=(3, 1))[-1]
    assert (last.resource_name, last.variant) == ("d1", "radix")
    assert "'d1' with 'radix' was chosen" in last.explain()
    assert "'d3' with 'insertion': predicted 3.00 s" in last.explain()


def test_an_enqueued_burst_soon_settles_on_the_fastest(session):
    assert Counter(variants(session(SORT, [10**5] * 100, "enqueue")))["radix"] > 90


def test_what_is_learned_is_stored(session):
    session(SORT, [10] * 8 + [10**5] * 8)
    assert variants(session(SORT, [10**5, 10, 20, 10**4])) == ["radix", "insertion", "insertion", "radix"]


def test_only_a_new_variant_is_timed(session):
    session(SORT, [10] * 8)
    more = SORT.extend(simulated={**SORT.variants["simulated"], "slow": lambda device, size: 1.0})
    assert variants(session(more, [10] * 5)) == ["slow"] * 2 + ["insertion"] * 3


@pytest.mark.parametrize("error", [NotImplementedError, ds.DeviceError])
@pytest.mark.parametrize("policy_class", [ds.AutoTunePolicy, ds.EarliestFinishPolicy])
def test_a_variant_that_fails_gives_way(policy_class, error):
    def broken():
        raise error

    task = ds.Task("step").extend(simulated={"broken": lambda device: broken(), "fine": lambda device: None})
    simulator = Simulator([SimulatedDevice("a", 0.01), SimulatedDevice("b", 0.01)])
    with policy_class(simulator.resources, backend=simulator) as policy, simulator:
        submissions = [policy.enqueue(task) for _ in range(50)]
    assert sum(each.exception() is not None for each in submissions) <= 8


def test_enqueued_calls_wait_for_a_trial_that_may_change_their_variant(session):
    assert variants(session(SORT, [10] * 4 + [1000, 10**5] * 30, "enqueue"))[-20:].count("radix") >= 18
