"""The parts of check_gpu.py, which runs this file once for each. A row with a "problem" fails its part."""

import importlib.util
import json
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gpu_gemm import error, operands
from harness import describe_machine, interleaved

import dselect as ds
from dselect import backends
from dselect.attention import sdpa
from dselect.backends.discovery import survey
from dselect.cli import demo
from dselect.cli.demo_work import WAVE, Problem, Workloads
from dselect.cli.devices import describe_devices
from dselect.gemm import gemm
from dselect.opencl.space import space_of

TESTS = Path(__file__).resolve().parents[1] / "tests"
# A device that is slower than this on a product of 256^3 is no real GPU, and gets the small sizes.
SLOW_SECONDS = 0.004
# Results are compared with NumPy's float64 in about this many rows.
CHECKED_ROWS = 32
# The tests that depend most on the driver. They run first, and on a slow device they alone.
KERNEL_TESTS = (
    "gpu_kernel", "fusion_kernels", "attention_calls", "gemm_epilogue", "known_answers", "device_*",
    "opencl_*", "staged_on_devices", "gemm_rows", "attention",
)  # fmt: skip


@dataclass(frozen=True)
class Sizes:
    link_bytes: tuple[int, ...]
    products: tuple[tuple[int, int, int, str], ...]  # m, n, k and dtype
    attentions: tuple[tuple[int, int, int, str, bool], ...]  # heads, length, features, dtype and causal
    width: int  # of the burst's largest product, and of the graph's layers
    tests: tuple[str, ...]  # the files whose device tests run
    keywords: str = ""  # pytest's -k


FULL = Sizes(
    link_bytes=(4 << 10, 1 << 20, 64 << 20),
    products=(
        (1024, 1024, 1024, "float32"),
        (4096, 4096, 4096, "float32"),
        (4096, 4096, 4096, "float16"),
        (1000, 3001, 777, "float32"),
        (16, 4096, 4096, "float32"),
        (64, 64, 65536, "float32"),
    ),
    attentions=(
        (16, 2048, 64, "float32", False),
        (16, 2048, 64, "float32", True),
        (8, 4096, 128, "float16", False),
        (192, 128, 32, "float32", False),
    ),
    width=2048,
    tests=(*KERNEL_TESTS, "*"),
)
SMALL = Sizes(
    link_bytes=(4 << 10, 4 << 20),
    products=((256, 256, 256, "float32"), (100, 301, 77, "float16")),
    attentions=((2, 128, 32, "float32", True),),
    width=128,
    tests=KERNEL_TESTS,
    # A software GPU takes a minute each to compile the first two, which it would never be given.
    keywords="not cpu_kernel and not mfma_lane"
    " and (not test_attention.py or (in_kernel and (textbook or hidden or nan or bias or strides)))",
)


@dataclass(frozen=True)
class Setup:
    device: str | None
    torch_device: str | None
    small: bool

    @property
    def sizes(self) -> Sizes:
        return SMALL if self.small else FULL

    def gpus(self) -> dict[str, object]:
        """The card as our kernels reach it, and as the vendor's do."""
        found = {self.device: ds.discover()[self.device]} if self.device else {}
        if self.torch_device:
            import torch

            found[f"torch {self.torch_device}"] = torch.device(self.torch_device)
        return found


def devices(asked: Setup) -> Iterator[dict]:
    yield {"machine": describe_machine()}
    found = survey()
    yield from describe_devices(found)
    yield from ({"left_out": each.model, "reason": each.reason} for each in found.entries if each.reason)

    queues = {name: each for name, each in ds.discover().items() if name != "cpu"}
    name = asked.device or next((name for name in queues if name.startswith("gpu")), None)
    if name and name not in queues:
        yield {"problem": f"there is no OpenCL device {name!r}; choose from {list(queues)}"}
        return
    torch_device, vendor_library = find_vendor(queues.get(name), asked.torch_device)
    if name is None:
        yield {"problem": "no GPU works through OpenCL, so our kernels cannot run: see `dselect devices`"}
        if torch_device is None:
            return
    yield {"device": name, "torch_device": torch_device, "vendor_library": vendor_library}
    yield {"small": name is not None and is_slow(queues[name])}


def find_vendor(queue: object, asked: str | None) -> tuple[str | None, str]:
    """PyTorch's name for the card, and a sentence about it."""
    if not importlib.util.find_spec("torch"):
        return None, "none, so our kernels run alone: PyTorch is not installed"
    import torch

    version = f"PyTorch {torch.__version__}"
    cards = {name: each for name, each in backends.torch.resources().items() if each.type != "cpu"}
    if asked:
        return asked, f"{version} on {asked}, as asked"
    if not cards:
        return None, f"none, so our kernels run alone: {version} sees no GPU"
    if queue is not None:
        with ds.FixedResourcePolicy({"ours": queue, **cards}) as policy:
            ours, *theirs = policy.candidates
        if same := [each.name for each in theirs if each.silicon == ours.silicon]:
            return same[0], f"{version} on {same[0]}, the same card"
    first = next(iter(cards))
    return first, f"{version} on {first}, which could not be matched to an OpenCL device"


def is_slow(queue: object) -> bool:
    product = partial(gemm.run, queue, *operands(256, 256, 256, "float32"))
    return interleaved({"probe": product}, pause_seconds=0)["probe"] > SLOW_SECONDS


def links(setup: Setup) -> Iterator[dict]:
    for name, gpu in setup.gpus().items():
        space = space_of(gpu) if name == setup.device else backends.torch.TorchBackend().memory_space(gpu)
        for nbytes in setup.sizes.link_bytes:
            array = np.arange(nbytes // 4, dtype=np.int32)
            there = space.upload(array)
            moves = {"upload": partial(space.upload, array), "download": partial(space.download, there)}
            row = {"device": name, "bytes": nbytes, "shares_host_memory": space.shares_host_memory}
            for move, seconds in interleaved(moves, pause_seconds=0).items():
                row[f"{move}_seconds"] = seconds
                if not space.shares_host_memory:  # Otherwise no byte has moved.
                    row[f"{move}_gb_per_second"] = nbytes / seconds / 1e9
            is_intact = np.array_equal(space.download(there), array)
            yield row if is_intact else row | {"problem": "the array came back changed"}


def side_by_side(
    gpus: dict[str, object],
    task: ds.Task,
    arrays: list[np.ndarray],
    flops: float,
    error_of: Callable[[np.ndarray], float],
    **options: object,
) -> Iterator[dict]:
    """Times one call on each of `gpus`, through a policy, which waits for the device."""
    residents = [ds.resident(array) for array in arrays]
    errors, calls = {}, {}
    with ExitStack() as policies:
        for name, gpu in gpus.items():
            policy = policies.enter_context(ds.FixedResourcePolicy({name: gpu}))
            host_to_host = partial(policy.submit_and_wait, task, *arrays, **options)
            on_device = partial(policy.submit_and_wait, task, *residents, keep=True, **options)
            try:
                errors[name] = max(error_of(host_to_host()), error_of(on_device().get()))
            except Exception as failure:
                yield {"device": name, "problem": repr(failure)}
            else:
                calls |= {(name, "on_device"): on_device, (name, "host_to_host"): host_to_host}
        seconds = interleaved(calls, pause_seconds=0)
    for name, worst in errors.items():
        row = {f"{way}_gflops": flops / each / 1e9 for (who, way), each in seconds.items() if who == name}
        verdict = {"error": worst} if worst <= 1 else {"problem": f"wrong by {worst:.2g} times the allowance"}
        yield {"device": name, **row, **verdict}


def products(setup: Setup) -> Iterator[dict]:
    gpus = setup.gpus()
    for m, n, k, dtype in setup.sizes.products:
        a, b = operands(m, n, k, dtype)
        for row in side_by_side(gpus, gemm, [a, b], 2 * m * n * k, partial(product_error, a, b)):
            yield {"shape": [m, n, k], "dtype": dtype, **row}


def product_error(a: np.ndarray, b: np.ndarray, result: np.ndarray) -> float:
    rows = checked_rows(len(a))
    return error(result[rows], a[rows], b)


def attentions(setup: Setup) -> Iterator[dict]:
    gpus, generator = setup.gpus(), np.random.default_rng(0)
    for heads, length, features, dtype, causal in setup.sizes.attentions:
        arrays = [generator.standard_normal((heads, length, features)).astype(dtype) for _ in "qkv"]
        flops = (2 if causal else 4) * heads * length**2 * features
        error_of = partial(attention_error, arrays, causal)
        for row in side_by_side(gpus, sdpa, arrays, flops, error_of, causal=causal):
            yield {"shape": [heads, length, features], "dtype": dtype, "causal": causal, **row}


def attention_error(arrays: list[np.ndarray], causal: bool, result: np.ndarray) -> float:
    """As for a product: above 1 is more than rounding explains."""
    q, k, v = (array.astype(np.float64) for array in arrays)
    rows = checked_rows(q.shape[1])
    weights = np.exp(q[:, rows] @ k.mT / q.shape[2] ** 0.5)
    if causal:
        weights *= np.arange(k.shape[1]) <= rows[:, None]
    exact = weights @ v / weights.sum(-1, keepdims=True)
    allowed = (1e-4 + 4 * float(np.finfo(result.dtype).eps)) * abs(exact).max()
    return float(np.nan_to_num(abs(result[:, rows] - exact).max() / allowed, nan=np.inf))


def checked_rows(count: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, CHECKED_ROWS, dtype=int))


def policies(setup: Setup) -> Iterator[dict]:
    """The demo's measurement, on work that is large enough for a GPU."""
    resources = {"cpu": ds.discover()["cpu"], **setup.gpus()}
    workloads = make_workloads(setup.sizes.width)
    demo.warm_up(resources, workloads)
    alone = [(f"{name} alone", ds.FixedResourcePolicy, {name: each}) for name, each in resources.items()]
    together = [(name, kind, resources) for name, kind in demo.POLICIES.items() if name != "Fixed"]
    for name, policy_class, given in alone + together:
        time.sleep(demo.SETTLE_SECONDS)
        with policy_class(given) as policy:
            run = demo.measure(name, policy, workloads)
        row = {
            "policy": name,
            "burst_gflops": run.total.gflops,
            "burst_shares": {device: tally.tasks for device, tally in run.devices.items()},
            "graph_seconds": run.graph.seconds,
            "graph_shares": run.graph.shares,
        }
        yield row | {"problem": run.wrong[0]} if run.wrong else row


def make_workloads(width: int) -> Workloads:
    """A burst of 64 products of four shapes, and eight batches that each pass through four layers."""
    shapes = (64, 64, 64), (16, width, width), (width // 2,) * 3, (width,) * 3
    burst = [Problem.of(*operands(*shape, "float32")) for shape in shapes] * 16
    random.Random(0).shuffle(burst)
    weights = np.random.default_rng(0).standard_normal((4, width, width), np.float32) / width**0.5
    layers = [ds.resident(each) for each in weights]
    chains = [Problem.of(weights[0, :rows], *layers) for rows in (width, width // 4)] * 4
    return Workloads([burst[first : first + WAVE] for first in range(0, len(burst), WAVE)], [chains])


@dataclass(eq=False)
class Recorder:
    """A pytest plug-in that makes a row of each test as it ends."""

    add_row: Callable[[dict], None]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            row = {"test": report.nodeid, "outcome": report.outcome, "seconds": round(report.duration, 2)}
            self.add_row(row | {"problem": report.longreprtext[-2000:]} if report.failed else row)


def run_tests(part: str, setup: Setup, add_row: Callable[[dict], None]) -> int:
    if part == "tests" and setup.device is None:
        add_row({"problem": "there is no OpenCL GPU to test"})
        return 1
    os.environ["DSELECT_DEVICES"] = f"cpu,{setup.device}" if setup.device else "cpu"
    marks, names = ("opencl and not torch", setup.sizes.tests) if part == "tests" else ("torch", ["torch"])
    files = dict.fromkeys(str(file) for name in names for file in sorted(TESTS.glob(f"test_{name}.py")))
    # Workers also keep a test that crashes the driver from ending the others.
    workers = "-n", "2", "--dist", "loadfile", "--no-loadscope-reorder"
    chosen = "-m", marks, "-k", setup.sizes.keywords, *files
    return pytest.main(["-q", "--tb=short", *workers, *chosen], [Recorder(add_row)])


MEASUREMENTS = {
    "devices": devices,
    "links": links,
    "gemm": products,
    "attention": attentions,
    "policies": policies,
}


def main(part: str, setup_json: str, rows_path: str) -> int:
    setup = Setup(**json.loads(setup_json))
    with open(rows_path, "a") as rows:

        def add_row(row: dict) -> None:
            print(json.dumps(row), file=rows, flush=True)

        if part not in MEASUREMENTS:
            return run_tests(part, setup, add_row)
        for row in MEASUREMENTS[part](setup):
            add_row(row)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
