"""A million tasks in graphs with faults, then 20,000 real GEMMs: none lost or run twice, and no growth."""

import argparse
import asyncio
import gc
import logging
import random
import sys
import time
from collections import Counter, deque
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import psutil
import pyopencl as cl
from harness import Figure, describe_machine, print_figures

import dselect as ds
from dselect.gemm import gemm, resident

THREADS = 16
COROUTINES = 64
STAGES = 5
POLICIES = (
    ds.FixedResourcePolicy,
    ds.RoundRobinPolicy,
    ds.DynamicLoadPolicy,
    ds.AutoTunePolicy,
    ds.EarliestFinishPolicy,
)
RETRIES = 2


class Growth:
    """Memory, threads and live OpenCL buffers after each stage. The first stage is the warm-up."""

    def __init__(self):
        self.samples = []

    def sample(self):
        time.sleep(0.2)  # Idle timer threads end.
        gc.collect()
        process = psutil.Process()
        self.samples.append((process.memory_info().rss / 2**20, process.num_threads(), CountedBuffer.live))
        print("  {:.1f} MiB, {} threads, {} buffers".format(*self.samples[-1]), flush=True)

    def figures(self, what):
        memory, threads, buffers = (
            last - first for first, last in zip(self.samples[0], self.samples[-1], strict=True)
        )
        return [
            Figure(f"{what}: memory growth after warm-up", memory, at_most=20, unit=" MiB"),
            Figure(f"{what}: thread growth", threads, at_most=0, unit=""),
            Figure(f"{what}: buffer growth", buffers, at_most=0, unit=""),
        ]


class CountedBuffer(cl.Buffer):
    live = 0

    def __init__(self, *args, **kwargs):
        CountedBuffer.live += 1
        super().__init__(*args, **kwargs)

    def __del__(self):
        CountedBuffer.live -= 1


class Call:
    """One task's fate, drawn in advance, and the runs that it really had."""

    def __init__(self, rng, input=None):
        self.input = input
        self.failures = rng.choices([0, 1, RETRIES + 1], [97, 2, 1])[0]
        self.error = rng.choice([ds.DeviceError, ValueError])
        self.runs = 0

    def run(self):
        self.runs += 1
        if self.runs <= self.failures:
            raise self.error("injected")
        return self

    def is_right(self, outcome):
        if self.input is not None and not has_succeeded(self.input):
            inherited = CancelledError if self.input.cancelled() else type(self.input.exception())
            return self.runs == 0 and isinstance(outcome, inherited | CancelledError)
        if isinstance(outcome, CancelledError):
            return self.runs == 0
        if self.failures > RETRIES:
            return isinstance(outcome, self.error) and self.runs == RETRIES + 1
        return outcome is self and self.runs == self.failures + 1


def has_succeeded(submission):
    return not isinstance(outcome_of(submission), Exception)


FLAKY = ds.Task(
    "flaky", cpu=lambda call, *_: call.run(), opencl=lambda queue, call, *_: call.run(), retries=RETRIES
)


def outcome_of(submission):
    try:
        return submission.result(120)
    except Exception as error:
        return error


def from_thread(policies, count, seed):
    rng, window, verdicts = random.Random(seed), deque(), Counter()
    for number in range(count):
        policy, task = rng.choice(policies), FLAKY.options(priority=rng.choice([0, 0, 1]))
        # Half of the tasks depend on a recent one, which is as a rule another policy's.
        call = Call(rng, rng.choice(window)[1] if window and rng.random() < 0.5 else None)
        submit = rng.choice([policy.submit, policy.enqueue])
        window.append((call, submit(task, call, rng.getrandbits(40), call.input)))
        if rng.random() < 0.02:
            window[-1][1].cancel()
        while len(window) > (4 if number < count - 1 else 0):
            call, submission = window.popleft()
            verdicts[call.is_right(outcome_of(submission))] += 1
            call.input = None
    return verdicts


async def from_loop(policies, count, seed):
    rng, verdicts, numbers = random.Random(seed), Counter(), iter(range(count))

    async def caller():
        for number in numbers:
            call = Call(rng)
            try:
                outcome = await rng.choice(policies).submit_and_wait_async(FLAKY, call, number)
            except Exception as error:
                outcome = error
            verdicts[call.is_right(outcome)] += 1

    await asyncio.gather(*[caller() for _ in range(COROUTINES)])
    return verdicts


def soak_tasks(total):
    share = -(-total // (STAGES * (THREADS + 1)))
    growth, verdicts = Growth(), Counter()
    with ThreadPoolExecutor(2) as second, ThreadPoolExecutor(THREADS) as callers:
        policies = [policy_type({**ds.discover(), "second": second}, capacity=4) for policy_type in POLICIES]
        for stage in range(STAGES):
            shares = [callers.submit(from_thread, policies, share, 100 * stage + n) for n in range(THREADS)]
            verdicts += asyncio.run(from_loop(policies, share, stage))
            verdicts += sum((future.result() for future in shares), Counter())
            growth.sample()
        for policy in policies:
            policy.close()
    accepted = share * STAGES * (THREADS + 1)
    wrong = Figure(
        f"Of {accepted:,} tasks: lost, repeated or wrong", accepted - verdicts[True], at_most=0, unit=""
    )
    return [wrong, *growth.figures("Tasks")]


def soak_gemms(total):
    rng, growth, wrong = np.random.default_rng(0), Growth(), 0
    a, b = rng.standard_normal((2, 300, 300), np.float32)
    with ds.RoundRobinPolicy(capacity=4) as spread, ds.EarliestFinishPolicy() as learning:
        for _ in range(STAGES):
            for number in range(total // STAGES):
                m, n, k = rng.integers(1, 300, 3)
                x, w = a[:m, :k], b[:k, :n] if number % 3 else b[:n, :k].T
                policy = learning if number % 5 == 0 else spread
                product = policy.submit_and_wait(gemm, x, resident(w) if number % 7 == 0 else w)
                # A product with a vector checks every entry, without waking the BLAS's threads.
                wrong += not np.allclose(product.sum(1), np.einsum("ik,k->i", x, w.sum(1)), atol=0.05)
            growth.sample()
    return [Figure(f"Of {total:,} GEMMs: wrong", wrong, at_most=0, unit=""), *growth.figures("GEMMs")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--gemms", type=int, default=20_000)
    args = parser.parse_args()
    print(describe_machine())
    logging.getLogger("dselect").setLevel(logging.ERROR)  # Injected faults rest resources all the time.
    cl.Buffer = CountedBuffer
    figures = (soak_tasks(args.tasks) if args.tasks else []) + (soak_gemms(args.gemms) if args.gemms else [])
    sys.exit(not print_figures(figures))


if __name__ == "__main__":
    main()
