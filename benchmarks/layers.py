"""Eight dense layers on a device with memory of its own: results kept there, against host-to-host calls.

    scripts/on-remote-pocl python benchmarks/layers.py [ROWS,WIDTH ...] [--release FOLDER]

The bytes are those that cross the loopback link, protocol included. On any other driver only times are given.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyopencl as cl
from harness import Figure, interleaved, print_figures

import dselect as ds
from dselect.gemm import gemm, resident

LAYERS = 8
SHAPES = "1024,256", "2048,512", "512,1024"


class Network:
    def __init__(self, policy: ds.PolicyBase, shape: str) -> None:
        rows, width = map(int, shape.split(","))
        random = np.random.default_rng(0)
        self.policy = policy
        self.input = random.standard_normal((rows, width), np.float32)
        weights = random.standard_normal((LAYERS, width, width), np.float32) * (2 / width) ** 0.5
        biases = random.standard_normal((LAYERS, width), np.float32)
        self.layers = [
            (resident(w), lambda z, b=b: np.maximum(z + b, 0)) for w, b in zip(weights, biases, strict=True)
        ]

    def returned(self) -> np.ndarray:
        return self._run()

    def kept(self) -> np.ndarray:
        return self._run(keep=True)

    def in_numpy(self) -> np.ndarray:
        hidden = self.input
        for weights, epilogue in self.layers:
            hidden = epilogue(hidden @ np.asarray(weights))
        return hidden

    def bare_products(self) -> None:
        """The arithmetic alone, in NumPy, on the cores that the remote device has too."""
        out = np.empty_like(self.input)
        for weights, _ in self.layers:
            np.matmul(self.input, np.asarray(weights), out)

    def _run(self, **options: bool) -> np.ndarray:
        hidden = self.input
        for weights, epilogue in self.layers:
            hidden = self.policy.submit_and_wait(gemm, hidden, weights, epilogue=epilogue, **options)
        return np.asarray(hidden)


def link_bytes() -> int:
    rows = (line.split() for line in Path("/proc/self/net/dev").read_text().splitlines())
    return next(int(row[1]) for row in rows if row[0] == "lo:")


def measure(network: Network, name: str, release_seconds: float | None, is_remote: bool) -> list[Figure]:
    ways = {"kept": network.kept, "host-to-host": network.returned}
    expected = network.in_numpy()
    for run in ways.values():
        np.testing.assert_allclose(run(), expected, atol=1e-4 * expected.max())
    kept, returned, bare = interleaved({**ways, "bare": network.bare_products}, warm_up=False).values()

    def speed(against: str, seconds: float, target: float | None = None) -> Figure:
        note = f"{1e3 * kept:.1f} ms against {1e3 * seconds:.1f} ms"
        return Figure(f"{name}: speed over {against}", seconds / kept, at_least=target, note=note)

    figures = [speed("host-to-host calls", returned)]
    if release_seconds:
        figures.append(speed("the release's", release_seconds, 3))
    if is_remote:
        figures.append(speed("NumPy's bare products, with no link", bare))
    for way, run in ways.items() if is_remote else ():
        before = link_bytes()
        run()
        trips = (link_bytes() - before) / (2 * network.input.nbytes)
        most = 1.2 if way == "kept" else None
        figures.append(Figure(f"{name}: bytes over one round trip, {way}", trips, at_most=most))
    return figures


def time_release(folder: str, shapes: list[str]) -> dict[str, float]:
    command = [sys.executable, __file__, "--print-host-to-host", *shapes]
    output = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": folder})
    return dict(zip(shapes, map(float, output.split()), strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=SHAPES, metavar="ROWS,WIDTH")
    parser.add_argument("--release", metavar="FOLDER", help="a checkout of the release before keep=True")
    parser.add_argument("--print-host-to-host", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    release = time_release(args.release, args.shapes) if args.release else {}

    queues = [each for each in ds.discover().values() if isinstance(each, cl.CommandQueue)]
    queue = next((each for each in queues if not each.device.host_unified_memory), None)
    if queue is None:
        sys.exit("no device has memory of its own: run this under scripts/on-remote-pocl")
    is_remote, figures = bool(queue.device.type & cl.device_type.CPU), []
    with ds.FixedResourcePolicy([queue]) as policy:
        for shape in args.shapes:
            network = Network(policy, shape)
            if args.print_host_to_host:
                print(interleaved({shape: network.returned})[shape])
            else:
                figures += measure(network, shape.replace(",", " x "), release.get(shape), is_remote)
    return 0 if args.print_host_to_host or print_figures(figures) else 1


if __name__ == "__main__":
    sys.exit(main())
