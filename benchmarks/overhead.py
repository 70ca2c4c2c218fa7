"""What dselect adds: to an empty task, to a chain, to an urgent task's wait, and to a program's start."""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from harness import Figure, describe_machine, print_figures

import dselect as ds

ROUNDS = 41
CALLS = 300
TARGETS = {
    ds.FixedResourcePolicy: 1.5,
    ds.RoundRobinPolicy: 1.5,
    ds.DynamicLoadPolicy: 1.5,
    ds.AutoTunePolicy: 2.0,
    ds.EarliestFinishPolicy: 2.0,
}


def nothing():
    pass


EMPTY = ds.Task("empty", cpu=nothing)


def seconds_per_call(call):
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS


async def seconds_per_await(call):
    start = time.perf_counter()
    for _ in range(CALLS):
        await call()
    return (time.perf_counter() - start) / CALLS


def figure(measure, pairs, target):
    """Thread wake-ups drift severalfold, so each short turn is compared with the bare turn beside it."""
    ratio = statistics.median(ours / bare for ours, bare in pairs)
    ours, bare = (statistics.median(column) * 1e6 for column in zip(*pairs, strict=True))
    return Figure(measure, ratio, at_most=target, note=f"{ours:.1f} us against {bare:.1f} us")


def round_trip(policy_type, task, label, target):
    with ThreadPoolExecutor(1) as pool, policy_type([pool]) as policy:
        contestants = (lambda: policy.submit_and_wait(task), lambda: pool.submit(nothing).result())
        pairs = [tuple(map(seconds_per_call, contestants)) for _ in range(ROUNDS)]
    return figure(f"{policy_type.__name__}, {label}", pairs, target)


async def async_round_trip():
    with ThreadPoolExecutor(1) as pool:
        async with ds.DynamicLoadPolicy([pool]) as policy:
            ours = partial(policy.submit_and_wait_async, EMPTY)
            bare = partial(asyncio.get_running_loop().run_in_executor, pool, nothing)
            pairs = [(await seconds_per_await(ours), await seconds_per_await(bare)) for _ in range(ROUNDS)]
    return figure("submit_and_wait_async over run_in_executor", pairs, 1.5)


def chain(policy_type, tasks=2000):
    """Building the graph counts for us. Dask gets its own ready-made, as a plain dict."""
    from dask.threaded import get

    step = ds.Task("step", cpu=abs)
    graph = {"t0": 0} | {f"t{n + 1}": (abs, f"t{n}") for n in range(tasks)}

    def ours():
        last = 0
        for _ in range(tasks):
            last = policy.enqueue(step, last)
        last.result()

    def seconds_per_task(call):
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) / tasks

    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b, policy_type([a, b]) as policy:
        contestants = (ours, lambda: get(graph, f"t{tasks}", num_workers=2))
        pairs = [tuple(map(seconds_per_task, contestants)) for _ in range(7)]
    return figure(f"{policy_type.__name__}, a chain, over Dask's threaded scheduler", pairs, 1.5)


def urgent_wait(policy_type, task_seconds=0.02, threads=16):
    batch, urgent = ds.Task("batch", cpu=time.sleep), ds.Task("urgent", cpu=time.perf_counter)
    is_over, waits = threading.Event(), []

    def keep_busy():
        while not is_over.is_set():
            policy.submit_and_wait(batch, task_seconds)

    with ThreadPoolExecutor(1) as pool, policy_type([pool]) as policy, ThreadPoolExecutor(threads) as callers:
        for _ in range(threads):
            callers.submit(keep_busy)
        for number in range(12):
            time.sleep(task_seconds * (2 + number / 12))
            asked_at = time.perf_counter()
            waits.append(policy.submit_and_wait(urgent.options(priority=1)) - asked_at)
        is_over.set()
    measure = f"{policy_type.__name__}, an urgent task's longest wait behind {threads} threads"
    return Figure(measure, max(waits) / task_seconds, at_most=2, unit=" tasks")


def import_time():
    script = "import numpy, time; t = time.perf_counter(); import dselect; print(time.perf_counter() - t)"
    with tempfile.TemporaryDirectory() as folder:
        # pip compiles what it installs, so the first run here writes bytecode and is not counted.
        env = {**os.environ, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        _, *runs = [float(subprocess.check_output([sys.executable, "-c", script], env=env)) for _ in range(8)]
    return Figure("import dselect, after NumPy", statistics.median(runs) * 1e3, at_most=50, unit=" ms")


def main():
    print(describe_machine())
    print("Wake-ups are cheapest, and so the ratios highest, on one core: try `taskset -c 0` too.")
    figures = [round_trip(policy_type, EMPTY, "Task", target) for policy_type, target in TARGETS.items()]
    figures.append(round_trip(ds.DynamicLoadPolicy, lambda pool: pool.submit(nothing), "launcher", 1.5))
    figures.append(asyncio.run(async_round_trip()))
    for measure in (chain, urgent_wait):
        figures += [measure(policy_type) for policy_type in (ds.DynamicLoadPolicy, ds.EarliestFinishPolicy)]
    print_figures([*figures, import_time()])


if __name__ == "__main__":
    main()
