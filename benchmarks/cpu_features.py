"""What the CPU kernel does that a BLAS does not: fusion, sparsity, 16-bit types and small batches."""

from __future__ import annotations

import argparse
import math
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl
from cpu_common import matrix, processor_queue, require_close
from harness import Figure, interleaved, print_figures
from numpy.typing import NDArray

from dselect.gemm import gemm, resident
from dselect.gemm.device.cpu_source import has_bfloat_dot

Array = NDArray[Any]

MASKED = [  # m, n, k and the mask's block
    (1280, 1280, 1280, 128),
    (1280, 1280, 1280, 64),
    (2048, 2048, 512, 128),
    (4096, 4096, 512, 128),
    (2048, 2048, 2048, 128),
    (2048, 2048, 2048, 64),
    (2048, 2048, 2048, 32),
]


def speed_up(baseline: Callable[[], Array], ours: Callable[[], Array]) -> float:
    require_close(ours(), baseline())
    seconds = interleaved({"baseline": baseline, "ours": ours}, warm_up=False)
    return seconds["baseline"] / seconds["ours"]


def swiglu(z: Array, scale: Array, bias: Array) -> Array:
    z = z * scale + bias
    half = z.shape[-1] // 2
    gate, up = z[..., :half], z[..., half:]
    return gate / (1 + np.exp(-gate)) * up


def fusion(queue: cl.CommandQueue) -> Iterator[Figure]:
    for m, n, k in [(4096, 2048, 64), (4096, 2048, 128), (4096, 2048, 256), (1024, 1024, 256)]:
        a, b = matrix(m, k), matrix(k, n)
        epilogue = partial(swiglu, scale=matrix(n) + 1, bias=matrix(n))
        separate = partial(lambda a, b, epilogue: epilogue(a @ b), a, b, epilogue)
        ratio = speed_up(separate, partial(gemm.run, queue, a, b, epilogue=epilogue))
        yield Figure(f"SwiGLU with scale and bias, {m} x {n} x {k}, over separate passes", ratio, 2.5)


def sparsity(queue: cl.CommandQueue) -> Iterator[Figure]:
    def live_fifth(rows: int, columns: int, block: int) -> tuple[Array, Array]:
        """A mask, and the same with an entry for each element."""
        shape = -(-rows // block), -(-columns // block)
        order = np.random.default_rng(0).permutation(math.prod(shape)).reshape(shape)
        mask = order < round(order.size / 5)
        return mask, mask.repeat(block, axis=0).repeat(block, axis=1)[:rows, :columns]

    for m, n, k, block in MASKED:
        a, b = matrix(m, k), matrix(k, n)
        (out_mask, in_out), (a_mask, in_a) = live_fifth(m, n, block), live_fifth(m, k, block)
        dense = partial(gemm.run, queue, a, b)
        masked = {
            "out_mask": partial(dense, mask_block=block, out_mask=out_mask),
            "a_mask": partial(dense, mask_block=block, a_mask=a_mask),
        }
        require_close(masked["out_mask"](), a @ b * in_out)
        require_close(masked["a_mask"](), a * in_a @ b)
        seconds = interleaved({"NumPy": partial(np.matmul, a, b), "dense": dense, **masked})
        for name in masked:
            ratio = min(seconds["NumPy"], seconds["dense"]) / seconds[name]
            measure = f"{name} 20% live, {m} x {n} x {k}, blocks of {block}, over the faster dense product"
            yield Figure(measure, ratio, 3.5)


def bfloat16(queue: cl.CommandQueue) -> Iterator[Figure]:
    """NumPy multiplies the same values as float32."""
    import ml_dtypes

    has_instruction = has_bfloat_dot(queue)
    for m, n, k in [(1024, 1024, 1024), (2048, 2048, 2048), (1024, 700, 512), (128, 3072, 768)]:
        a, b = matrix(m, k, dtype=ml_dtypes.bfloat16), matrix(k, n, dtype=ml_dtypes.bfloat16)
        in_float32 = partial(np.matmul, a.astype(np.float32), b.astype(np.float32))
        ratio = speed_up(in_float32, partial(gemm.run, queue, a, b))
        measure = f"Two bfloat16 operands, {m} x {n} x {k}, over NumPy's float32"
        yield Figure(measure, ratio, 1.7) if has_instruction else Figure(measure, ratio, note="by widening")

    n, k = 4096, 8192  # Beyond the cache.
    b = matrix(k, n, dtype=ml_dtypes.bfloat16)
    weights, b = resident(b), b.astype(np.float32)
    for m in (1, 2, 4, 8, 16):
        a = matrix(m, k)
        ratio = speed_up(partial(np.matmul, a, b), partial(gemm.run, queue, a, weights))
        yield Figure(f"{m} x {n} x {k}, float32 times resident bfloat16, over NumPy's float32", ratio, 1.5)


def half_precision(queue: cl.CommandQueue) -> Iterator[Figure]:
    def by_casting(a: Array, b: Array) -> Array:
        return (a.astype(np.float32) @ b.astype(np.float32)).astype(np.float16)

    for m, n, k in [(512, 512, 512), (1024, 1024, 1024), (2048, 2048, 2048), (16, 4096, 2048)]:
        a, b = matrix(m, k, dtype=np.float16), matrix(k, n, dtype=np.float16)
        ratio = speed_up(partial(by_casting, a, b), partial(gemm.run, queue, a, b))
        yield Figure(f"float16, {m} x {n} x {k}, over casting to float32 and back", ratio, 1.3)


def others(queue: cl.CommandQueue) -> Iterator[Figure]:
    a = matrix(1536, 1536, dtype=np.float64)
    yield Figure(
        "float64, 1536^3, over NumPy", speed_up(partial(np.matmul, a, a), partial(gemm.run, queue, a, a))
    )
    for batch, size in [(50_000, 4), (20_000, 8), (10_000, 16), (2_000, 32), (500, 64)]:
        a, b = matrix(batch, size, size), matrix(batch, size, size)
        ratio = speed_up(partial(np.matmul, a, b), partial(gemm.run, queue, a, b))
        yield Figure(f"A batch of {batch} products of {size}^3, over NumPy", ratio)


def memory(queue: cl.CommandQueue) -> Iterator[Figure]:
    """NumPy allocates the kernel's scratch, so tracemalloc sees it. A new context starts with none."""
    for size, transposed in [(2048, False), (2048, True), (6476, False)]:
        a, b = matrix(size, size, transposed=transposed), matrix(size, size)
        out = np.empty((size, size), np.float32)
        context = cl.Context([queue.device])
        fresh = cl.CommandQueue(context)
        tracemalloc.start()
        gemm.run(fresh, a, b, out)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        measure = f"Extra memory at {size}^3{', a transposed' * transposed}, over the operands' size"
        yield Figure(
            measure, peak_bytes / (a.nbytes + b.nbytes), at_most=1, note=f"{peak_bytes / 2**20:.0f} MiB"
        )


PARTS = {part.__name__: part for part in (fusion, sparsity, half_precision, bfloat16, others, memory)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    queue = processor_queue()
    print_figures([figure for name in args.only for figure in PARTS[name](queue)])


if __name__ == "__main__":
    main()
