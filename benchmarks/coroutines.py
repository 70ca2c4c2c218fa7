"""10,000 coroutines waiting on capacity 2: their order, the threads that they take, and the loop's stalls."""

import asyncio
import gc
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from harness import Figure, describe_machine, print_figures

import dselect as ds

WAITERS = 10_000
# Started all in one turn of the loop, even empty coroutines stall it; a server's requests arrive over time.
ARRIVALS_PER_TURN = 100


class Collections:
    """Adds up the time in Python's garbage collector, whose full passes stop any large program."""

    seconds = 0.0

    def __call__(self, phase, info):
        self.seconds += time.perf_counter() * (-1 if phase == "start" else 1)


COLLECTIONS = Collections()
gc.callbacks.append(COLLECTIONS)


async def crowd(serve):
    """Calls `serve(number, gate)` from each coroutine, and opens the gate once all are waiting."""
    gate, ticks, threads = threading.Event(), [], []

    async def tick():
        while True:
            ticks.append((time.perf_counter(), time.perf_counter() - COLLECTIONS.seconds))
            threads.append(threading.active_count())
            await asyncio.sleep(0.001)

    ticker, waiters = asyncio.create_task(tick()), []
    for number in range(WAITERS):
        waiters.append(asyncio.create_task(serve(number, gate)))
        if number % ARRIVALS_PER_TURN == 0:
            await asyncio.sleep(0.001)
    gate.set()
    for waiter in waiters:
        await waiter
    ticker.cancel()
    stalls = [max(b - a for a, b in itertools.pairwise(clock)) * 1e3 for clock in zip(*ticks, strict=True)]
    return stalls, max(threads)


async def with_policy(pool, served):
    task = ds.Task("record", cpu=lambda number, gate: gate.wait() and served.append(number))
    async with ds.DynamicLoadPolicy([pool], capacity=2) as policy:
        return await crowd(lambda *args: policy.submit_and_wait_async(task, *args))


async def with_semaphore(pool):
    room = asyncio.Semaphore(2)

    async def serve(number, gate):
        async with room:
            await asyncio.get_running_loop().run_in_executor(pool, gate.wait)

    return await crowd(serve)


def main():
    print(describe_machine())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        stalls, baselines, out_of_order, threads = [], [], 0, 0
        for _ in range(3):
            served = []
            threads_before = threading.active_count()  # AnyIO may keep the one that closed the last policy.
            gc.collect()
            stall, most_threads = asyncio.run(with_policy(pool, served))
            gc.collect()
            baselines.append(asyncio.run(with_semaphore(pool))[0])
            stalls.append(stall)
            out_of_order += sum(got != due for got, due in zip(served, range(WAITERS), strict=True))
            threads = max(threads, most_threads - threads_before)
    longest = [
        Figure(
            measure,
            max(run[clock] for run in stalls),
            at_most=20,
            unit=" ms",
            note=f"{max(run[clock] for run in baselines):.1f} ms with asyncio.Semaphore and run_in_executor",
        )
        for clock, measure in enumerate(["Longest loop stall in 3 runs", "The same, less garbage collection"])
    ]
    print_figures(
        [
            Figure("Served out of order", out_of_order, at_most=0, unit=""),
            Figure("Extra threads", threads, at_most=0, unit=""),
            *longest,
        ]
    )


if __name__ == "__main__":
    main()
