"""Real products on two real resources, one of which shares its core with a busy process. Linux only.

Each resource is a thread that runs NumPy, pinned to a core of its own.
"""

import os
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
from harness import Figure, describe_machine, print_figures
from threadpoolctl import threadpool_limits

import dselect as ds
from dselect.gemm import gemm

SHAPES = [(64, 1024, 1024), (256, 256, 256), (512, 512, 512), (768, 768, 768), (1024, 1024, 1024)]
TASKS = 150
ROUNDS = 3


def pinned_executor(core: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, {core}))


@contextmanager
def busy_process(core: int):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, {core})
            yield
        finally:
            process.kill()


def makespan(make_policy, operands) -> float:
    start = time.perf_counter()
    with make_policy() as policy:
        submissions = [policy.submit(gemm, a, b) for a, b in operands]
    seconds = time.perf_counter() - start
    for submission, (a, b) in zip(submissions, operands, strict=True):
        np.testing.assert_allclose(submission.result()[0], a[0] @ b, rtol=1e-4)
    return seconds


def main():
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if len(cores) < 2:
        sys.exit("this benchmark needs two cores, and a system that can pin threads to them")
    print(describe_machine())
    rng = np.random.default_rng(0)
    pairs = [(rng.random((m, k), np.float32), rng.random((k, n), np.float32)) for m, n, k in SHAPES]
    operands = random.Random(0).choices(pairs, k=TASKS)

    with (
        threadpool_limits(1),
        pinned_executor(cores[0]) as slowed,
        pinned_executor(cores[-1]) as free,
        busy_process(cores[0]),
    ):
        contestants = {
            "earliest finish": partial(ds.EarliestFinishPolicy, [slowed, free]),
            "round robin": partial(ds.RoundRobinPolicy, [slowed, free]),
            "the free one alone": partial(ds.FixedResourcePolicy, [free]),
            "the slowed one alone": partial(ds.FixedResourcePolicy, [slowed]),
        }
        rounds = [[makespan(each, operands) for each in contestants.values()] for _ in range(ROUNDS)]

    ours, *others = map(statistics.median, zip(*rounds, strict=True))
    print_figures(
        [
            Figure(f"Speed over {name}", other / ours, at_least=1, note=f"{ours:.2f} s against {other:.2f} s")
            for name, other in zip(list(contestants)[1:], others, strict=True)
        ]
    )


if __name__ == "__main__":
    main()
