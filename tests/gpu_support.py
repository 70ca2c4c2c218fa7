"""Products with known answers, for the tests of the device layer."""

from dataclasses import replace

import numpy as np

from dselect.fusion import trace
from dselect.gemm.arch import gpu_cost
from dselect.gemm.config import GemmConfig
from dselect.gemm.device import runner
from dselect.gemm.product import Product

TOLERANCE = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-13}


def config(kernel="pipelined", block=(32, 16, 4), tile=(4, 4), **others):
    return GemmConfig(
        kernel=kernel,
        block_m=block[0],
        block_n=block[1],
        block_k=block[2],
        tile_m=tile[0],
        tile_n=tile[1],
        threads_m=block[0] // tile[0],
        threads_n=block[1] // tile[1],
        **{"vector_width": 4, "stages": gpu_cost.STAGES[kernel], **others},
    )


SMALL = config()  # Most tests share it, and so share one build.
MFMA = config("mfma", (64, 32, 2), (4, 4))


def normal(shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def product_of(a, b, epilogue=None, **others):
    """`out` starts as NaN, so that an element that is never written shows."""
    shape = (*a.shape[:2], b.shape[2])
    fused = epilogue and trace(epilogue, shape, a.dtype, ())
    out = np.full((*shape[:2], shape[2] // (2 if fused and fused.gated else 1)), np.nan, a.dtype)
    return Product(a, b, out, epilogue=fused, **others)


def random_product(m, n, k, dtype="float32", batch=1, **others):
    return product_of(normal((batch, m, k), dtype, 1), normal((batch, k, n), dtype, 2), **others)


def with_masks(product, block, share=0.5, seed=0):
    """Both masks, with NaN in every dead block of `a`."""
    rng = np.random.default_rng(seed)
    a_mask, out_mask = (
        rng.random((-(-product.m // block), -(-size // block))) < share for size in (product.k, product.n_out)
    )
    a = np.where(spread(a_mask, block, product.a), product.a, np.nan)
    return replace(product, a=a, a_mask=a_mask, out_mask=out_mask, mask_block=block)


def spread(mask, block, array):
    rows, columns = (np.arange(size) // block for size in array.shape[1:])
    return mask[np.ix_(rows, columns)]


def assert_right(product, epilogue=None):
    """Compare `out` with NumPy's answer in float64."""
    a = product.a.astype("float64")
    if product.a_mask is not None:
        a = np.where(spread(product.a_mask, product.mask_block, a), a, 0)
    expected = product.alpha * (a @ product.b.astype("float64"))
    if product.c is not None:
        expected += product.beta * product.c.astype("float64")
    if epilogue is not None:
        expected = epilogue(expected)
    if product.out_mask is not None:
        live = spread(product.out_mask, product.mask_block, expected)
        assert not product.out[:, ~live].any()
        expected = np.where(live, expected, 0)
    tolerance = TOLERANCE[product.dtype.name] * max(1, abs(expected).max())
    np.testing.assert_allclose(product.out, expected, rtol=0, atol=tolerance, equal_nan=False)


def check(queue, product, config, epilogue=None):
    runner.multiply(queue, product, config)
    assert_right(product, epilogue)


def check_depths(queue, config, dtype="float32", ragged=(3, 5)):
    """One to seven k-tiles reach the prologue alone, both tails, and one and two turns of the main loop."""
    m, n = config.block_m + ragged[0], config.block_n + ragged[1]
    for tiles in range(1, 8):
        for short in (0, 1):
            check(queue, random_product(m, n, max(1, tiles * config.block_k - short), dtype), config)


def swiglu(bias):
    """A gated epilogue that captures an array and a scalar."""

    def epilogue(z):
        half = z.shape[-1] // 2
        gate = z[..., :half] * 0.5 + bias
        return gate / (1 + np.exp(-gate)) * z[..., half:]

    return epilogue
