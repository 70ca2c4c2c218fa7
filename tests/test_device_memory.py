"""Pooled buffers, overlapping transfers, and what is left behind."""

import gc
import threading
import weakref
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from gpu_support import SMALL, assert_right, check, normal, product_of, random_product, swiglu, with_masks
from hypothesis import given
from hypothesis import strategies as st

from dselect.gemm import gemm, resident
from dselect.gemm.device import gpu, panels, runner
from dselect.opencl.copier import Copier
from dselect.opencl.pool import SMALLEST_BYTES, BufferPool, size_class
from dselect.opencl.session import Session
from dselect.opencl.space import space_of
from dselect.opencl.view import DeviceView
from dselect.opencl.workspace import KEPT_WITHOUT_A_QUEUE, workspace


@pytest.fixture
def small_slices(monkeypatch):
    """Makes small products overlap their transfers, as large ones do."""
    monkeypatch.setattr(gpu, "LEAST_SLICE_BYTES", 1)
    monkeypatch.setattr("dselect.opencl.session.SMALL_COPY_BYTES", 500)
    monkeypatch.setattr(gpu, "LEAST_GROUPS_PER_UNIT", 2**-20)


def record(monkeypatch, owner, name, note):
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: note() or method(*args))


@given(st.integers(1, 2**40))
def test_a_size_class_holds_the_request_and_wastes_little(nbytes):
    assert nbytes <= size_class(nbytes) <= max(1.25 * nbytes, nbytes + SMALLEST_BYTES)


def test_the_pool_reuses_buffers_and_frees_the_oldest_past_its_bound(cl_context, cl_device):
    pool = BufferPool(cl_context, cl_device)
    pool.most_idle_bytes = 2 * 2**20
    buffers = [pool.take(2**20) for _ in range(3)]
    for buffer in [*buffers, pool.take(3 * 2**20)]:
        pool.give_back(buffer)
    assert pool.idle_bytes == 2 * 2**20
    assert [pool.take(2**20 - 5) in buffers[1:] for _ in range(3)] == [True, True, False]


def test_a_warm_product_allocates_no_buffer(queue, monkeypatch):
    product = with_masks(random_product(70, 80, 90, beta=1, c=normal((1, 70, 80))), 16)
    launch = runner.multiply(queue, product, replace(SMALL, split_k=2))
    monkeypatch.setattr(cl, "Buffer", None)
    product.out[...] = np.nan
    launch(queue, product)
    assert_right(product)


def test_the_next_slice_is_sent_and_launched_before_the_last_is_awaited(queue, monkeypatch, small_slices):
    steps = []
    product = random_product(3 * SMALL.block_m, 40, 20)
    check(queue, product, SMALL)
    record(monkeypatch, gpu.Launch, "_enqueue", lambda: steps.append("launch"))
    record(monkeypatch, Copier, "download", lambda: steps.append("download"))
    check(queue, product, SMALL)
    assert steps == ["launch", "launch", "download", "launch", "download", "download"]


@pytest.mark.parametrize("batch", [1, 11])
@pytest.mark.parametrize("shared", ["", "a", "b"])
@pytest.mark.parametrize("kept", ["", "a", "b"])
def test_slices_agree_with_numpy(queue, small_slices, batch, shared, kept):
    operands = {}
    for name, sides in ("a", (200, 30)), ("b", (30, 42)):
        snapshot = resident(normal((1 if name == shared else batch, *sides)))
        operands[name] = np.broadcast_to(snapshot.get(), (batch, *sides))
        operands[f"{name}_resident"] = snapshot if name == kept else None
    epilogue = swiglu(normal((21,)))
    product = product_of(**operands, epilogue=epilogue, beta=2, c=normal((batch, 200, 42)))
    assert len(gpu.slices(product, SMALL, workspace(queue).hardware)) > 2
    check(queue, product, SMALL, epilogue)
    check(queue, replace(with_masks(product, 12), a=product.a), SMALL, epilogue)


def on_device(queue, array):
    return DeviceView.of(queue, pyopencl.array.to_device(queue, array))


@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize("names", ["a b c out", "a b", "out"])
def test_any_array_may_already_lie_on_the_device(queue, small_slices, monkeypatch, names, split_k):
    product = random_product(100, 30, 20, beta=2, c=normal((1, 100, 30)))
    frame = on_device(queue, np.full((1, 102, 33), 7, "float32"))
    views = {
        "a": on_device(queue, product.a[:, ::-1].copy())[:, ::-1],
        "b": on_device(queue, product.b.mT.copy()).mT,
        "c": on_device(queue, product.c),
        "out": frame[:, 1:-1, 3:],
    }
    moved = replace(product, **{name: views[name] for name in names.split()})
    launch = runner.multiply(queue, moved, replace(SMALL, split_k=split_k))
    assert_right(replace(product, out=np.asarray(moved.out)))
    assert (np.asarray(frame[:, :, :3]) == 7).all()

    copies = []
    record(monkeypatch, Copier, "upload", lambda: copies.append("up"))
    record(monkeypatch, Copier, "download", lambda: copies.append("down"))
    launch(queue, moved)
    assert ("up" in copies, "down" in copies) == ("c" not in names, "out" not in names)


@pytest.mark.parametrize(
    "shape", [(300, 40, 50), (40, 600, 50), (5, 6, 4000)], ids=["rows", "columns", "depth"]
)
def test_arrays_on_the_device_may_be_streamed_in_panels_too(queue, monkeypatch, shape):
    cut = panels.largest_panel
    monkeypatch.setattr(panels, "largest_panel", lambda *args: cut(*args[:3], 2**15))
    epilogue = swiglu(normal((shape[1] // 2,)))
    product = random_product(*shape, alpha=0.125, beta=2, c=normal((1, *shape[:2])), epilogue=epilogue)
    product = replace(with_masks(product, 8, share=0.9), a=product.a)
    views = {name: on_device(queue, getattr(product, name)) for name in ("a", "b", "c", "out")}
    assert runner.multiply(queue, replace(product, **views), SMALL) is None
    assert_right(replace(product, out=np.asarray(views["out"])), epilogue)


def test_an_output_that_is_only_written_is_never_uploaded(queue, monkeypatch):
    monkeypatch.setattr(workspace(queue), "works_in_host_memory", False)
    monkeypatch.setattr(Copier, "upload", None)
    with Session(queue) as session:
        buffer = session.write(out := np.empty(5, "float32")).buffer
        cl.enqueue_fill_buffer(queue, buffer, np.float32(3), 0, out.nbytes).wait()
    assert buffer.hostbuf is None
    assert (out == 3).all()


def test_a_kept_result_lends_its_buffer_only_if_the_program_never_saw_it(cl_device, monkeypatch):
    context = cl.Context([cl_device])
    queue, a = cl.CommandQueue(context), normal((200, 200))
    monkeypatch.setattr(space_of(queue), "shares_host_memory", False)
    pool = workspace(queue).pool
    unseen, seen = (gemm.run(queue, a, a, keep=True, config=SMALL) for _ in range(2))
    buffer, idle_bytes = seen.on(queue).data, pool.idle_bytes
    del seen, unseen
    assert pool.idle_bytes == idle_bytes + size_class(a.nbytes)

    gemm.run(queue, a, -a, keep=True, config=SMALL)
    cl.enqueue_copy(queue, result := np.empty_like(a), buffer)
    np.testing.assert_allclose(result, a @ a, atol=1e-3)


def test_packed_parts_are_not_confused_once_an_adopted_view_has_come_back_dense(cl_device, monkeypatch):
    queue = cl.CommandQueue(context := cl.Context([cl_device]))
    space, matrices = space_of(queue), np.arange(3, dtype="f4").reshape(3, 1, 1, 1) * np.eye(64, dtype="f4")
    monkeypatch.setattr(space, "shares_host_memory", False)
    monkeypatch.setattr(space, "capacity_bytes", 4 * matrices.nbytes)
    a, b = np.ones((3, 64, 64), "f4"), resident(pyopencl.array.to_device(queue, matrices)[1:])
    for _ in range(2):
        assert np.array_equal(gemm.run(queue, a, b, config=SMALL), a @ matrices[1:])
        b.get()
        resident(np.zeros(3 * matrices.size, "f4")).on(queue)
        assert b.on(queue).context == context


@pytest.mark.parametrize("rows", [8, 2000], ids=["small", "large"])
def test_an_upload_waits_for_what_the_caller_has_enqueued(queue, rows):
    product = random_product(rows, 20, 30)
    check(queue, product, SMALL)
    gate, negated = cl.UserEvent(queue.context), pyopencl.array.to_device(queue, -product.a)
    filling = cl.enqueue_copy(queue, product.a, negated.data, wait_for=[gate], is_blocking=False)
    threading.Timer(0.05, gate.set_status, [cl.command_execution_status.COMPLETE]).start()
    runner.multiply(queue, product, SMALL)
    filling.wait()
    assert_right(product)


def test_a_processor_reads_a_reversed_view_in_place(queue):
    if not workspace(queue).works_in_host_memory:
        pytest.skip("needs a CPU device")
    view = normal((2, 9, 7))[:, ::-2, 1:]
    with Session(queue) as session:
        wrapped = session.read(view)
        first = wrapped.buffer.hostbuf.ctypes.data + wrapped.offset * view.itemsize
    assert (first, wrapped.strides) == (view.ctypes.data, (63, -14, 1))


def test_a_driver_that_copies_what_is_off_its_alignment_gets_aligned_memory(queue, monkeypatch):
    if not workspace(queue).works_in_host_memory:
        pytest.skip("needs a CPU device")
    monkeypatch.setattr(workspace(queue), "works_at_any_address", False)
    view = normal((1, 1, 64))[..., 1:]
    with Session(queue) as session:
        wrapped = session.read(view)
        start = wrapped.buffer.hostbuf.ctypes.data
    assert start % workspace(queue).alignment_bytes == 0
    assert start + wrapped.offset * view.itemsize == view.ctypes.data


def test_a_driver_that_works_on_copies_fills_only_out(queue, monkeypatch):
    monkeypatch.setattr(workspace(queue), "works_in_host_memory", False)
    frame = np.zeros((1, 200, 205), "float32")
    check(queue, replace(random_product(200, 200, 200), out=frame[..., :200]), None)
    assert not frame[..., 200:].any()


def test_a_finished_product_is_not_kept_alive(queue):
    product = random_product(40, 40, 40)
    check(queue, product, SMALL)
    arrays = [weakref.ref(array) for array in (product.a, product.b, product.out)]
    del product
    assert not any(array() is not None for array in arrays)


def test_a_context_is_let_go_once_its_queues_are(cl_device):
    context = cl.Context([cl_device])
    unused = context.reference_count
    queue = cl.CommandQueue(context)
    check(queue, random_product(40, 40, 40), SMALL)
    check(queue, random_product(200, 200, 200), None)
    space = weakref.ref(workspace(queue))
    for newer in [cl.Context([cl_device]) for _ in range(KEPT_WITHOUT_A_QUEUE)]:
        workspace(cl.CommandQueue(newer))
    assert workspace(cl.CommandQueue(context)) is space()
    del queue
    gc.collect()
    assert space() is None
    assert context.reference_count == unused
