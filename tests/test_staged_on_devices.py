"""Graphs of staged tasks and kept products on a real OpenCL driver.

Under `scripts/on-remote-pocl` the device has memory of its own, and the bytes on its link are counted.
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import dselect as ds
from dselect.gemm import gemm

cl = pytest.importorskip("pyopencl")

from dselect.opencl.space import space_of  # noqa: E402

SIDE = 256
NBYTES = 4 * SIDE * SIDE

add = ds.Task("add", cpu=np.add, opencl=lambda queue, x, y: x + y, staged=True)


@pytest.fixture(scope="module")
def queue(cl_context):
    return cl.CommandQueue(cl_context, properties=cl.command_queue_properties.PROFILING_ENABLE)


def link_bytes():
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.split()[0] == "lo:")


def test_a_chain_crosses_a_real_link_once_each_way(queue):
    if "remote" not in queue.device.version.lower() + queue.device.name.lower():
        pytest.skip("run this under scripts/on-remote-pocl")
    ones, identity = ds.resident(np.ones((SIDE, SIDE), "f4")), ds.resident(np.eye(SIDE, dtype="f4"))

    def chain():
        step = np.zeros((SIDE, SIDE), "f4")
        for _ in range(4):
            step = policy.enqueue(gemm, policy.enqueue(add, step, ones), identity, keep=True)
        return step.result().get()

    with ds.EarliestFinishPolicy([queue]) as policy:
        chain()
        before = link_bytes()
        assert (chain() == 4).all()
        assert 2 * NBYTES <= link_bytes() - before < 2.2 * NBYTES


@pytest.mark.parametrize("policy_type", [ds.RoundRobinPolicy, ds.EarliestFinishPolicy])
def test_a_graph_that_overflows_the_device_is_right(queue, monkeypatch, policy_type):
    monkeypatch.setattr(space_of(queue), "shares_host_memory", False)
    monkeypatch.setattr(space_of(queue), "capacity_bytes", 5 * NBYTES)
    rng, choose = np.random.default_rng(0), random.Random(0).choice
    shuffles = [np.eye(SIDE, dtype="f4")[rng.permutation(SIDE)] for _ in range(3)]
    weights = [(ds.resident(each), each) for each in shuffles]
    nodes = [(each, each) for each in shuffles]
    with ThreadPoolExecutor(1) as threads, policy_type([queue, threads]) as policy:
        for index in range(50):
            (x, x_value), (y, y_value), (w, w_value) = choose(nodes), choose(nodes), choose(weights)
            if index % 2:
                nodes.append((policy.enqueue(add, x, y), x_value + y_value))
            elif index % 4:
                nodes.append((policy.enqueue(gemm, x, w, keep=True), x_value @ w_value))
            else:
                nodes.append((policy.enqueue(gemm, w, x, keep=True), w_value @ x_value))
    assert all(np.array_equal(submission.result(), value) for submission, value in nodes[3:])


def test_array_arithmetic_is_right_on_queues_that_share_a_context(cl_context):
    def count_up(queue, x):
        total = x
        for _ in range(49):
            total = total + x
        return total

    task = ds.Task("count up", opencl=count_up, staged=True)
    queues, interval = [cl.CommandQueue(cl_context) for _ in range(4)], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ds.RoundRobinPolicy(queues) as policy:
            totals = [policy.enqueue(task, np.full(16, n, np.int32)) for n in range(60)]
    finally:
        sys.setswitchinterval(interval)
    assert [set(each.result().get()) for each in totals] == [{50 * n} for n in range(60)]
