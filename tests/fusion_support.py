"""Arrays and NumPy functions for the tests of fusion."""

import numpy as np
from hypothesis import strategies as st
from scipy.special import erf, expit

M, N = 6, 40
SPECIAL = [np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 2.5, 1e-7, 12, -20, 89, -104, 700, 6e4]


def sample(shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def with_special_values(dtype, seed=0):
    """The last two rows stay ordinary, so that not every reduction gives NaN."""
    z = sample((M, N), dtype, seed)
    z.flat[np.random.default_rng(seed).permutation(z.size - 2 * N)[: 3 * len(SPECIAL)]] = 3 * SPECIAL
    return z


def assert_close(result, expected, ulps=4):
    limits = np.finfo(expected.dtype)
    np.testing.assert_allclose(result, expected, ulps * limits.eps, limits.smallest_normal, strict=True)


def gelu(z):
    return 0.5 * z * (1 + erf(z * 0.5**0.5))


def rms_norm(z):
    return z / np.sqrt(np.mean(z * z, axis=-1, keepdims=True) + 1e-5)


def layer_norm(z):
    return (z - z.mean(axis=-1, keepdims=True)) / np.sqrt(z.var(axis=-1, keepdims=True) + 1e-5)


def softmax(z):
    exponentials = np.exp(z - z.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def log_sum_exp(z):
    largest = np.max(z, axis=-1)
    return largest + np.log(np.sum(np.exp(z - largest[..., None]), axis=-1))


def in_place_root(x):
    x = x.copy()
    x **= 0.5
    return x


def zero_negatives(x):
    x = x.copy()
    x[x < 0] = 0
    return x


# Each fuses in every dtype. Many say the same thing, for NumPy may still treat them differently.
UNARY = [
    *(np.negative, np.positive, np.abs, np.fabs, np.square, np.reciprocal, np.sqrt, np.rint, np.round),
    *(np.exp, np.expm1, np.log, np.log1p, np.sin, np.cos, np.tanh, in_place_root, zero_negatives),
    *(lambda x, power=power: x**power for power in (1, 2, 2.0, 3, 0.5, -0.5, -1, -1.0)),
    *(lambda x, power=power: np.power(x, power) for power in (2, 3, 0.5, -1)),
    lambda x: 1 / x,
    lambda x: x.clip(0, 6),
    lambda x: x.clip(min=0),
    lambda x: np.clip(x, None, np.inf),
    lambda x: np.clip(x, np.nan, 1),
    lambda x: np.maximum(x, 0),
    lambda x: np.maximum(0, x),
    lambda x: x * (x > 0),
    lambda x: np.where(x, x, np.nan),
    lambda x: np.where(np.isfinite(x) | np.isnan(x), -np.inf, x),
    lambda x: x.astype(bool).astype(x.dtype),
    lambda x: x.astype(np.float16).astype(x.dtype),
    lambda x: x.astype(np.float32).astype(x.dtype),
    lambda x: np.full_like(x, 1e30),
]
BINARY = [
    *(np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum, np.fmax, np.fmin),
    lambda x, y: np.clip(x, y, 2),
    lambda x, y: np.where(x > y, x, y),
    lambda x, y: ((x <= y) ^ np.isinf(y)).astype(x.dtype),
    lambda x, y: ((x != y) & ~(x >= y) | (x == y) * (x < 1)).astype(x.dtype),
    lambda x, y: np.logical_and(x, np.logical_not(y)).astype(x.dtype),
]
SCIPY = [erf, expit]  # which widen float16 to float64

_REDUCING = [
    lambda x: x.sum(axis=-1),
    lambda x: x.mean(-1, keepdims=True),
    lambda x: np.var(x, axis=1, ddof=1),
    lambda x: x.std(-1)[:, None],
    lambda x: np.max(x, axis=(-1,)),
    lambda x: np.minimum.reduce(x, axis=-1, keepdims=True),
    lambda x: np.linalg.norm(x, axis=-1, keepdims=True),
    lambda x: x - x.max(-1, keepdims=True),
    lambda x: x / x.sum(-1).reshape(-1, 1),
    lambda x: x.mean(-1, dtype=np.float32, keepdims=True).squeeze(-1),
]
_DOUBTFUL_UNARY = [
    *(np.isnan, np.arctan),
    lambda x: 2**x,
    lambda x: ~(x > 0),
    lambda x: x.astype(np.float32),
    lambda x: x.astype(np.float16),
    lambda x: x[..., : N // 2],
    lambda x: x[:, N // 2 :],
    lambda x: x[::-1],
    lambda x: x[..., None],
    lambda x: x[:, 0],
    lambda x: np.split(x, 2, axis=-1)[1],
    lambda x: x - x.max(),
    lambda x: x - x.max(-1),
    lambda x: x.sum(0),
]
_DOUBTFUL_BINARY = [
    *(np.less, np.bitwise_or, np.power),
    lambda x, y: np.multiply(y, x),
    lambda x, y: np.where(y, x, 0),
    lambda x, y: x.__iadd__(y),
    lambda x, y: np.maximum(x, y, out=x),
]


def functions(dtype, rows=M):
    """Random functions of an array with N columns. Some cannot be fused, and some are errors."""
    shapes = st.sampled_from([(N,), (rows, 1), (rows,), (rows, N), (1, 1), (), (N // 2,), (2, rows, N)])
    arrays = st.builds(sample, shapes, st.sampled_from([dtype] * 6 + ["?", "i1", "f2", "f8", ">f4"]))
    numbers = st.sampled_from([0, 2, -1, True, 0.1, 1e30, np.nan, -np.inf, np.float32(3), np.float64(0.5)])
    constants = (arrays | numbers).map(lambda value: lambda z: value)
    unary = st.sampled_from(UNARY + SCIPY) | st.sampled_from(_REDUCING) | st.sampled_from(_DOUBTFUL_UNARY)
    binary = st.sampled_from(BINARY + _DOUBTFUL_BINARY)
    return st.recursive(
        st.just(lambda z: z),
        lambda inner: (
            st.builds(lambda f, x: lambda z: f(x(z)), unary, inner)
            | st.builds(lambda f, x, y: lambda z: f(x(z), y(z)), binary, inner, inner | constants)
        ),
        max_leaves=6,
    )
