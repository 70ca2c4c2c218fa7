"""Which configurations the GPU kernel can take, and its source for each."""

import functools
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from dselect.fusion import Fused
from dselect.gemm import kernels
from dselect.gemm.arch import gpu_cost
from dselect.gemm.config import GemmConfig, GemmDesc
from dselect.opencl.limits import Hardware
from dselect.operations.dtypes import is_bfloat16

PATCH = 16  # A group of the pack kernel copies a square of this side: 64 bytes each way, or more.
HELPER_THREADS = 64  # In a group of the pack and reduce kernels: whole warps on any GPU.

# No GPU holds more. A processor's driver keeps it all on one thread's stack, and crashes if that overflows.
MOST_SUMS_PER_THREAD = 256
MOST_SUM_BYTES_PER_BLOCK = 512 * 1024
MOST_BLOCK_K = 256  # The loop over it is unrolled.


class WaveShape(NamedTuple):
    """How a block is shared out among waves and their lanes. kernels/gpu_tiles.cl has the picture."""

    tile_m: int
    tile_n: int
    lanes_m: int
    lanes_n: int
    run_m: int
    run_n: int


@functools.lru_cache(maxsize=256)
def wave_shape(config: GemmConfig) -> WaveShape:
    if config.kernel == "mfma" and (waves := gpu_cost.mfma_waves(config)):
        # The instruction fixes the lanes, so only the number of threads is taken from `config`.
        return WaveShape(config.block_m // waves[0] // 2, config.block_n // waves[1] // 32, 2, 32, 4, 1)
    # 4 x 8 lanes share each value of a 8 ways and each of b 4 ways. A wave of 64 is two of these.
    lanes_n = gcd(config.threads_n, max(8, 32 // config.threads_m))
    lanes_m = gcd(config.threads_m, max(1, 32 // lanes_n))
    width = gpu_cost.aligned_width(config, config.vector_width)
    runs = gcd(config.tile_m, width), gcd(config.tile_n, width)
    return WaveShape(config.tile_m, config.tile_n, lanes_m, lanes_n, *runs)


def holds_pairs(config: GemmConfig) -> bool:
    """Whether a thread has both of the neighbouring columns that a gated epilogue combines."""
    return wave_shape(config).run_n % 2 == 0


def check(hardware: Hardware, desc: GemmDesc, config: GemmConfig) -> None:
    """Raise `ValueError`, naming the limit, unless `hardware` can run `config`."""
    threads = config.threads_m * config.threads_n
    local_bytes = gpu_cost.local_bytes(desc, config)
    if config.kernel == "mfma" and hardware.name not in gpu_cost.MFMA_CHIPS:
        local_bytes += 8 * threads  # Where the stand-in's lanes meet.
    sum_bytes = config.block_m * config.block_n * desc.accumulator_bytes
    device, kernel = hardware.name, "the kernel"
    for wanted, what, limit, whose in (
        (threads, "threads in a work-group", gpu_cost.most_threads(hardware), device),
        (max(local_bytes, config.local_bytes), "bytes of local memory", hardware.max_local_bytes, device),
        (config.tile_m * config.tile_n, "sums in a thread's registers", MOST_SUMS_PER_THREAD, kernel),
        (sum_bytes, "bytes of registers for a block's sums", MOST_SUM_BYTES_PER_BLOCK, kernel),
        (config.block_k, "as block_k", MOST_BLOCK_K, kernel),
        (config.stages, "stages", max(gpu_cost.STAGES.values()), kernel),
    ):
        if wanted > limit:
            raise ValueError(
                f"config needs {wanted} {what}, and the limit of {whose} is {limit}; "
                "make it smaller, or leave config out"
            )
    covered = config.threads_m * config.tile_m, config.threads_n * config.tile_n
    if covered != (config.block_m, config.block_n):
        raise ValueError(
            f"config's block is {config.block_m} x {config.block_n}, but its threads times its tile "
            f"cover {covered[0]} x {covered[1]}; make them equal"
        )
    if config.vector_width not in (1, 2, 4, 8, 16):
        raise ValueError(f"config's vector_width is {config.vector_width}; it must be 1, 2, 4, 8 or 16")
    if config.kernel == "mfma":
        _check_mfma(desc, config)


def _check_mfma(desc: GemmDesc, config: GemmConfig) -> None:
    if desc.accumulator_bytes != 4:
        raise ValueError(f"the 'mfma' kernel has no {desc.dtype} instruction; use 'pipelined'")
    if config.block_k % gpu_cost.MFMA_K or gpu_cost.mfma_waves(config) is None:
        raise ValueError(
            f"the 'mfma' kernel cannot share a {config.block_m} x {config.block_n} x {config.block_k} block "
            f"among {gpu_cost.threads(config)} threads: it needs an even block_k, and waves of 64 threads "
            "that each get whole 32 x 32 squares"
        )


def source(desc: GemmDesc, config: GemmConfig, fused: Fused, out_dtype: np.dtype[Any] | None = None) -> str:
    """The kernel `gemm`, ready to compile. Shapes, strides, scalars, masks and split-K are its arguments."""
    counts = gpu_cost.hot_loop(desc, config) if config.kernel == "mfma" else None  # For scheduling hints.
    defines = kernels.defines(
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        **{name.upper(): value for name, value in wave_shape(config)._asdict().items()},
        COPY_WIDTH=gpu_cost.vector_width(desc, config),
        STAGES=gpu_cost.STAGES[config.kernel],
        UNROLL_LOOPS=desc.hardware.family != "cpu",
        **{name.upper(): value for name, value in (counts._asdict() if counts else {}).items()},
    )
    arithmetic = "gpu_mfma.cl" if config.kernel == "mfma" else "gpu_fma.cl"
    files = "gpu_store.cl", "gpu_tiles.cl", arithmetic, "gpu_gemm.cl"
    return _join(desc.dtype, desc.dtype if out_dtype is None else out_dtype, defines, fused.source, *files)


def helper_threads(hardware: Hardware) -> int:
    """The size of a group of the pack and reduce kernels: a power of two that the device allows."""
    return min(HELPER_THREADS, 1 << (gpu_cost.most_threads(hardware).bit_length() - 1))


def patch(threads: int) -> int:
    return min(PATCH, threads)


def pack_source(dtype: np.dtype[Any], threads: int) -> str:
    defines = kernels.defines(PATCH=patch(threads), PACK_THREADS=threads)
    return _join(dtype, dtype, defines, "", "gpu_pack.cl")


def reduce_source(dtype: np.dtype[Any], out_dtype: np.dtype[Any], threads: int, fused: Fused) -> str:
    defines = kernels.defines(REDUCE_THREADS=threads)
    return _join(dtype, out_dtype, defines, fused.source, "gpu_store.cl", "gpu_reduce.cl")


@functools.lru_cache(maxsize=256)  # The same string each time, so that the program cache hashes it once.
def _join(dtype: np.dtype[Any], out_dtype: np.dtype[Any], defines: str, epilogue: str, *files: str) -> str:
    defines += kernels.defines(
        STORAGE_BITS=8 * dtype.itemsize,
        STORAGE_IS_BFLOAT=is_bfloat16(dtype),
        RESULT_IS_HALF=out_dtype == np.float16,
        EPILOGUE_WIDTH=1,
    )
    return "\n".join([defines, epilogue, *map(kernels.read, ("gpu_types.cl", *files))])
