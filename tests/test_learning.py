"""What both learning policies promise, one task at a time on a virtual clock."""

import itertools
import logging
import math
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulated import PLAIN, SIZED, Rig, devices, simulated_task

import dselect as ds
from dselect.testing import SimulatedDevice
from dselect.timing import model

POLICIES = [ds.AutoTunePolicy, ds.EarliestFinishPolicy]


@pytest.fixture(params=POLICIES)
def policy_class(request):
    return request.param


def cpu_and_gpu():
    """The GPU overtakes at a size of about 111,000."""
    return devices(cpu=lambda size: 2e-6 + size * 1e-8, gpu=lambda size: 1e-3 + size * 1e-9)


def share(names, name):
    return names.count(name) / len(names)


def test_one_task_at_a_time_goes_to_the_fastest_at_small_cost(policy_class):
    with Rig(policy_class, devices(slow=0.02, fast=0.001, medium=0.003)) as rig:
        assert rig.repeat(30) == ["slow", "fast", "medium"] * 2 + ["fast"] * 24
        rig.repeat(1000)
        start = rig.seconds
        rig.repeat(2000)
        assert rig.seconds - start < 1.04 * 2000 * 0.001


@pytest.mark.parametrize("first_seconds", [5.0, 1e-6])
def test_first_runs_are_disregarded(policy_class, first_seconds):
    first = {"a": iter([first_seconds]), "b": iter([0.01])}
    with Rig(
        policy_class, devices(a=lambda: next(first["a"], 0.002), b=lambda: next(first["b"], 0.003))
    ) as rig:
        assert rig.repeat(20)[4:] == ["a"] * 16


def test_a_build_on_a_later_key_does_not_count_against_the_device(policy_class):
    built = set()

    def gpu_seconds(size):
        is_new = size not in built
        built.add(size)
        return size * 1e-3 + is_new

    with Rig(policy_class, devices(cpu=lambda size: size * 2e-3, gpu=gpu_seconds)) as rig:
        for size in (10, 13, 30, 1000):
            assert rig.repeat(16, SIZED, size)[8:].count("gpu") >= 7


def test_spikes_do_not_unseat_the_fastest(policy_class):
    times = itertools.cycle([0.001] * 8 + [0.5] * 2)
    with Rig(policy_class, devices(a=lambda: next(times), b=0.003)) as rig:
        assert share(rig.repeat(300), "a") > 0.95


def test_early_spikes_do_not_starve_a_device(policy_class):
    spikes = iter([0.1] * 4)
    with Rig(policy_class, devices(a=lambda: next(spikes, 0.001), b=0.003)) as rig:
        assert share(rig.repeat(400)[300:], "a") > 0.9


@pytest.mark.parametrize("task", [PLAIN, SIZED], ids=["no work", "work"])
@pytest.mark.parametrize("keys", [1, 20, 10**6], ids=["one key", "many keys", "keys that never repeat"])
def test_leaves_a_device_that_slows_and_returns_when_it_recovers(policy_class, task, keys):
    sizes = (1000 + count % keys for count in itertools.count())
    with Rig(policy_class, devices(a=0.001, b=0.003)) as rig:

        def run(count):
            return [rig.run(task, next(sizes)) for _ in range(count)]

        assert share(run(300)[200:], "a") > 0.85
        rig.devices["a"].seconds = 0.02
        assert share(run(100)[10:], "b") > 0.85
        rig.devices["a"].seconds = 0.001
        assert share(run(400)[250:], "a") > 0.85


def test_very_short_tasks_follow_a_change_as_quickly(policy_class):
    with Rig(policy_class, devices(a=1e-5, b=3e-5)) as rig:
        assert share(rig.repeat(200), "a") > 0.95
        rig.devices["a"].seconds = 1e-4
        assert share(rig.repeat(100)[4:], "b") > 0.95
        rig.devices["a"].seconds = 1e-5
        assert share(rig.repeat(300)[150:], "a") > 0.95


def test_follows_a_gradual_drift(policy_class):
    with Rig(policy_class, devices(a=0.001, b=0.002)) as rig:
        for _ in range(150):
            rig.run()
            rig.devices["a"].seconds *= 1.01
        assert share(rig.repeat(50), "b") > 0.9


def test_resample_seconds_times_every_resource_again(policy_class):
    with Rig(policy_class, devices(a=0.001, b=0.05), resample_seconds=10) as rig:
        assert rig.repeat(10)[4:] == ["a"] * 6
        rig.devices["b"].seconds = 0.0001
        assert rig.repeat(5) == ["a"] * 5
        rig.simulator.advance(10)
        assert rig.repeat(10) == ["b", "a"] + ["b"] * 8


@pytest.mark.parametrize("seconds", [0, -1, math.nan, "soon"])
def test_resample_seconds_must_be_positive(policy_class, seconds):
    with pytest.raises(ValueError, match="resample_seconds must be seconds above 0"):
        policy_class([object()], resample_seconds=seconds)


@pytest.mark.parametrize("bad", [0.0, -1.0, math.nan, 1e-300])
def test_a_broken_timer_does_not_make_a_device_look_fast(policy_class, bad):
    with Rig(policy_class, devices(broken=bad, slow=0.002, fast=0.001)) as rig:
        assert share(rig.repeat(100), "fast") > 0.85
        rig.devices["fast"].seconds = bad
        assert share(rig.repeat(20), "fast") > 0.85


def test_work_goes_on_when_no_timer_works(policy_class):
    with Rig(policy_class, devices(a=0.0, b=math.nan)) as rig:
        assert rig.burst(PLAIN, range(50)).keys() == {"a", "b"}


def test_each_key_without_work_finds_its_own_device(policy_class):
    with Rig(policy_class, cpu_and_gpu()) as rig:
        for size, fastest in (10, "cpu"), (10**7, "gpu"), (100, "cpu"):
            assert rig.repeat(10, PLAIN, size)[4:] == [fastest] * 6


@pytest.mark.parametrize("repeats", [1, 2, 3])
def test_keys_that_hardly_repeat_still_learn(policy_class, repeats):
    with Rig(policy_class, devices(slow=0.003, fast=0.001)) as rig:
        assert share([rig.run(PLAIN, count // repeats) for count in range(400)], "fast") > 0.93


def test_finds_the_crossover_without_trying_every_size(policy_class):
    with Rig(policy_class, cpu_and_gpu()) as rig:
        for size in (100, 10**7):
            rig.repeat(8, SIZED, size)
        unseen = {3: "cpu", 3000: "cpu", 60_000: "cpu", 200_000: "gpu", 10**6: "gpu", 10**10: "gpu"}
        assert {size: rig.run(SIZED, size) for size in unseen} == unseen


@pytest.mark.parametrize("power", [1, 3])
def test_sizes_that_never_repeat_go_where_they_are_fastest(policy_class, power):
    rng = random.Random(1)
    both = devices(cpu=lambda size: 1e-5 + size**power * 1e-7, gpu=lambda size: 1e-3 + size**power * 1e-8)
    sizes = [10 ** (rng.uniform(1, 7) / power) for _ in range(300)]
    with Rig(policy_class, both) as rig:
        right = [rig.run(SIZED, size) == min(both, key=lambda d: d.seconds(size)).name for size in sizes]
    assert share(right[50:], True) > 0.9  # Second looks take a few per cent, and so do near ties.


def test_a_slower_device_is_not_tried_on_much_larger_sizes(policy_class):
    task = simulated_task(work=lambda side: (side**3, side**2))
    both = devices(fast=lambda side: side**3 * 1e-9, slow=lambda side: side**3 * 2e-8)
    with Rig(policy_class, both) as rig:
        for side in (20, 40, 80):
            rig.repeat(4, task, side)
        assert rig.repeat(8, task, 1000) == ["fast"] * 8  # It cannot win, whichever amount dominates.
        assert rig.repeat(2, task, 8000) == ["fast"] * 2  # It might, but finding out could cost too much.


def test_a_device_that_is_catching_up_is_tried_on_larger_sizes(policy_class):
    task = simulated_task(work=lambda side: (side**3, side**2))
    both = devices(cpu=lambda side: side**3 * 1e-9, gpu=lambda side: side**2 * 4e-7 + side**3 * 1e-11)
    with Rig(policy_class, both) as rig:
        for side in (20, 40, 80):
            rig.repeat(4, task, side)
        assert rig.repeat(8, task, 2000)[-3:] == ["gpu"] * 3


def test_tasks_are_learned_apart(policy_class):
    other = simulated_task("other")
    with Rig(policy_class, devices(a=0.001, b=0.002)) as rig:
        rig.repeat(10)
        rig.devices["a"].seconds = 0.005
        assert rig.repeat(10, other)[4:] == ["b"] * 6
        assert rig.run(simulated_task()) == "a"


def test_small_work_stays_off_a_remote_worker(policy_class):
    local = SimulatedDevice("local", lambda size: size * 1e-6)
    remote = SimulatedDevice("remote", lambda size: size * 2e-7, transfer_seconds=0.01)
    with Rig(policy_class, [remote, local]) as rig:
        assert rig.repeat(20, SIZED, 100)[4:] == ["local"] * 16
        assert rig.repeat(10, SIZED, 10**6)[4:] == ["remote"] * 6
        assert rig.run(SIZED, 300) == "local"


def failing(error):
    def fail(*args):
        raise error

    return fail


def test_a_device_on_which_the_task_fails_is_not_taken_for_fast(policy_class):
    with Rig(policy_class, devices(bad=failing(ValueError("a bug")), good=0.01)) as rig:
        assert share(rig.repeat(100), "good") > 0.93
        rig.devices["bad"].seconds = 0.001
        assert share(rig.repeat(200)[150:], "bad") > 0.9


def test_a_device_that_began_with_faults_is_timed_after_its_rest(policy_class):
    with Rig(policy_class, devices(flaky=failing(ds.DeviceError("lost")), good=0.01)) as rig:
        assert rig.repeat(15)[10:] == ["good"] * 5
        rig.devices["flaky"].seconds = 0.001
        rig.simulator.advance(5)
        assert rig.repeat(5) == ["flaky"] * 5


def test_keys_and_tasks_are_bounded(policy_class, monkeypatch):
    monkeypatch.setattr(model, "MAX_KEYS", 50)
    monkeypatch.setattr(model, "MAX_TASKS", 5)
    with Rig(policy_class, devices(slow=0.003, fast=0.001)) as rig:
        for count in range(200):
            rig.run(simulated_task(f"task {count}"), count)
            rig.run(PLAIN, "hot")
        assert (len(rig.policy._model._cases), len(rig.policy._model._families)) == (50, 5)
        assert share(rig.repeat(20, PLAIN, "hot"), "fast") > 0.9


def test_explain_gives_each_prediction_and_the_reason(policy_class):
    with Rig(policy_class, devices(slow=0.004, fast=0.001), noise=0) as rig:
        assert "not timed yet" in rig.simulator.place(rig.policy, PLAIN).explain()
        rig.repeat(6)
        text = rig.simulator.place(rig.policy, PLAIN).explain()
    assert "'fast' was chosen because it" in text
    assert "'slow': predicted 4 ms (measured), backlog 0 ms" in text
    assert "'fast': predicted 1 ms (measured), backlog 0 ms" in text


def test_a_forecast_places_nothing(policy_class):
    with Rig(policy_class, cpu_and_gpu(), noise=0) as rig:
        assert [each.seconds for each in rig.policy.forecast(SIZED, 1)] == [math.inf] * 2
        for size in (100, 10**7):
            rig.repeat(8, SIZED, size)
        before = rig.policy.stats()
        forecasts = rig.policy.forecast(SIZED, 10**6)
        assert [each.seconds for each in forecasts] == pytest.approx([0.010002, 0.002], rel=0.01)
        assert rig.policy.stats() == before


class Errors(logging.Handler):
    def emit(self, record):
        assert record.exc_info is None or "report_impl" not in record.getMessage(), record.exc_info


amounts = st.sampled_from([0, 1, 3, 1e3, 1e9, 1e-200, 10**400, -1, math.nan, math.inf])
works = st.one_of(amounts, st.tuples(amounts, amounts))
timings = st.sampled_from([1e-10, 1e-6, 1e-3, 2e-3, 1.0, 1e7, 1e200, 0.0, -1.0, math.nan])


@given(
    st.sampled_from(POLICIES),
    st.lists(works, min_size=1, max_size=6),
    st.lists(timings, min_size=1, max_size=6),
    st.randoms(use_true_random=True),
)
def test_no_work_or_timing_breaks_a_policy(policy_class, works, timings, rng):
    def seconds(work):
        return min(rng.choice(timings), 1e8)

    three = [SimulatedDevice(name, seconds, silicon=name == "c" or 0) for name in "abc"]
    errors = Errors()
    logging.getLogger("dselect").addHandler(errors)
    try:
        with Rig(policy_class, three, seed=rng.random()) as rig:
            placed = Counter()
            for task in (SIZED, PLAIN) * 2:
                placed += rig.burst(task, rng.choices(works, k=rng.choice([1, 40])))
            assert placed.total() == sum(each.completed for each in rig.policy.stats().values())
    finally:
        logging.getLogger("dselect").removeHandler(errors)


def test_a_burst_that_interrupts_very_short_tasks_is_counted_in_full(policy_class):
    with Rig(policy_class, devices(a=1e-5, b=3e-5)) as rig:
        for calls in (100, 1, 2, 17):
            rig.repeat(calls)
            rig.burst(PLAIN, ["other"] * 3)
            repeats = [rig.simulator.place(rig.policy, PLAIN) for _ in range(3)]
            rig.simulator.drain()
            assert all("predicted" in each.explain() for each in repeats)
        assert [each.wait_seconds for each in rig.policy.forecast(PLAIN)] == [0, 0]


def test_a_very_short_task_that_fails_is_retried_elsewhere(policy_class):
    def broken():
        raise ds.DeviceError("gone")

    task = simulated_task(retries=1)
    with Rig(policy_class, devices(a=1e-5, b=3e-5)) as rig:
        assert rig.repeat(105, task)[-1] == "a"
        rig.devices["a"].seconds = broken
        assert rig.repeat(5, task) == ["b"] * 5


def test_a_subclass_may_overrule_any_choice(policy_class):
    class Overruling(policy_class):
        calls = itertools.count()

        def try_select_impl(self, request):
            chosen = super().try_select_impl(request)
            return request.candidates[-1] if next(self.calls) % 10 == 9 else chosen

    with Rig(Overruling, devices(a=1e-5, b=3e-5)) as rig:
        assert 0.85 < share(rig.repeat(200), "a") <= 0.9
        assert [each.wait_seconds for each in rig.policy.forecast(PLAIN)] == [0, 0]
        assert rig.policy.forecast(PLAIN)[0].seconds == pytest.approx(1e-5, rel=0.1)


def predicted_seconds(rig, task, *args):
    return [each.seconds for each in rig.policy.forecast(task, *args)]


def test_a_new_size_is_predicted_from_calls_with_the_same_flags():
    task = simulated_task(work=lambda dtype, size: size, key=lambda dtype, size: (dtype, size))
    rates = {"half": 1e-6, "double": 8e-6}
    with Rig(ds.AutoTunePolicy, devices(only=lambda dtype, size: size * rates[dtype])) as rig:
        for dtype, size in itertools.product(rates, (1000, 4000)):
            rig.repeat(4, task, dtype, size)
        for dtype, rate in rates.items():
            assert predicted_seconds(rig, task, dtype, 2000) == pytest.approx([2000 * rate], rel=0.2)


def test_time_that_grows_faster_than_work_is_extrapolated_so():
    with Rig(ds.AutoTunePolicy, devices(only=lambda side: side**3 * 1e-9), noise=0) as rig:
        for side in 50, 100, 200:
            rig.repeat(3, SIZED, side)
        assert predicted_seconds(rig, SIZED, 2000) == pytest.approx([8], rel=0.2)


def test_a_build_hardly_shows_in_the_prediction_for_its_key():
    with Rig(ds.AutoTunePolicy, devices(only=0.001)) as rig:
        rig.repeat(4, SIZED, 10)
        rig.devices["only"].seconds = 1.0
        rig.run(SIZED, 11)
        assert predicted_seconds(rig, SIZED, 11)[0] < 0.01


def test_a_few_keys_tell_of_a_slowdown_for_all():
    with Rig(ds.AutoTunePolicy, devices(only=0.001)) as rig:
        for key in list(range(2, 12)) * 4:
            rig.run(PLAIN, key)
        rig.devices["only"].seconds = 0.01
        for key in 2, 3, 4:
            rig.run(PLAIN, key)
        assert predicted_seconds(rig, PLAIN, 11) == pytest.approx([0.01], rel=0.2)


def test_trials_of_a_key_that_bring_no_timing_stop():
    both = devices(a={"x": 0.002, "y": 0.004}.get, b={"x": 0.003, "y": math.nan}.get)
    with Rig(ds.AutoTunePolicy, both) as rig:
        rig.repeat(6, PLAIN, "x")
        places = []
        for _ in range(20):
            places.append(rig.run(PLAIN, "y"))
            rig.run(PLAIN.options(on="b"), "x")
    assert places.count("b") <= 5


@pytest.mark.parametrize("small", [10, 30])
def test_an_amount_of_work_that_stays_the_same_does_not_hide_the_fastest(policy_class, small):
    task = simulated_task(work=lambda size: (size, 3))
    rates = {"slow": 0.01, "fast": 0.001, "middling": 0.002}
    with Rig(policy_class, devices(**{name: rate.__mul__ for name, rate in rates.items()})) as rig:
        places = [rig.run(task, size) for size in [100, small] * 12]
    assert places[-8:] == ["fast"] * 8
