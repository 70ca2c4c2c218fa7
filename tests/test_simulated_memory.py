"""Moves on the virtual clock."""

import math
import random
import threading

import pytest
from spaces import block, staged

import dselect as ds
from dselect.testing import SimulatedDevice, SimulatedMemory, Simulator

increment = staged("increment", lambda x: x + 1)


def simulate(*devices):
    simulator = Simulator(devices)
    return simulator, ds.DynamicLoadPolicy(simulator.resources, backend=simulator)


def gpu(name="gpu", seconds=1, **options):
    """A block takes 2 s to cross its link."""
    return SimulatedDevice(name, seconds, memory=SimulatedMemory(400, **options))


def test_a_move_takes_its_latency_and_its_size_and_a_read_takes_no_time():
    device, threads = gpu(latency_seconds=0.5), set(threading.enumerate())
    simulator, policy = simulate(device)
    with policy, simulator:
        last = policy.enqueue(increment, policy.enqueue(increment, block(0)))
        assert set(threading.enumerate()) <= threads
    assert device.memory.moved_bytes == 800
    assert last.result().get()[0] == last.result().get()[0] == 2
    assert (simulator.now(), device.memory.moved_bytes) == (4.5, 1600)
    assert policy.stats()["gpu"].busy_seconds == 2


@pytest.mark.parametrize(("seconds", "makespan"), [(3, 2 + 6 * 3), (1, 6 * 2 + 1)])
def test_moves_go_one_at_a_time_beside_computation(seconds, makespan):
    simulator, policy = simulate(gpu(seconds=seconds))
    with policy, simulator:
        for value in range(6):
            policy.enqueue(increment, block(value))
    assert simulator.now() == makespan


def test_the_two_directions_work_at_once():
    simulator, policy = simulate(gpu(seconds=0), SimulatedDevice("cpu", 0))
    with policy, simulator:
        for value in range(4):
            policy.enqueue(
                increment.options(on="cpu"), policy.enqueue(increment.options(on="gpu"), block(value))
            )
    assert simulator.now() == 4 * 2 + 2


def test_devices_exchange_arrays_through_the_host_unless_they_share_a_memory():
    first, second = gpu("first"), gpu("second")
    simulator, policy = simulate(first, SimulatedDevice("twin", 1, memory=first.memory), second)
    step = block(0)
    with policy, simulator:
        for name in "first", "twin", "second":
            step = policy.enqueue(increment.options(on=name), step)
    assert (simulator.now(), first.memory.moved_bytes, second.memory.moved_bytes) == (9, 1600, 800)


def test_a_move_that_a_task_waits_for_overtakes_prefetches():
    first = gpu("first", 10)
    simulator, policy = simulate(first, SimulatedDevice("twin", 0, memory=first.memory))
    with policy, simulator:
        for value in range(4):
            policy.enqueue(increment.options(on="first"), block(value))
        urgent = policy.enqueue(increment.options(on="twin"), block(9))
        simulator.advance(4)
        assert urgent.done()


def test_reading_an_array_that_is_on_its_way_moves_it_once():
    device = gpu()
    simulator, policy = simulate(device, SimulatedDevice("cpu", 1))
    with policy, simulator:
        made = policy.enqueue(increment.options(on="gpu"), block(0))
        last = policy.enqueue(increment.options(on="cpu"), made)
        simulator.advance(4)
        assert made.result().get()[0] == 1
    assert (last.result().get()[0], device.memory.moved_bytes) == (2, 1600)


def test_an_eviction_takes_time_on_the_way_out():
    device = gpu(capacity_bytes=1600)
    simulator, policy = simulate(device)
    with policy, simulator:
        results = [policy.enqueue(increment, block(value)) for value in range(2)]
    assert (simulator.now(), device.memory.moved_bytes) == (2 + 1 + 2 + 2 + 1, 2400)
    assert [each.result().get()[0] for each in results] == [1, 2]


@pytest.mark.parametrize(
    "arguments", [(0,), (math.nan,), ("fast",), (1, -1), (1, math.inf), (1, 0, -1), (1, 0, "8 GB")]
)
def test_a_link_that_cannot_exist_is_refused(arguments):
    with pytest.raises(ValueError, match="must be a"):
        SimulatedMemory(*arguments)


@pytest.mark.parametrize("seed", range(4))
def test_a_task_that_displaces_a_prefetch_of_its_own_arguments_still_has_room_for_its_result(seed):
    simulator, policy = simulate(gpu("small", capacity_bytes=2400), gpu("large", capacity_bytes=3200))
    memories, free_bytes = {each.resource: each.memory for each in policy.candidates}, []

    def add(x, y):
        memory = memories[ds.current_resource()]
        free_bytes.append(memory.capacity_bytes - memory.used_bytes)
        return x + y

    task, choose, values = staged("add", add), random.Random(seed).choice, [block(0), ds.resident(block(1))]
    with policy, simulator:
        for _ in range(40):
            values.append(policy.enqueue(task, choose(values), choose(values)))
    assert len(free_bytes) == 40
    assert min(free_bytes) >= 800
