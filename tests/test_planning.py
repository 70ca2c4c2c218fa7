"""Enqueued tasks under earliest finish, and tasks that move, on a virtual clock."""

import gc
import math
import random
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated import PLAIN, SIZED, Rig, devices, simulated_task

import dselect as ds
from dselect.testing import SimulatedDevice, SimulatedMemory


def rig_of(devices, **options):
    return Rig(ds.EarliestFinishPolicy, devices, **options)


def chain(rig, task, length, *args):
    steps = [rig.policy.enqueue(task, *args)]
    while len(steps) < length:
        steps.append(rig.policy.enqueue(task.options(after=steps[-1:]), *args))
    return steps


def test_a_task_has_no_place_until_a_resource_is_about_to_be_idle():
    with rig_of(devices(a=1.0, b=1.0)) as rig:
        submissions = [rig.policy.enqueue(PLAIN) for _ in range(10)]
        assert sum(each.resource is not None for each in submissions) == 2


def test_each_device_picks_what_it_is_good_at():
    times = {"a": {"x": 0.010, "y": 0.013}, "b": {"x": 0.013, "y": 0.010}}
    with rig_of([SimulatedDevice(name, each.get) for name, each in times.items()]) as rig:
        rig.enqueue(PLAIN, ["x", "y"] * 200)
        assert rig.seconds < 1.03 * 200 * 0.010


@pytest.mark.parametrize("seed", range(3))
def test_a_very_slow_device_takes_only_what_it_can_finish_in_time(seed):
    rng = random.Random(seed)
    sizes = [1, 1, 1] + [round(10 ** rng.uniform(0, 3)) for _ in range(150)]
    three = devices(a=lambda size: size * 1e-4, b=lambda size: size * 2e-4, slow=lambda size: size * 2e-3)
    with rig_of(three) as rig:
        assert rig.enqueue(SIZED, sizes)["slow"] > 3
        assert rig.seconds < 1.05 * sum(sizes) * 1e-4 / 1.55


def test_the_longest_path_starts_first():
    with rig_of(devices(a=1.0, b=1.0), noise=0) as rig:
        for _ in range(20):
            rig.policy.enqueue(PLAIN)
        chain(rig, PLAIN, 18)
    assert rig.seconds <= 20


def test_a_chain_stays_off_the_slow_device_that_helps_with_the_rest():
    with rig_of(devices(slow=0.05, fast=0.01, other=0.01)) as rig:
        rig.repeat(6)
        steps = chain(rig, PLAIN, 50)
        assert rig.enqueue(PLAIN, [0] * 60)["slow"] >= 8
    assert Counter(each.resource_name for each in steps)["slow"] <= 1


def test_a_chain_finds_the_device_that_suits_its_task():
    unusual = simulated_task("unusual")
    with rig_of(devices(cpu={"x": 0.1, "y": 0.01}.get, gpu={"x": 0.02, "y": 0.05}.get)) as rig:
        rig.enqueue(PLAIN, "x" * 30)
        steps = chain(rig, unusual, 600, "y")
    assert Counter(each.resource_name for each in steps)["cpu"] > 550


def test_priority_goes_before_rank_and_reaches_the_inputs():
    with rig_of(devices(only=1.0), noise=0) as rig:
        for _ in range(5):
            chain(rig, PLAIN, 10)
        urgent = rig.policy.enqueue(PLAIN.options(priority=1, after=[rig.policy.enqueue(PLAIN)]))
        rig.simulator.advance(3.5)
        assert urgent.done()


def test_an_urgent_caller_is_not_refused_for_a_long_queue():
    with rig_of(devices(a=1.0, b=1.0), noise=0) as rig:
        for _ in range(100):
            rig.simulator.place(rig.policy, PLAIN)
        assert rig.policy.try_submit(PLAIN) is None or rig.policy.try_submit(PLAIN) is None
        urgent = rig.policy.try_submit(PLAIN.options(priority=1))
        rig.simulator.advance(2)
        assert urgent.done()


def test_enqueued_tasks_take_their_turn_among_callers():
    with rig_of(devices(a=1.0, b=1.0)) as rig:
        for count in range(200):
            rig.simulator.place(rig.policy, PLAIN)
            if count == 50:
                enqueued = rig.policy.enqueue(PLAIN)
        assert enqueued.done()


def test_tasks_for_an_idle_device_are_found_behind_any_number_of_others():
    with rig_of(devices(a=1.0, b=1.0), noise=0) as rig:
        for name in "ab":
            for _ in range(400):
                rig.policy.enqueue(PLAIN.options(on=name))
    assert rig.seconds < 402


@pytest.mark.parametrize("is_by_layer", [False, True])
def test_chains_are_finished_before_many_more_are_opened(is_by_layer):
    alive = []

    def step(device, level, *inputs):
        alive.append((alive[-1] if alive else 0) + (level < 2) - len(inputs))

    task = ds.Task("step").extend(simulated=step)
    calls = [(level, number) for number in range(300) for level in range(3)]
    with rig_of(devices(a=1.0, b=3.0)) as rig:
        last = {}
        for level, number in sorted(calls) if is_by_layer else calls:
            last[number] = rig.policy.enqueue(task, level, *[last.get(number)][:level])
    assert max(alive) <= 32


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("fast_steps", [1, 2])
def test_a_fast_resource_does_other_work_rather_than_pile_chains_up_before_a_slow_one(is_gated, fast_steps):
    def step(device, change, *inputs):
        alive.append(alive[-1] + change)

    alive, task = [0], ds.Task("step").extend(simulated=step)
    with rig_of(devices(fast=0.1, slow=1.0), noise=0) as rig:
        gate = [rig.policy.enqueue(PLAIN)] * is_gated
        for _ in range(80):
            last = rig.policy.enqueue(task.options(on="fast", after=gate), 1)
            for _ in range(fast_steps - 1):
                last = rig.policy.enqueue(task.options(on="fast"), 0, last)
            rig.policy.enqueue(task.options(on="slow"), -1, last)
        rig.enqueue(PLAIN.options(on="fast"), [0] * 300)
    assert max(alive) <= 32
    assert rig.seconds < 83


def test_a_pile_before_one_resource_does_not_starve_another_that_the_same_task_feeds():
    with rig_of(devices(cpu=0.1, a=1.0, b=1.0), noise=0) as rig:
        for name in "a" * 40 + "b" * 40:
            rig.policy.enqueue(PLAIN.options(on=name), rig.policy.enqueue(PLAIN.options(on="cpu")))
    assert rig.seconds < 44


def test_a_pile_before_a_resource_that_has_stalled_holds_nothing_up():
    with rig_of(devices(cpu=0.1, gpu=1e4), noise=0) as rig:
        firsts = [rig.policy.enqueue(PLAIN.options(on="cpu")) for _ in range(40)]
        for first in firsts:
            rig.policy.enqueue(PLAIN.options(on="gpu"), first)
        rig.simulator.advance(20)
        assert all(each.done() for each in firsts)


def test_batches_that_suit_different_devices_run_side_by_side():
    tasks = {name: simulated_task(name) for name in "xy"}
    with rig_of(devices(cpu={"x": 0.1, "y": 1}.get, gpu={"x": 1, "y": 0.1}.get)) as rig:
        for _ in range(2):
            started = rig.seconds
            for name in "x" * 200 + "y" * 200:
                rig.policy.enqueue(tasks[name], name)
            rig.simulator.drain()
    assert rig.seconds - started < 24


def test_a_busy_device_is_tried_on_a_task_though_it_is_slower_on_the_others():
    def go_on(step):
        if step < 90:
            name = "xyx"[step % 3]
            rig.policy.enqueue(tasks[name], name).add_done_callback(lambda _: go_on(step + 1))

    tasks = {name: simulated_task(name) for name in "xy"}
    cpu = SimulatedDevice("cpu", {"x": 0.1, "y": 2}.get, concurrency=4)
    with rig_of([cpu, *devices(gpu={"x": 0.5, "y": 0.05}.get)]) as rig:
        for _ in range(8):
            go_on(0)
    assert rig.seconds < 90


def test_chains_return_to_a_fast_device_that_has_recovered():
    def fast():
        return 1.0 if 1 < rig.seconds < 6 else 0.02

    with rig_of(devices(fast=fast, a=0.2, b=0.2)) as rig:
        for _ in range(4):
            chain(rig, PLAIN, 150)
    assert rig.seconds < 30


def test_a_more_urgent_task_for_another_resource_does_not_keep_one_from_overtaking():
    task = ds.Task("t", staged=True).extend(simulated=lambda device, *args: None)
    memory, on_gpu = SimulatedMemory(1e9, capacity_bytes=1000), task.options(on="gpu")
    gpu = SimulatedDevice("gpu", lambda seconds, array: seconds, concurrency=2, memory=memory)
    with rig_of([gpu, *devices(cpu=10.0)]) as rig:
        rig.run(on_gpu, 0.1, np.zeros(100, "u1"))
        for priority in 0, 2:
            rig.policy.enqueue(on_gpu, 10, np.zeros(600, "u1"))
            rig.simulator.advance(0.1)
            rig.policy.enqueue(task.options(on="cpu", priority=priority))
        urgent = rig.policy.enqueue(on_gpu.options(priority=1), 0.1, np.zeros(100, "u1"))
        rig.simulator.advance(1)
        assert urgent.done()


def test_a_plan_keeps_no_result_alive():
    class Result:
        pass

    alive = weakref.WeakSet()
    task = ds.Task("step").extend(simulated=lambda device, *inputs: alive.add(result := Result()) or result)
    gc.disable()
    try:
        with rig_of(devices(a=1.0, b=3.0)) as rig:
            for _ in range(100):
                rig.policy.enqueue(task, rig.policy.enqueue(task))
        assert len(alive) <= 2
    finally:
        gc.enable()


def test_resources_on_one_processor_take_turns():
    shared = [
        SimulatedDevice(name, each, silicon="cpu") for name, each in {"slow": 0.03, "fast": 0.01}.items()
    ]
    with rig_of(shared) as rig:
        assert rig.enqueue(PLAIN, [0] * 200)["fast"] > 190
        assert rig.seconds < 1.1 * 2


def test_work_goes_on_beside_a_resting_device():
    def lost(*args):
        raise ds.DeviceError("lost")

    with rig_of(devices(fast=0.001, slow=0.01)) as rig:
        rig.repeat(6)
        rig.devices["fast"].seconds = lost
        assert rig.enqueue(PLAIN, [0] * 100)["slow"] > 90
        assert rig.seconds < 1.1


@pytest.mark.parametrize("way", ["place", "enqueue"])
def test_tasks_leave_a_stalled_device_although_nothing_else_happens(way):
    with rig_of(devices(fast=0.01, slow=1.0)) as rig:
        rig.repeat(8)
        rig.devices["fast"].seconds = math.inf
        submit = rig.policy.enqueue if way == "enqueue" else rig.policy.try_submit
        submissions = [submit(PLAIN) for _ in range(3)]
        rig.simulator.advance(10)
        assert [each.done() for each in submissions] == [False, True, True]
    submissions[0].exception()


def test_a_queue_leaves_a_device_that_slows_and_says_why():
    with rig_of(devices(a=1.0, b=lambda: 50.0 if rig.seconds > 90 else 1.0)) as rig:
        submissions = [rig.simulator.place(rig.policy, PLAIN) for _ in range(200)]
    assert rig.seconds < 145
    assert sum(each.submitted for each in rig.policy.stats().values()) == 200
    assert any("'b' is running late, and would have finished it in" in each.explain() for each in submissions)


def test_a_task_leaves_a_real_thread_that_is_stuck():
    gate, quick = threading.Event(), ds.Task("quick", cpu=int)
    with (
        ThreadPoolExecutor(1) as a,
        ThreadPoolExecutor(1) as b,
        ds.EarliestFinishPolicy({"a": a, "b": b}) as policy,
    ):
        policy.submit(ds.Task("stuck", cpu=gate.wait).options(on="a"), 30)
        try:
            submissions = [policy.submit(quick) for _ in range(20)] + [
                policy.enqueue(quick) for _ in range(20)
            ]
            assert all(each.wait(10) for each in submissions)
        finally:
            gate.set()
    assert {each.resource_name for each in submissions} == {"b"}


@pytest.mark.parametrize("warm_up_calls", [0, 10])
def test_a_burst_from_a_callback_is_shared_by_speed(warm_up_calls):
    with rig_of(devices(quick=1.0, slow=20.0)) as rig:
        rig.repeat(warm_up_calls)
        start = rig.seconds
        rig.policy.try_submit(PLAIN).add_done_callback(
            lambda _: [rig.policy.submit(PLAIN) for _ in range(300)]
        )
    assert rig.seconds - start < 1.07 * 301 / 1.05


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 2**32))
def test_every_task_of_any_graph_ends_once_and_after_its_inputs(seed):
    rng, ran = random.Random(seed), []

    def erratic(seconds):
        return lambda *args: seconds * rng.choice([0, 1, 1, 1, 30])

    machine = [
        SimulatedDevice(
            f"d{index}",
            erratic(10 ** rng.uniform(-3, 1)),
            concurrency=rng.choice([1, 1, 3]),
            silicon=rng.choice([None, None, "shared"]),
            identity=rng.choice("ab"),
        )
        for index in range(rng.randint(1, 4))
    ]
    tasks = [
        ds.Task(name, work=work).extend(simulated=lambda device, number: ran.append(number))
        for name, work in {"plain": None, "sized": abs}.items()
    ]
    submissions, inputs = [], []
    with rig_of(machine, capacity=rng.choice([None, 1, 2])) as rig:
        for number in range(rng.randint(1, 60)):
            inputs.append(rng.sample(range(number), min(number, rng.randint(0, 2))))
            task = rng.choice(tasks).options(
                after=[submissions[each] for each in inputs[-1]],
                priority=rng.choice([0, 0, 0, 1, -1]),
                on=rng.choice([None, None, rng.choice(machine).name]),
            )
            placed = rig.policy.try_submit(task, number) if rng.random() < 0.25 else None
            submissions.append(placed or rig.policy.enqueue(task, number))
            rng.choice([rig.simulator.step, rng.choice(submissions).cancel, *[int] * 8])()
    assert sorted(ran) == [number for number, each in enumerate(submissions) if not each.cancelled()]
    assert all(ran.index(each) < ran.index(number) for number in ran for each in inputs[number])


def test_a_device_that_is_tried_blind_gets_the_smallest_call_of_a_burst():
    with rig_of(devices(fast=lambda size: size * 1e-4, slow=lambda size: size * 1e-2)) as rig:
        submissions = [rig.policy.enqueue(SIZED, size) for size in (500, 900, 700, 2, 800)]
    assert [each.resource_name for each in submissions] == ["fast", "fast", "fast", "slow", "fast"]


def test_tasks_that_are_each_one_of_a_kind_keep_their_order():
    started = []
    with rig_of(devices(a=0.01, b=0.02)) as rig:
        for number in range(40):
            task = ds.Task(f"step {number}").extend(simulated=lambda device, number: started.append(number))
            rig.policy.enqueue(task, number)
    assert started == sorted(started)


def test_a_graph_does_not_wait_for_a_trial_at_a_new_size():
    with rig_of(devices(fast=lambda size: size * 1e-4, slow=lambda size: size * 1e-2)) as rig:
        rig.repeat(6, SIZED, 1)
        steps = chain(rig, SIZED, 10, 1000)
    assert {each.resource_name for each in steps} == {"fast"}


def test_other_tasks_show_which_device_suits_one_that_has_never_run():
    with rig_of(devices(slow=0.1, fast=0.01)) as rig:
        rig.repeat(6)
        steps = chain(rig, simulated_task("new"), 4)
    assert [each.resource_name for each in steps][1:] == ["fast"] * 3


def test_slow_devices_help_with_an_erratic_task():
    ratios = []
    for seed in range(4):
        rng = random.Random(seed)
        sizes = [rng.choice([0.01, 1, 1, 2]) for _ in range(48)]
        task = simulated_task(key=lambda size: 0)
        machine = [
            SimulatedDevice(f"d{index}", lambda size, each=each: size * each, identity=f"model {each}")
            for index, each in enumerate([1, 1, 3, 3, 3, 3])
        ]
        with rig_of(machine, seed=seed) as rig:
            rig.enqueue(task, sizes)
            start = rig.seconds
            rig.enqueue(task, sizes)
        ratios.append((rig.seconds - start) / (sum(sizes) / (2 + 4 / 3)))
    assert sum(ratios) / 4 < 1.15
