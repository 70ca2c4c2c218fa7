import threading
from concurrent.futures import ThreadPoolExecutor

from simulated import PLAIN, Rig, devices

import dselect as ds


def place(rig, count):
    return [rig.policy.try_submit(PLAIN).resource.name for _ in range(count)]


def test_goes_round_twice_then_by_load_until_timings_arrive():
    with Rig(ds.AutoTunePolicy, devices(a=0.3, b=0.1, c=0.2)) as rig:
        assert place(rig, 9) == ["a", "b", "c"] * 3
        rig.simulator.step()  # A first run, which is no timing.
        assert place(rig, 2) == ["b", "a"]
        rig.simulator.drain()
        assert place(rig, 10) == ["b"] * 10


def test_uses_the_next_fastest_when_the_fastest_is_full():
    with Rig(ds.AutoTunePolicy, devices(a=0.3, b=0.1, c=0.2), capacity=1) as rig:
        rig.repeat(6)
        assert place(rig, 3) == ["b", "c", "a"]
        assert rig.policy.try_submit(PLAIN) is None


def test_a_device_that_stalls_from_the_start_is_left_behind():
    with Rig(ds.AutoTunePolicy, devices(stalled=float("inf"), fine=0.1)) as rig:
        place(rig, 4)
        rig.simulator.advance(1)
        assert place(rig, 5) == ["fine"] * 5


def test_a_cancelled_run_does_not_count_towards_the_two():
    gate = threading.Event()
    task = ds.Task("quick", cpu=lambda: None)
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b, ds.AutoTunePolicy([a, b]) as policy:
        a.submit(gate.wait)
        try:
            assert all(policy.submit(task).cancel() for _ in range(5))
        finally:
            gate.set()
        chosen = []
        for _ in range(4):
            submission = policy.submit(task)
            submission.wait()
            chosen.append(submission.resource)
    assert chosen == [a, b, a, b]
