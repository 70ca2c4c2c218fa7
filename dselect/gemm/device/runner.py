"""Runs a product on a queue: chooses the configuration, and recovers from what can be recovered from."""

import functools
import heapq
import itertools
import logging
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import pyopencl as cl

from dselect.core.context import note
from dselect.core.errors import DeviceError
from dselect.fusion import IDENTITY, Fused
from dselect.gemm.arch import gpu_cost
from dselect.gemm.config import GemmConfig, GemmDesc
from dselect.gemm.device import cpu, gpu, known_answer, panels
from dselect.gemm.device.known_answer import Launch
from dselect.gemm.heuristic import get_best_config, ranked_configs
from dselect.gemm.product import Product
from dselect.gemm.tuning.winners import stored_config
from dselect.opencl import queues
from dselect.opencl.integers import MAX_SIZE
from dselect.opencl.limits import Hardware, hardware
from dselect.opencl.programs import BuildError
from dselect.opencl.scratch import free_scratch
from dselect.opencl.session import CommandError, is_out_of_memory
from dselect.opencl.space import space_of
from dselect.opencl.workspace import usable, workspace
from dselect.operations.dtypes import is_bfloat16

LAUNCHERS: dict[str, ModuleType] = dict.fromkeys(cpu.FORMS, cpu) | dict.fromkeys(gpu_cost.STAGES, gpu)
RUNNERS_UP = 2  # Each costs a build, and neighbours in the ranking tend to fail alike.
GPU_BUFFERS = 8  # Alive at once, at most: a and b as uploaded and as packed, c, the sums, out, and one spare.
MOST_GPU_BUFFER_BYTES = 2**32  # Keeps a launch under 2^32 threads, which is all that AMD's hardware counts.
LEAST_PANEL_BYTES = 2**20  # A device that cannot spare this much is beyond helping.

_log = logging.getLogger("dselect.gemm")


class LaunchError(DeviceError):
    """The driver would not start a kernel."""


def multiply(queue: cl.CommandQueue, product: Product, config: GemmConfig | None = None) -> Launch | None:
    """Fill `product.out`, and return when it is done.

    A `config` that the device cannot hold raises `ValueError`, and is never replaced. Without one, a
    configuration that fails to build, to pass its check or to launch gives way to the next. Faults raise
    `DeviceError`. Returns the launch if products of this kind need nothing else, on this queue.
    """
    if (stand_in := usable(queue)) is not queue:
        queue.finish()  # The product keeps its place behind what the caller has enqueued.
        multiply(stand_in, product, config)
        return None
    desc = _describe(workspace(queue).hardware, product)
    if config is None:
        return _run_first_that_works(queue, product, desc)
    if reason := _misfit(desc, config):
        raise ValueError(reason)
    return _run(queue, product, desc, config)


def refusal(device: cl.Device, dtype: np.dtype[Any], config: GemmConfig | None) -> str | None:
    """Why `device` cannot run products of `dtype` with `config`, in words that follow its name."""
    limits = hardware(device)
    if dtype == np.float64 and not limits.has_float64:
        return "has no float64 support"
    reason = config and _misfit(_desc(1, 1, 1, dtype, limits), config)
    return f"cannot hold this config: {reason}" if reason else None


def describe(device: cl.Device, product: Product) -> GemmDesc:
    """All that the choice of a configuration depends on."""
    return _describe(hardware(device), product)


def kernel_source(desc: GemmDesc, config: GemmConfig, fused: Fused = IDENTITY) -> str:
    """The OpenCL C of the kernel that `config` runs, ready to compile."""
    if reason := _misfit(desc, config):
        raise ValueError(reason)
    source: str = LAUNCHERS[config.kernel].source(desc, config, fused)
    return source


_desc = functools.lru_cache(maxsize=4096)(GemmDesc)


def _describe(limits: Hardware, product: Product) -> GemmDesc:
    a, b = product.a, product.b
    (batch, m, k), n = a.shape, b.shape[2]
    if max(batch, m, n, k) > MAX_SIZE:  # It will run in panels.
        batch, m, n, k = (min(size, panels.LONGEST_AXIS) for size in (batch, m, n, k))
    return _desc(
        m,
        n,
        k,
        product.dtype,
        limits,
        batch=batch,
        a_transposed=a.strides[1] == a.itemsize != a.strides[2],
        b_transposed=b.strides[1] == b.itemsize != b.strides[2],
        a_bfloat16=is_bfloat16(a.dtype),
        b_bfloat16=is_bfloat16(b.dtype),
        b_resident=product.b_resident is not None,
        accumulate=product.c is not None,
        gated=product.gated,
        mask_block=product.mask_block if product.masked else 0,
    )


@functools.lru_cache(maxsize=4096)
def _misfit(desc: GemmDesc, config: GemmConfig) -> str | None:
    if config.kernel not in LAUNCHERS:
        return f"unknown kernel form {config.kernel!r}; choose from {', '.join(LAUNCHERS)}"
    if desc.dtype == np.float64 and not desc.hardware.has_float64:
        return f"{desc.hardware.name} has no float64 support"
    try:
        LAUNCHERS[config.kernel].check(desc.hardware, desc, config)
    except ValueError as error:
        return str(error)
    return None


def _candidates(device: cl.Device, desc: GemmDesc) -> Iterator[GemmConfig]:
    """The measured winner, the heuristic's best few, and at last the one that asks least of the device."""
    if stored := stored_config(device, desc):
        yield stored
    yield get_best_config(desc)
    yield from _runners_up(desc)
    yield gpu.PLAINEST


@functools.lru_cache(maxsize=1024)
def _runners_up(desc: GemmDesc) -> list[GemmConfig]:
    others = list(itertools.islice(ranked_configs(desc), 1, None))
    least = heapq.nsmallest(
        1, others[RUNNERS_UP:], key=lambda c: (c.threads_m * c.threads_n, c.local_bytes, c.registers)
    )
    return others[:RUNNERS_UP] + least


def _run_first_that_works(queue: cl.CommandQueue, product: Product, desc: GemmDesc) -> Launch | None:
    space = workspace(queue)
    kind = product.a.dtype, product.b.dtype, (product.epilogue or IDENTITY).structure
    failures: dict[GemmConfig, DeviceError] = {}
    suspended: list[GemmConfig] = []

    def in_turn() -> Iterator[GemmConfig]:
        for config in _candidates(space.device, desc):
            if config in failures or config in suspended or _misfit(desc, config):
                continue
            if reason := space.suspensions.sit_out((config, kind)):
                note(f"passed over {summary(config)}: {reason}")
                suspended.append(config)
            else:
                yield config
        yield from suspended

    for config in in_turn():
        try:
            launch = _run(queue, product, desc, config)
        except (BuildError, LaunchError) as error:
            failures[config] = error
            note(f"passed over {summary(config)}: {_first_line(error)}")
            if isinstance(error, LaunchError):
                queue = _repaired(queue, error)
            continue
        space.suspensions.lift((config, kind))
        # Only now is it clear that those configurations were at fault, and not the device.
        for failed, failure in failures.items():
            if space.suspensions.suspend((failed, kind), _first_line(failure)):
                _log.warning("%s failed, so %s runs instead: %s", summary(failed), summary(config), failure)
        return None if failures or suspended else launch
    raise next(iter(failures.values()), DeviceError(f"no kernel configuration fits {space.device.name!r}"))


def _run(queue: cl.CommandQueue, product: Product, desc: GemmDesc, config: GemmConfig) -> Launch | None:
    """Run with one configuration. If memory runs out, free what is cached and try once more, in panels."""
    space = workspace(queue)
    limit_bytes = space.largest_buffer_bytes - space.alignment_bytes
    if LAUNCHERS[config.kernel] is gpu:
        limit_bytes = min(limit_bytes, space.memory_bytes // GPU_BUFFERS, MOST_GPU_BUFFER_BYTES)
    try:
        try:
            return _run_within(queue, product, desc, config, limit_bytes)
        except (cl.Error, CommandError) as error:
            if not is_out_of_memory(error):
                raise
            queue = _repaired(queue, error)
            _free_memory(queue)
            tried_bytes = min(limit_bytes, max(panels.buffer_bytes(panels.shape_of(product), desc, config)))
            return _run_within(queue, product, desc, config, max(tried_bytes // 4, LEAST_PANEL_BYTES))
    except (cl.Error, CommandError) as error:
        name = space.device.name
        # OUT_OF_RESOURCES also means that the kernel wants too many registers, or too much local memory.
        if is_out_of_memory(error) and error.code != cl.status_code.OUT_OF_RESOURCES:
            size = f"{product.m} x {product.n} x {product.k}"
            raise DeviceError(f"{name!r} has no memory left for a {size} product: {error}") from error
        if isinstance(error, CommandError) and not is_out_of_memory(error):
            raise
        raise LaunchError(f"{summary(config)} does not launch on {name!r}: {error}") from error


def _repaired(queue: cl.CommandQueue, error: Exception) -> cl.CommandQueue:
    """A queue to go on with. In a new context, the product's arrays on the device would be gone."""
    repaired = queues.repair(queue)
    if repaired is not queue and repaired.context != workspace(queue).context:
        raise DeviceError(f"{queue.device.name!r} lost its context: {error}") from error
    return repaired


def _free_memory(queue: cl.CommandQueue) -> None:
    note("the device ran out of memory, so its cached buffers and resident operands were freed")
    free_scratch(workspace(queue))
    space_of(queue).free_memory()


def _run_within(
    queue: cl.CommandQueue, product: Product, desc: GemmDesc, config: GemmConfig, limit_bytes: int
) -> Launch | None:
    whole = panels.shape_of(product)
    panel = panels.largest_panel(whole, desc, config, limit_bytes)
    if panel == whole:
        launch = _launch(queue, product, config)
        note(f"ran {summary(config)}")
        return launch
    count = panels.stream(product, panel, lambda part: _launch(queue, part, config))
    note(f"ran {summary(config)}, streamed in {count} panels to fit the device's memory")
    return None


def _launch(queue: cl.CommandQueue, product: Product, config: GemmConfig) -> Launch:
    prepare = LAUNCHERS[config.kernel].prepare
    launch: Launch = prepare(queue, product, config)
    known_answer.require(queue, product, launch, prepare)
    launch(queue, product)
    return launch


def _first_line(error: Exception) -> str:
    return str(error).splitlines()[0]


def summary(config: GemmConfig) -> str:
    return f"the {config.kernel!r} kernel with {config.block_m} x {config.block_n} x {config.block_k} blocks"
