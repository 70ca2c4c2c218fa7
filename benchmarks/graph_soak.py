"""Random graphs of staged tasks, with failing moves and tasks, and cancellations: all right, and no growth.

They run on every discovered resource, and on two small make-believe cards whose links fail now and then.
"""

import argparse
import logging
import random
import sys
import weakref
from collections import Counter
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pyopencl as cl
from harness import Figure, describe_machine, print_figures
from soak import POLICIES, STAGES, CountedBuffer, Growth

import dselect as ds

TASKS_PER_GRAPH = 50
ELEMENTS = 16_384
CARD_BYTES = 6 * 4 * ELEMENTS
FAULT_RATE = 0.01


class InjectedError(Exception):
    pass


def fail_sometimes():
    if random.random() < FAULT_RATE:
        raise InjectedError


class CardArray:
    def __init__(self, card, values):
        self.card, self.values = card, values
        self.shape, self.dtype, self.nbytes = values.shape, values.dtype, values.nbytes
        card.arrays.add(self)


class Card(ds.MemorySpace):
    capacity_bytes = CARD_BYTES

    def __init__(self):
        self.arrays = weakref.WeakSet()
        self.threads = ThreadPoolExecutor(2)

    def holds(self, value):
        return isinstance(value, CardArray) and value.card is self

    def upload(self, array):
        fail_sometimes()
        return CardArray(self, array.copy())

    def download(self, value):
        fail_sometimes()
        return value.values.copy()


class CardBackend(ds.BackendBase):
    kind = "card"

    def accepts(self, resource):
        return isinstance(resource, Card)

    def concurrency(self, resource):
        return 2

    def memory_space(self, resource):
        return resource

    def submit(self, resource, job):
        resource.threads.submit(job.execute)


@ds.task(staged=True, retries=1)
def subtract(x, y):
    fail_sometimes()
    return x - y


subtract.register("opencl")(lambda queue, x, y: subtract(x, y))
subtract.register("card")(lambda card, x, y: CardArray(card, subtract(x.values, y.values)))


def run_graph(policies, verdicts):
    """Each task takes two recent values, from any policy."""
    arrays = [np.full(ELEMENTS, random.randrange(100), np.int32) for _ in range(4)]
    nodes = [(array if index % 2 else ds.resident(array), array[:1]) for index, array in enumerate(arrays)]
    for _ in range(TASKS_PER_GRAPH):
        (x, x_value), (y, y_value) = random.choices(nodes[-10:] + nodes[:4], k=2)
        nodes.append((random.choice(policies).enqueue(subtract, x, y), x_value - y_value))
    if random.random() < 0.2:
        random.choice(nodes[4:])[0].cancel()
    for submission, value in reversed(nodes[4:]):
        try:
            verdicts["right" if (submission.result(60).get() == value).all() else "wrong"] += 1
        except (InjectedError, ds.DeviceError, CancelledError):
            verdicts["failed"] += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=2000)
    graphs = parser.parse_args().graphs
    print(describe_machine())
    logging.getLogger("dselect").setLevel(logging.CRITICAL)  # Injected faults rest resources all the time.
    random.seed(0)
    cl.Buffer = CountedBuffer
    cards, growth, verdicts = {"card0": Card(), "card1": Card()}, Growth(), Counter()
    policies = [policy_type({**cards, **ds.discover()}, backend=CardBackend()) for policy_type in POLICIES]
    for _ in range(STAGES):
        for _ in range(graphs // STAGES):
            run_graph(policies, verdicts)
        for policy in policies:
            policy.submission_group().wait()
        growth.sample()
    for policy in policies:
        policy.close()
    note = f"{verdicts['failed']:,} ended in an injected fault or a cancellation"
    figures = [
        Figure(f"Of {verdicts.total():,} tasks: wrong", verdicts["wrong"], at_most=0, unit="", note=note),
        Figure(
            "Arrays left on the cards", sum(len(card.arrays) for card in cards.values()), at_most=0, unit=""
        ),
    ]
    sys.exit(not print_figures([*figures, *growth.figures("Graphs")]))


if __name__ == "__main__":
    main()
