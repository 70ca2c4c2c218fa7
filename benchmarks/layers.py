"""Eight dense layers on a device with memory of its own: results kept there, against host-to-host calls.

    scripts/on-remote-pocl python benchmarks/layers.py [ROWS,WIDTH ...]

The bytes are those that cross the loopback link, protocol included. On any other driver only times are given.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pyopencl as cl
from harness import Figure, interleaved, print_figures

import dselect as ds
from dselect.gemm import gemm

LAYERS = 8
SHAPES = "1024,256", "2048,512", "512,1024"


def link_bytes() -> int:
    rows = (line.split() for line in Path("/proc/self/net/dev").read_text().splitlines())
    return next(int(row[1]) for row in rows if row[0] == "lo:")


def measure(policy: ds.PolicyBase, rows: int, width: int, count_bytes: bool) -> list[Figure]:
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, width), np.float32)
    weights = [
        ds.resident(random.standard_normal((width, width), np.float32) * (2 / width) ** 0.5)
        for _ in range(LAYERS)
    ]
    biases = random.standard_normal((LAYERS, width), np.float32)
    epilogues = [lambda z, bias=bias: np.maximum(z + bias, 0) for bias in biases]

    def network(keep: bool) -> np.ndarray:
        hidden = x
        for layer, (w, epilogue) in enumerate(zip(weights, epilogues, strict=True), 1):
            hidden = policy.submit_and_wait(gemm, hidden, w, epilogue=epilogue, keep=keep and layer < LAYERS)
        return hidden

    expected = x
    for w, epilogue in zip(weights, epilogues, strict=True):
        expected = epilogue(expected @ w.get())
    for keep in True, False:
        np.testing.assert_allclose(network(keep), expected, atol=1e-4 * expected.max())

    name = f"{rows} x {width}"
    seconds = interleaved({"kept": lambda: network(True), "returned": lambda: network(False)}, warm_up=False)
    note = f"{1e3 * seconds['kept']:.1f} ms against {1e3 * seconds['returned']:.1f} ms"
    figures = [
        Figure(f"{name}: speed over host-to-host", seconds["returned"] / seconds["kept"], 3, note=note)
    ]
    for keep, label, most in ((True, "kept", 1.2), (False, "host-to-host", None)) * count_bytes:
        before = link_bytes()
        network(keep)
        trips = (link_bytes() - before) / (2 * x.nbytes)
        figures.append(Figure(f"{name}: bytes over one round trip, {label}", trips, at_most=most))
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=SHAPES, metavar="ROWS,WIDTH")
    shapes = [tuple(map(int, shape.split(","))) for shape in parser.parse_args().shapes]
    queues = [each for each in ds.discover().values() if isinstance(each, cl.CommandQueue)]
    queue = next((each for each in queues if not each.device.host_unified_memory), None)
    if queue is None:
        sys.exit("no device has memory of its own: run this under scripts/on-remote-pocl")
    is_remote = bool(queue.device.type & cl.device_type.CPU)
    with ds.FixedResourcePolicy([queue]) as policy:
        figures = [figure for rows, width in shapes for figure in measure(policy, rows, width, is_remote)]
    return 0 if print_figures(figures) else 1


if __name__ == "__main__":
    sys.exit(main())
