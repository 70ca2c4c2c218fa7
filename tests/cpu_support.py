"""Products that exercise the CPU kernel, each checked against NumPy in double precision.

Run as a script, it takes every form through them under Oclgrind.
"""

from dataclasses import replace

import numpy as np
from ml_dtypes import bfloat16

from dselect.fusion import trace
from dselect.gemm import GemmConfig, gemm, resident
from dselect.gemm.device import cpu
from dselect.gemm.product import Product

FORMS = ("cpu", "cpu_stream", "cpu_dot", "cpu_axpy", "cpu_small")
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: np.ascontiguousarray(x.mT).mT,
    "backwards": lambda x: x[..., ::-1, ::-1].copy()[..., ::-1, ::-1],
    "spread": lambda x: x.repeat(2, axis=-1).repeat(3, axis=-2)[..., ::3, ::2],
    "one row": lambda x: np.broadcast_to(x[..., :1, :], x.shape),
}


def tiny_blocks(form, width, **changes):
    """A configuration whose blocks are so small that a small product has several of each."""
    tile_m, tile_n = {
        "cpu": (6, 2 * width),
        "cpu_stream": (4, 3 * width),
        "cpu_dot": (2, 4),
        "cpu_axpy": (4, width),
        "cpu_small": (8, width),
    }[form]
    config = GemmConfig(
        kernel=form, tile_m=tile_m, tile_n=tile_n, vector_width=width,
        block_m=20, block_n=4 * tile_n, block_k=40, panel_n=2 * tile_n, threads_m=1, threads_n=1, stages=0,
    )  # fmt: skip
    return replace(config, **changes)


def gate(bias):
    def epilogue(z):
        half = z.shape[-1] // 2
        return (z[..., :half] + bias) * z[..., half:]

    return epilogue


def elements(mask, block, shape):
    return mask.repeat(block, axis=0).repeat(block, axis=1)[: shape[0], : shape[1]]


def check_product(
    queue, config, m, n, k, *, dtypes=(np.float32,) * 2, batch=(), layouts=("rows", "rows"),
    scaled=False, gated=False, masks=(), mask_block=8, residents=False, seed=0,
):  # fmt: skip
    """`n` counts the result's columns. Dead blocks hold NaN, and so does all the memory around `out`."""
    rng = np.random.default_rng(seed)
    dtype = np.float32 if bfloat16 in dtypes else dtypes[0]

    def random(*shape, dtype=dtype):
        return rng.uniform(-1, 1, shape).astype(dtype)

    def random_mask(rows, columns):
        return rng.random((-(-rows // mask_block), -(-columns // mask_block))) < 0.5

    a = random(*batch, m, k, dtype=dtypes[0])
    b = LAYOUTS[layouts[1]](random(*batch, k, n * (1 + gated), dtype=dtypes[1]))
    options = {"config": config, "mask_block": mask_block}
    if "a_mask" in masks:
        options["a_mask"] = random_mask(m, k)
        live = elements(options["a_mask"], mask_block, (m, k))
        a[..., ~live] = np.nan
        a = LAYOUTS["rows" if layouts[0] == "one row" else layouts[0]](a)
        expected = np.where(live, a.astype(float), 0) @ b.astype(float)
    else:
        a = LAYOUTS[layouts[0]](a)
        expected = a.astype(float) @ b.astype(float)
    if scaled:
        options |= {"alpha": 0.5, "beta": -2, "c": LAYOUTS[layouts[0]](random(*expected.shape))}
        expected = 0.5 * expected - 2 * options["c"].astype(float)
    if gated:
        options["epilogue"] = gate(random(n))
        expected = options["epilogue"](expected)
    if "out_mask" in masks:
        options["out_mask"] = random_mask(m, n)
        expected = np.where(elements(options["out_mask"], mask_block, (m, n)), expected, 0)
    if residents:
        a, b = resident(a), resident(b)

    frame = np.full((*batch, m + 2, n + 3), np.nan, dtype)
    out = frame[..., 1:-1, 1:-2]
    gemm.run(queue, a, b, out, **options)
    scale = max(np.abs(expected).max(), k**0.5)
    np.testing.assert_allclose(
        out, expected, rtol=0, atol=scale * np.finfo(dtype).eps * (3 if dtype == np.float16 else 16)
    )
    assert np.isnan(frame).sum() == frame.size - out.size, "the kernel wrote outside `out`"


def check_every_path(queue):
    for form in FORMS:
        config = tiny_blocks(form, 4, block_k=16)
        check_product(queue, config, 23, 27, 19, batch=(2,), scaled=True)
        check_product(queue, replace(config, transposed=True, split_k=2), 9, 13, 35, layouts=("columns",) * 2)
        check_product(queue, config, 13, 11, 21, gated=True, masks=("a_mask", "out_mask"), residents=True)
        check_product(queue, config, 7, 13, 18, dtypes=(np.float16,) * 2, layouts=("backwards", "rows"))
    gemm.run(queue, np.ones((45, 2), "f4"), np.ones((2, 3), "f4"), config=tiny_blocks("cpu_small", 4))
    check_product(
        queue, tiny_blocks("cpu", 4), 7, 13, 19, dtypes=(bfloat16,) * 2, layouts=("rows", "columns")
    )
    check_whole_rows(queue)


def check_whole_rows(queue):
    """Through the launcher, as only a real processor is given this kernel unasked."""
    a, b, out = np.ones((1, 14, 21), "f4"), np.ones((1, 21, 11), "f4"), np.empty((1, 14, 1), "f4")
    prologue = trace(lambda a: a / a.sum(-1, keepdims=True), a.shape, a.dtype)
    epilogue = trace(lambda z: z.mean(-1), (1, 14, 11), a.dtype)
    product = Product(a, b, out, alpha=2, prologue=prologue, epilogue=epilogue)
    cpu.prepare(queue, product, tiny_blocks("cpu", 4, block_m=6, block_k=16))(queue, product)
    np.testing.assert_allclose(out, 2, rtol=1e-6)


if __name__ == "__main__":
    import pyopencl as cl

    (simulator,) = [platform for platform in cl.get_platforms() if platform.name == "Oclgrind"]
    check_every_path(cl.CommandQueue(cl.Context(simulator.get_devices())))
