"""A program that its compiler gets wrong never serves a user. Here the source is spoiled on its way to it."""

from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest
from gpu_support import SMALL, check, normal, random_product, swiglu, with_masks

import dselect as ds
from dselect.gemm import GemmDesc, gemm, get_best_config, resident
from dselect.gemm.device import known_answer, runner
from dselect.opencl import checks, compiler

A, B = normal((40, 3)), normal((3, 20))


@pytest.fixture
def own_queue(cl_device):
    context = cl.Context([cl_device])
    yield cl.CommandQueue(context)


def miscompile(monkeypatch, right, wrong):
    """Gives the sources that are built."""
    built, build = [], compiler.build

    def spoil(context, device, source):
        built.append(source)
        return build(context, device, source.replace(right, wrong))

    monkeypatch.setattr(compiler, "build", spoil)
    return built


@pytest.mark.parametrize(
    ("right", "wrong", "split_k"),
    [
        ("k_tile_of(work, tile + 3)", "k_tile_of(work, tile + 2)", 1),
        ("if (tile + 2 < work->count)", "if (0)", 1),
        ("sum += partials[at]", "sum = partials[at]", 2),
    ],
    ids=["main loop", "tail", "reduction"],
)
def test_a_miscompiled_explicit_config_is_a_device_error(own_queue, monkeypatch, right, wrong, split_k):
    miscompile(monkeypatch, right, wrong)
    a, b = normal((9, 8)), normal((8, 7))
    for _ in range(2):
        with pytest.raises(ds.DeviceError, match=r"compiles it wrongly: \d+ of \d+ results"):
            gemm.run(own_queue, a, b, config=replace(SMALL, split_k=split_k))


def test_the_cpu_kernel_is_checked_too(own_queue, monkeypatch):
    config = get_best_config(GemmDesc(512, 512, 512, "float32", "sse"))
    miscompile(monkeypatch, "return *(const __global unaligned_vec *)from;", "return (vec)*from;")
    with pytest.raises(ds.DeviceError, match="known-answer check"):
        gemm.run(own_queue, A, B, config=config)


def test_a_miscompiled_epilogue_is_caught(own_queue, monkeypatch):
    miscompile(monkeypatch, "batch, row, column, 1 EPILOGUE_ARGS", "batch, row, 0, 1 EPILOGUE_ARGS")
    bias = np.zeros(20, "float32")
    with pytest.raises(ds.DeviceError, match="known-answer check"):
        gemm.run(own_queue, A, B, epilogue=lambda z: np.tanh(z + bias), config=SMALL)


def test_the_next_config_runs_and_every_call_explains_why(own_queue, monkeypatch):
    monkeypatch.setattr(runner, "stored_config", lambda *args: SMALL)
    built = miscompile(monkeypatch, "k_tile_of(work, tile + 3)", "k_tile_of(work, tile + 2)")
    a, b = normal((200, 200)), normal((200, 200), seed=1)
    with ds.FixedResourcePolicy([own_queue]) as policy:
        for _ in range(4):
            submission = policy.submit(gemm, a, b)
            np.testing.assert_allclose(submission.result(), a @ b, atol=1e-3)
            assert "passed over the 'pipelined' kernel" in submission.explain()
            assert "known-answer check" in submission.explain()
    assert len(built) == len(set(built))


def test_warm_calls_of_any_size_run_no_check(queue, monkeypatch):
    check(queue, random_product(20, 30, 40), SMALL)
    monkeypatch.setattr(known_answer, "_check", None)
    check(queue, random_product(50, 7, 90), SMALL)


@pytest.mark.parametrize("shape", [(300, 300, 300), (1, 2000, 900), (2000, 2, 900), (6, 6, 6), (8, 8, 40000)])
def test_a_check_runs_the_very_programs_that_the_user_gets(queue, monkeypatch, shape):
    def prepare_only(queue, product, config):
        sources.add(runner.LAUNCHERS[config.kernel].prepare(queue, product, config).source)
        return lambda queue, product: None

    monkeypatch.setattr(checks, "require", lambda queue, key, run, *args: run(queue, *args))
    monkeypatch.setattr(checks, "expect_no", lambda mismatches: None)
    plain = random_product(*shape)
    weights = resident(plain.b)
    gated = with_masks(random_product(*shape, epilogue=swiglu(normal((shape[1] // 2,)))), 32)
    for product in plain, replace(plain, b=weights.get(), b_resident=weights), gated:
        for config in get_best_config(runner.describe(queue.device, product)), SMALL:
            sources, launch = set(), runner.LAUNCHERS[config.kernel].prepare(queue, product, config)
            known_answer.require(queue, product, launch, prepare_only)
            assert sources == {launch.source}
