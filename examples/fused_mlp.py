"""An MLP whose weights stay on the device, and whose activations run inside the products.

`resident` uploads and packs each weight once. An `epilogue` is ordinary NumPy, compiled into the kernel.
"""

import time

import numpy as np

from dselect.gemm import matmul, resident

TOKENS, WIDTH, HIDDEN = 2048, 128, 512

generator = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return generator.standard_normal(shape, dtype=np.float32) * scale


w_in, bias_in = normal(WIDTH, 2 * HIDDEN, scale=WIDTH**-0.5), normal(2 * HIDDEN)
w_out, bias_out = normal(HIDDEN, WIDTH, scale=HIDDEN**-0.5), normal(WIDTH)
resident_in, resident_out = resident(w_in), resident(w_out)


def swiglu(z):
    gate, up = np.split(z + bias_in, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


def with_numpy(x):
    return swiglu(x @ w_in) @ w_out + bias_out + x


def with_dselect(x):
    hidden = matmul(x, resident_in, epilogue=swiglu)
    return matmul(hidden, resident_out, epilogue=lambda z: z + bias_out + x)


def median_seconds(layer, x):
    """The first calls build kernels and try devices; the median leaves them out."""
    seconds = []
    for _ in range(41):
        started = time.perf_counter()
        layer(x)
        seconds.append(time.perf_counter() - started)
    return np.median(seconds)


x = normal(TOKENS, WIDTH)
ours, numpys = median_seconds(with_dselect, x), median_seconds(with_numpy, x)
np.testing.assert_allclose(with_dselect(x), with_numpy(x), rtol=1e-4, atol=1e-4)
print(
    f"Results match. NumPy: {numpys * 1e3:.1f} ms; dselect: {ours * 1e3:.1f} ms; ratio: {numpys / ours:.1f}x"
)
