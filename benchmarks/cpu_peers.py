"""The CPU kernel beside NumPy and ONNX Runtime, on float32 products that take over a millisecond.

ONNX Runtime packs its weights ahead, so it meets our kernel with a resident; NumPy meets it without one.
It needs `pip install onnx onnxruntime`.
"""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pyopencl as cl
from cpu_common import matrix, parse_shape, processor_queue, require_close
from harness import Figure, interleaved, print_figures, print_table
from numpy.typing import NDArray

from dselect.gemm import gemm, resident

Shape = tuple[int, int, int]

SHAPES = [  # m, n, k
    (2048, 2048, 2048),
    (1024, 700, 512),
    (2048, 384, 1536),
    (2048, 1536, 384),
    (333, 1111, 999),
    (128, 3072, 768),
    (64, 4096, 2048),
    (16, 4096, 4096),
    (1, 4096, 8192),
    (8192, 1, 4096),
]


def random_shapes(count: int, seed: int) -> list[Shape]:
    """Of 0.5 to 10 GFLOP, with each size drawn evenly on a logarithmic scale."""
    random, shapes = np.random.default_rng(seed), list[Shape]()
    while len(shapes) < count:
        m, n, k = (round(size) for size in np.exp(random.uniform(np.log([8, 64, 64]), np.log(8192))))
        if 0.5 <= 2e-9 * m * n * k <= 10:
            shapes.append((m, n, k))
    return shapes


def onnx_product(b: NDArray[Any], threads: int) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """A model of one product, with `b` as its weights."""
    a, out = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in ("a", "out"))
    node = onnx.helper.make_node("MatMul", ["a", "b"], ["out"])
    graph = onnx.helper.make_graph([node], "product", [a], [out], [onnx.numpy_helper.from_array(b, "b")])
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda a: session.run(None, {"a": a})[0]


def measure(queue: cl.CommandQueue, shape: Shape, rounds: int) -> dict[str, float]:
    """GFLOP/s of each contestant."""
    m, n, k = shape
    a, b = matrix(m, k), matrix(k, n)
    contestants = {
        "NumPy": partial(np.matmul, a, b),
        "ours": partial(gemm.run, queue, a, b),
        "ONNX Runtime": partial(onnx_product(b, queue.device.max_compute_units), a),
        "ours, resident": partial(gemm.run, queue, a, resident(b)),
    }
    expected = a @ b
    for call in contestants.values():
        require_close(call(), expected)
    seconds = interleaved(contestants, rounds=rounds, warm_up=False)
    return {name: 2e-9 * math.prod(shape) / time for name, time in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=SHAPES, metavar="MxNxK")
    parser.add_argument("--random", type=int, metavar="COUNT", help="take so many random shapes instead")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    queue = processor_queue()
    shapes = random_shapes(args.random, args.seed) if args.random else args.shapes
    speeds = [measure(queue, shape, args.rounds) for shape in shapes]
    rows = [
        (" x ".join(map(str, shape)), *(f"{speed:.0f}" for speed in row.values()))
        for shape, row in zip(shapes, speeds, strict=True)
    ]
    print_table(("m x n x k, GFLOP/s", *speeds[0]), rows)

    def mean(measure: str, ours: str, theirs: str, at_least: float) -> Figure:
        ratios = [row[ours] / row[theirs] for row in speeds]
        note = f"from {min(ratios):.2f} to {max(ratios):.2f}"
        return Figure(f"{measure}, geometric mean", statistics.geometric_mean(ratios), at_least, note=note)

    print_figures(
        [
            mean("With a resident, over ONNX Runtime", "ours, resident", "ONNX Runtime", 0.95),
            mean("Without one, over NumPy", "ours", "NumPy", 1),
            mean("With a resident, over without", "ours, resident", "ours", 1),
        ]
    )


if __name__ == "__main__":
    main()
