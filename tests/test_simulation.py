import math
import subprocess
import sys

import pytest
from simulated import PLAIN, Rig, devices

import dselect as ds
from dselect.testing import SimulatedDevice, Simulator


@pytest.mark.parametrize(("concurrency", "seconds"), [(1, 10.0), (2, 5.0), (3, 5.0), (4, 2.5)])
def test_tasks_queue_for_a_devices_workers(concurrency, seconds):
    device = SimulatedDevice("a", 2.0, concurrency=concurrency, transfer_seconds=0.5)
    with Rig(ds.RoundRobinPolicy, [device], noise=0) as rig:
        rig.burst(PLAIN, range(4))
        assert (rig.seconds, rig.policy.stats()["a"].busy_seconds) == (seconds, 8.0)


def test_nothing_ends_until_the_clock_moves():
    with Rig(ds.RoundRobinPolicy, devices(a=1.0, b=3.0), noise=0) as rig:
        first, second = rig.policy.submit(PLAIN), rig.policy.submit(PLAIN)
        rig.simulator.advance(2)
        assert (first.result(0), second.done(), rig.policy.now()) == ("a", False, 2)
        assert rig.simulator.step()
        assert (second.result(0), rig.simulator.step()) == ("b", False)


def test_devices_on_one_processor_slow_each_other():
    with Rig(ds.RoundRobinPolicy, [SimulatedDevice(name, 1.0, silicon=0) for name in "ab"], noise=0) as rig:
        rig.burst(PLAIN, range(2))
        assert rig.seconds == 2


def test_noise_repeats_with_its_seed():
    def makespan(seed):
        with Rig(ds.EarliestFinishPolicy, devices(a=1.0, b=2.0), seed=seed) as rig:
            rig.burst(PLAIN, range(30))
            return rig.seconds

    assert makespan(1) == makespan(1) != makespan(2)


def test_place_gives_up_on_a_policy_that_waits_for_a_stalled_task():
    with Rig(ds.RoundRobinPolicy, devices(a=math.inf), capacity=1) as rig:
        stalled = rig.simulator.place(rig.policy, PLAIN)
        with pytest.raises(RuntimeError, match="RoundRobinPolicy refused a task for days"):
            rig.simulator.place(rig.policy, PLAIN)
    assert isinstance(stalled.exception(), TimeoutError)


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="different names"):
        Simulator(devices(a=1.0) * 2)
    with pytest.raises(ValueError, match="finite time from 0"):
        Simulator([]).advance(-1)


def test_unfinished_simulated_work_does_not_hang_the_exit():
    script = """
import dselect as ds
from dselect.testing import SimulatedDevice, Simulator
simulator = Simulator([SimulatedDevice("a", 1.0)])
policy = ds.RoundRobinPolicy(simulator.resources, backend=simulator)
policy.submit(id).add_done_callback(lambda _: print("done"))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "done\n"
