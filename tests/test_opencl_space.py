"""Residents on a real OpenCL driver: as the device is, and treated as one with memory of its own."""

import numpy as np
import pytest

import dselect as ds
from dselect.gemm import gemm

cl = pytest.importorskip("pyopencl")
cl_array = pytest.importorskip("pyopencl.array")

from dselect.opencl import copier  # noqa: E402
from dselect.opencl.space import space_of  # noqa: E402

VALUES = np.arange(24, dtype="f4").reshape(4, 6)
VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T,
    "offset": lambda x: x[1:3],
    "stepped": lambda x: x[::-1, 1::2],
}


@pytest.fixture(scope="module")
def queues(cl_context):
    other = cl.Context(cl_context.devices)  # On Intel's runtime a queue does not keep its context alive.
    yield [cl.CommandQueue(context) for context in (cl_context, cl_context, other)]


@pytest.fixture(params=["as it is", "copied", "page-locked"])
def queue(request, queues, monkeypatch):
    queue = queues[0]
    space = space_of(queue)
    if request.param != "as it is":
        monkeypatch.setattr(space, "shares_host_memory", False)
    if request.param == "page-locked":
        monkeypatch.setattr(copier, "CHUNK_BYTES", 20)
        for direction in "inward", "outward":
            monkeypatch.setattr(
                space, direction, copier.Copier(queue.context, queue.device, page_locked=True)
            )
    return queue


def contents(queue, array):
    """As a kernel would see them."""
    host = np.empty(array.shape, array.dtype)
    cl.enqueue_copy(queue, host, array.data)
    return host


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_an_array_is_sent_once_and_arrives_dense_on_the_queue(queue, queues, view):
    kept = ds.resident(view(VALUES))
    there = kept.on(queue)
    assert there is kept.on(queue)
    assert there.queue == queue
    assert np.array_equal(contents(queue, there), view(VALUES))
    assert kept.on(queues[1]).data == there.data


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_pyopencl_array_is_adopted_however_it_lies(queue, view):
    kept = ds.resident(view(cl_array.to_device(queue, VALUES)))
    assert np.array_equal(contents(queue, kept.on(queue)), view(VALUES))
    assert np.array_equal(kept.get(), view(VALUES))


def test_adoption_copies_nothing(queue):
    own = cl_array.to_device(queue, VALUES)
    assert ds.resident(own).on(queue) is own


def test_an_array_goes_from_one_context_to_another(queue, queues):
    other = queues[2]
    there = ds.resident(cl_array.to_device(queue, VALUES)).on(other)
    assert there.context == other.context
    assert np.array_equal(there.get(), VALUES)


def test_an_empty_array_makes_the_round_trip(queue):
    assert ds.resident(ds.resident(np.ones((0, 3))).on(queue)).get().shape == (0, 3)


def test_a_pooled_buffer_is_not_reused_while_its_values_can_be_read(queue):
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    pool = MemoryPool(ImmediateAllocator(queue))
    kept = ds.resident(cl_array.to_device(queue, VALUES, allocator=pool))
    first = cl_array.to_device(queue, -VALUES, allocator=pool)
    values = kept.get()
    del kept
    second = cl_array.to_device(queue, -VALUES, allocator=pool)
    assert np.array_equal(values, VALUES)
    assert first.data.int_ptr != second.data.int_ptr


def test_a_device_that_shares_the_hosts_memory_gets_no_copy(queues):
    queue = queues[0]
    if not (space_of(queue).shares_host_memory and space_of(queue).workspace.works_in_host_memory):
        pytest.skip("this device has memory of its own")
    kept = ds.resident(VALUES)
    assert np.shares_memory(ds.resident(kept.on(queue)).get(), kept.get())


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_each_call_sees_what_a_lent_array_holds_by_then(queue, view):
    read = ds.Task("read", opencl=lambda queue, x: contents(queue, x).tolist(), staged=True)
    own = cl_array.to_device(queue, VALUES)
    lent = view(own)
    with ds.FixedResourcePolicy([queue]) as policy:
        for values in VALUES, -VALUES:
            own.set(values)
            assert policy.submit_and_wait(read, lent) == view(values).tolist()


@pytest.mark.parametrize("is_on_device", [False, True])
def test_kernels_read_a_field_of_packed_records(queue, pool, is_on_device):
    records = np.zeros(VALUES.shape, [("flag", "u1"), ("value", "f4")])
    records["value"] = VALUES
    if is_on_device:
        buffer = cl_array.to_device(queue, records.view("u1")).data
        field = cl_array.Array(queue, VALUES.shape, "f4", data=buffer, offset=1, strides=records.strides)
    else:
        field = ds.Task("field", cpu=lambda: records["value"], staged=True).run(pool)
    assert np.array_equal(gemm.run(queue, field, VALUES.T), VALUES @ VALUES.T)
    assert np.array_equal(gemm.run(queue, VALUES.T, field), VALUES.T @ VALUES)
