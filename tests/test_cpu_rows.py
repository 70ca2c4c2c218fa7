"""A prologue, the product and a reduction in one pass of the CPU kernel."""

import math

import numpy as np
import pyopencl as cl
import pytest
from cpu_support import LAYOUTS, elements
from fusion_support import log_sum_exp, rms_norm, sample
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import dselect as ds
from dselect.gemm import gemm, resident
from dselect.gemm.arch import cpu
from dselect.gemm.device import rowwise
from dselect.opencl import compiler


@pytest.fixture(autouse=True)
def _on_a_processor(cl_device):
    if not cl_device.type & cl.device_type.CPU:
        pytest.skip("the OpenCL device is not a processor")


def functions(k, n):
    weight, bias = sample(k, seed=2), sample(n, seed=3)
    return {"prologue": lambda a: rms_norm(a) * weight, "epilogue": lambda z: log_sum_exp(z + bias)}


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.sampled_from([(2,), (77,), (300,), (3, 13)]),
    n=st.sampled_from([64, 250, 448]),
    k=st.sampled_from([2, 45, 1100]),
    layout=st.sampled_from(["rows", "columns", "backwards", "spread"]),
    options=st.sets(st.sampled_from(["resident", "c", "a_mask"])),
)
def test_any_shape_and_stride_takes_one_pass_and_matches_numpy(
    queue, monkeypatch, rows, n, k, layout, options
):
    monkeypatch.setattr(cpu, "LAUNCH_BYTES", math.inf)  # Or a small cache would call for separate passes.
    monkeypatch.setattr(rowwise, "run", None)
    a, b = LAYOUTS[layout](sample((*rows, k))), LAYOUTS[layout](sample((k, n), seed=1))
    arguments = functions(k, n)
    z = arguments["prologue"](a)
    if "a_mask" in options:
        mask = np.random.default_rng(0).random((-(-rows[-1] // 128), -(-k // 128))) < 0.6
        arguments["a_mask"], z = mask, z * elements(mask, 128, z.shape[-2:])
    z = z @ b
    if "c" in options:
        arguments |= {"alpha": 0.5, "beta": 2, "c": sample(z.shape, seed=4)}
        z = 0.5 * z + 2 * arguments["c"]
    result = gemm.run(queue, a, resident(b) if "resident" in options else b, **arguments)
    np.testing.assert_allclose(result, arguments["epilogue"](z), rtol=1e-4, atol=1e-4, strict=True)


def test_a_miscompiled_pass_gives_way_to_separate_ones(cl_device, monkeypatch):
    def spoil(context, device, source, build=compiler.build):
        return build(context, device, source.replace("reduction_row(sums, 1,", "reduction_row(sums + 1, 1,"))

    monkeypatch.setattr(compiler, "build", spoil)
    context = cl.Context([cl_device])
    a, b = sample((50, 70)), sample((70, 90), seed=1)
    with ds.FixedResourcePolicy([cl.CommandQueue(context)]) as policy:
        for _ in range(2):
            submission = policy.submit(gemm, a, b, epilogue=lambda z: z.sum(-1))
            np.testing.assert_allclose(submission.result(), (a @ b).sum(-1), atol=1e-3)
            assert "known-answer check" in submission.explain()
