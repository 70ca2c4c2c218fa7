"""Attention's arguments, where it runs, and what it does when a device lets it down."""

import re
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from attention_support import check, normal, operands, random_mask

import dselect as ds
from dselect.attention import attention, sdpa
from dselect.attention.device import runner
from dselect.opencl import compiler
from dselect.opencl.copier import Copier
from dselect.opencl.space import space_of
from dselect.opencl.workspace import workspace

Q, K, V = operands(5, 300, 4, 3, batch=(2,))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"k": K[..., :3]}, ValueError, r"q has shape \(2, 5, 4\) and k has shape \(2, 300, 3\)"),
        ({"v": V[:, :7]}, ValueError, r"k has shape \(2, 300, 4\) and v has shape \(2, 7, 3\)"),
        ({"q": normal(3, 5, 4)}, ValueError, r"\(3, 5, 4\), \(2, 300, 4\).*do not broadcast"),
        ({"q": Q[0, 0]}, ValueError, r"q has shape \(4,\).*q\[None\]"),
        ({"block_mask": np.ones((1, 2), bool)}, ValueError, r"shape \(1, 2\).*needs one of shape \(1, 3\)"),
        ({"block_mask": np.ones((3, 1, 3), bool)}, ValueError, r"shape \(3, 1, 3\).*broadcast to \(2,\)"),
        ({"block_mask": np.ones((1, 3))}, TypeError, "boolean"),
        ({"mask_block": 0}, ValueError, "at least 1"),
        ({"scale": np.ones(4)}, TypeError, "scale.*one real number"),
        ({"scale": 1j}, TypeError, "scale.*one real number"),
        ({"causal": np.ones((5, 300), bool)}, TypeError, "causal.*True or False"),
        ({"score": np.ones(300)}, TypeError, "score.*function"),
        ({"v": V * 1j}, TypeError, "complex64"),
        ({"q": Q.astype(int), "k": K.astype(int), "v": V.astype(int)}, TypeError, "int64.*astype"),
        ({"mask": None}, TypeError, "unexpected keyword argument 'mask'"),
    ],
)
def test_bad_arguments_are_named_at_once(arguments, error, words):
    arguments = {"q": Q, "k": K, "v": V} | arguments
    with pytest.raises(error, match=words):
        attention(**arguments)
    with (
        ThreadPoolExecutor(1) as pool,
        ds.RoundRobinPolicy([pool]) as policy,
        pytest.raises(error, match=words),
    ):
        policy.submit(sdpa, **arguments)


def test_a_result_beyond_the_machines_memory_is_refused():
    with pytest.raises(MemoryError, match="GiB"):
        attention(np.broadcast_to(Q[0, :1], (1 << 40, 4)), K, V)


def test_lists_and_numpy_scalars_are_taken():
    assert check(attention, Q.tolist(), K, V).dtype == np.float64
    assert check(attention, Q, K, V, scale=1 / np.sqrt(3), causal=np.True_).dtype == np.float32


def test_bfloat16_gives_float32():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    assert check(attention, *(each.astype(bfloat16) for each in (Q, K, V))).dtype == np.float32


def test_it_runs_in_another_process_if_its_score_can_be_sent():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool, ds.RoundRobinPolicy([pool]) as policy:
        check(partial(attention, policy=policy), Q, K, V, score=np.tanh)
        with pytest.raises(ds.NoResourceError, match="score cannot be pickled"):
            attention(Q, K, V, score=lambda s: s, policy=policy)


def test_operands_may_be_residents_or_a_devices_arrays_and_the_result_may_stay(queue):
    k, v = ds.resident(K), pyopencl.array.to_device(queue, V)
    with ds.FixedResourcePolicy([queue]) as policy:
        results = [attention(Q, k, v, keep=True, policy=chosen) for chosen in (policy, None)]
    for result in results:
        assert isinstance(result, ds.Resident)
        check(lambda *_, result=result: result.get(), Q, K, V)


def test_a_resident_is_uploaded_once_to_a_device_with_memory_of_its_own(queue, monkeypatch):
    if space_of(queue).shares_host_memory:
        pytest.skip("the device works in the host's memory")
    arrays = [ds.resident(each) for each in (Q, K, V)]
    sdpa.run(queue, *arrays)
    monkeypatch.setattr(Copier, "upload", None)
    check(partial(sdpa.run, queue), *arrays)


def test_a_learning_policy_tries_every_resource(queue):
    with ThreadPoolExecutor(1) as pool, ds.AutoTunePolicy([pool, queue]) as policy:
        submissions = [policy.submit(sdpa, Q, K, V, causal=True) for _ in range(12)]
    assert {each.resource for each in submissions} == {pool, queue}
    for each in submissions:
        check(lambda *_, each=each, **__: each.result(), Q, K, V, causal=True)


def test_new_masks_and_scales_build_nothing(queue, monkeypatch):
    sdpa.run(queue, Q, K, V)
    monkeypatch.setattr(compiler, "build", None)
    for seed in range(3):
        options = {"block_mask": random_mask(5, 300, 128, seed=seed), "scale": seed, "causal": seed % 2}
        check(partial(sdpa.run, queue), Q, K, V, **options)


def test_threads_may_share_a_device(cl_context):
    def attend(seed):
        q = normal(2, 100, 4, seed=seed)
        check(partial(sdpa.run, cl.CommandQueue(cl_context)), q, K, V)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(attend, range(16)))


def explained(queue, *arrays):
    with ds.FixedResourcePolicy([queue]) as policy:
        submission = policy.submit(sdpa, *arrays)
    check(lambda *_: submission.result(), *arrays)
    return submission.explain()


def test_heads_take_turns_on_a_device_that_cannot_hold_them_all(queue, monkeypatch):
    sdpa.run(queue, Q, K, V)
    monkeypatch.setattr(workspace(queue), "memory_bytes", 40_000)
    assert "groups of heads" in explained(queue, normal(3, 5, 9, 4), normal(3, 1, 300, 4), normal(5, 300, 3))


def test_exhausted_memory_is_freed_and_the_call_runs_again(queue, monkeypatch):
    sdpa.run(queue, Q, K, V)

    def fail_once(*args, **kwargs):
        monkeypatch.undo()
        raise cl.MemoryError(cl._cl._ErrorRecord("", cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, "enqueue"))

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", fail_once)
    assert "ran out of memory" in explained(queue, Q, K, V)


def test_a_miscompiled_program_serves_nobody(queue, monkeypatch, caplog):
    source, ranked_tiles = runner.source, runner.ranked_tiles
    doomed = []

    def with_a_doomed_first(*args):
        doomed.append(replace(ranked_tiles(*args)[0]))
        return doomed[0], *ranked_tiles(*args)

    def miscompiled(tiles, *args):
        """It forgets to scale down the sum of the weights."""
        text = source(tiles, *args)
        return re.sub(r"(total\[.\]) \*=? kept(\[j\])?", r"\1", text) if tiles is doomed[0] else text

    monkeypatch.setattr(runner, "source", miscompiled)
    monkeypatch.setattr(runner, "ranked_tiles", with_a_doomed_first)
    assert "known-answer check" in explained(queue, Q[:, :3], K, V)
    assert "another is tried" in caplog.text
