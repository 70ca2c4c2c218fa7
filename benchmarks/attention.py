"""Attention beside NumPy's rate on a plain product, and beside PyTorch's fused attention, if installed.

    python benchmarks/attention.py [dense] [short] [masks] [features] [memory] [gpus]

`gpus` compiles the GPU kernel for real architectures, with the tools that gpu_resources.py names.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from harness import Figure, describe_machine, interleaved, print_figures

from dselect.attention import attention

SQUARE = 1024
# Heads, length and features.
DENSE = (8, 1024, 64), (8, 2048, 64), (2, 4096, 128), (6, 1500, 80), (16, 1024, 32)
SHORT = (192, 128, 32), (96, 197, 64), (384, 64, 64)
MASKED = (8, 1280, 64), (4, 2560, 128)
LIVE_SHARE, BLOCK = 0.2, 128

random = np.random.default_rng(0)


def operands(heads: int, length: int, features: int) -> list[np.ndarray]:
    return list(random.standard_normal((3, heads, length, features), np.float32))


def name_of(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def in_pytorch(*arrays: np.ndarray, **options: bool) -> dict[str, Callable[[], object]]:
    if not importlib.util.find_spec("torch"):
        return {}
    import torch

    tensors = [torch.from_numpy(array)[None] for array in arrays]  # Its fused kernel needs four axes.
    return {"PyTorch": partial(torch.nn.functional.scaled_dot_product_attention, *tensors, **options)}


def rates(shapes: tuple[tuple[int, int, int], ...], target: float) -> Iterator[Figure]:
    square = random.standard_normal((SQUARE, SQUARE), np.float32)
    other = square.copy()
    for heads, length, features in shapes:
        arrays, flops = operands(heads, length, features), 4 * heads * length**2 * features
        contestants = {"NumPy": lambda: square @ other, "ours": partial(attention, *arrays)}
        seconds = interleaved(contestants | in_pytorch(*arrays), turn_seconds=0.1)
        numpys = 2 * SQUARE**3 / seconds.pop("NumPy")
        note = ", ".join(
            f"{name} {flops / each / 1e9:.0f} GFLOP/s ({flops / each / numpys:.2f}x)"
            for name, each in seconds.items()
        )
        measure = f"{name_of((heads, length, features))}, over NumPy's rate on {SQUARE}^3"
        yield Figure(measure, flops / seconds["ours"] / numpys, at_least=target, note=note)


def masks() -> Iterator[Figure]:
    for shape in MASKED:
        arrays, blocks = operands(*shape), shape[1] // BLOCK
        is_live = np.arange(blocks**2) < LIVE_SHARE * blocks**2
        each_call = itertools.cycle([random.permutation(is_live).reshape(blocks, blocks) for _ in range(99)])
        seconds = interleaved(
            {
                "dense": partial(attention, *arrays),
                "causal": partial(attention, *arrays, causal=True),
                "sparse": lambda arrays=arrays, masks=each_call: attention(*arrays, block_mask=next(masks)),
            },
            turn_seconds=0.1,
            rounds=5,
        )
        yield Figure(f"{name_of(shape)}, causal over dense", seconds["dense"] / seconds["causal"], 1.7)
        measure = f"{name_of(shape)}, {LIVE_SHARE:.0%} of blocks live, over dense"
        yield Figure(measure, seconds["dense"] / seconds["sparse"], 4, note="a new mask each call")


def features() -> Iterator[Figure]:
    """The speed with each feature, over that without it."""
    shape = DENSE[0]
    arrays, bias = operands(*shape), random.standard_normal((shape[1], shape[1]), np.float32)
    halves, padding = [array.astype(np.float16) for array in arrays], bias[0]
    contestants = {
        "plain": partial(attention, *arrays),
        "a padding mask": partial(attention, *arrays, score=lambda s: s + padding),
        "a full bias": partial(attention, *arrays, score=lambda s: s + bias),
        "a soft cap": partial(attention, *arrays, score=lambda s: 30 * np.tanh(s / 30)),
        "float16": partial(attention, *halves),
    }
    seconds = interleaved(contestants, turn_seconds=0.1)
    plain = seconds.pop("plain")
    yield from (
        Figure(f"{name_of(shape)} with {name}, over plain", plain / each) for name, each in seconds.items()
    )


# Run in a process of its own, whose peak then counts the driver's memory too.
MEASURE_MEMORY = """
import pathlib, sys, numpy as np, dselect as ds
from dselect.attention import attention

def kib(field):
    return int(pathlib.Path("/proc/self/status").read_text().partition(field + ":")[2].split()[0])

resources = [each for name, each in ds.discover().items() if (name == "cpu") == (sys.argv[2] == "NumPy")]
with ds.FixedResourcePolicy(resources) as policy:
    q, k, v = np.ones((3, int(sys.argv[1]), 64), np.float32)
    attention(q[:512], k[:512], v[:512], causal=True, policy=policy)  # builds the kernel, and starts BLAS
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = kib("VmRSS")
    result = attention(q, k, v, causal=True, policy=policy)
    print((kib("VmHWM") - before) * 1024 / (3 * q.nbytes))
"""


def memory() -> Iterator[Figure]:
    for length, way in itertools.product((3200, 32000), ("the kernel", "NumPy")):
        share = subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, str(length), way])
        measure = f"Extra memory at length {length:,} in {way}, over the inputs'"
        yield Figure(measure, float(share), at_most=1, note="the result included")


def gpus() -> Iterator[Figure]:
    from gpu_resources import ARCHITECTURES, compile_for

    from dselect.attention.device.source import NO_SCORE, FusedScore, source
    from dselect.attention.heuristic import Sizes, ranked_tiles
    from dselect.fusion import trace
    from dselect.gemm import hardware

    cases = [(4096, 64, "f", False), (1, 128, "e", False), (1, 64, "d", True)]
    cases += itertools.product([4096], (64, 128), "efd", [True])
    for arch in ARCHITECTURES:
        usages = []
        for queries, depth, dtype, has_score in cases:
            real = np.promote_types(dtype, np.float32)
            capped = trace(lambda s, real=real: 30 * np.tanh(s / 30) + np.ones((8, 8), real), (8, 8), real)
            tiles = ranked_tiles(hardware(arch), Sizes(64, queries, depth, depth, real.itemsize, 0))[0]
            score = FusedScore(capped, is_transposed=False) if has_score else NO_SCORE
            usages.append(compile_for(arch, source(tiles, (np.dtype(dtype),) * 4, score)))
        note = f"{min(each.registers for each in usages)}-{max(each.registers for each in usages)} registers"
        spilling = sum(each.spilled_bytes > 0 for each in usages)
        yield Figure(
            f"Kernels that spill on {arch}, of {len(usages)}", spilling, at_most=0, unit="", note=note
        )


PARTS = {
    "dense": partial(rates, DENSE, 0.85),
    "short": partial(rates, SHORT, 0.55),
    "masks": masks,
    "features": features,
    "memory": memory,
    "gpus": gpus,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="by default, all but gpus")
    parts = parser.parse_args().parts or list(PARTS)[:-1]
    if unknown := set(parts) - PARTS.keys():
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    print(describe_machine(), end="\n\n")
    return 0 if print_figures([figure for part in parts for figure in PARTS[part]()]) else 1


if __name__ == "__main__":
    sys.exit(main())
