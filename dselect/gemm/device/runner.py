"""Runs a product on a queue: chooses the configuration, and recovers from what can be recovered from."""

import functools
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
from dselect.gemm import gpu_cost
from dselect.gemm.config import MAX_SIZE, GemmConfig, GemmDesc, Hardware
from dselect.gemm.device import cpu, gpu, panels
from dselect.gemm.heuristic import get_best_config, ranked_configs
from dselect.gemm.product import Product
from dselect.gemm.residency import release_memory
from dselect.gemm.tuning.winners import stored_config
from dselect.opencl.limits import hardware
from dselect.opencl.programs import BuildError
from dselect.opencl.scratch import free_scratch
from dselect.opencl.session import is_out_of_memory
from dselect.opencl.workspace import Workspace, usable, workspace

LAUNCHERS: dict[str, ModuleType] = dict.fromkeys(cpu.FORMS, cpu) | dict.fromkeys(gpu_cost.STAGES, gpu)
RUNNERS_UP = 2  # Each costs a build, and neighbours in the ranking tend to fail alike.
MOST_REJECTIONS = 1024  # Remembered per device.
GPU_BUFFERS = 8  # Alive at once, at most: a and b as uploaded and as packed, c, the sums, out, and one spare.
MOST_GPU_BUFFER_BYTES = 2**32  # Keeps a launch under 2^32 threads, which is all that AMD's hardware counts.
LEAST_PANEL_BYTES = 2**20  # A device that cannot spare this much is beyond helping.

_log = logging.getLogger("dselect.gemm")


class LaunchError(DeviceError):
    """The driver would not start a kernel."""


def multiply(queue: cl.CommandQueue, product: Product, config: GemmConfig | None = None) -> cpu.Launch | None:
    """Fill `product.out`, and return when it is done.

    A `config` that the device cannot hold raises `ValueError`, and is never replaced. Without one, a
    configuration that fails to build or launch gives way to the next. Faults raise `DeviceError`.
    Returns the CPU kernel's launch, if that was all it took.
    """
    if (stand_in := usable(queue)) is not queue:
        queue.finish()  # The product keeps its place behind what the caller has enqueued.
        queue = stand_in
    space = workspace(queue)
    desc = _describe(space.hardware, product)
    if config is None:
        return _run_first_that_works(queue, space, product, desc)
    if reason := _misfit(desc, config):
        raise ValueError(reason)
    return _run(queue, space, product, desc, config)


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
        a.dtype,
        limits,
        batch=batch,
        a_transposed=a.strides[1] == a.itemsize != a.strides[2],
        b_transposed=b.strides[1] == b.itemsize != b.strides[2],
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
    others = list(itertools.islice(ranked_configs(desc), 1, None))
    yield from others[:RUNNERS_UP]
    if others[RUNNERS_UP:]:
        yield min(others[RUNNERS_UP:], key=lambda c: (c.threads_m * c.threads_n, c.local_bytes, c.registers))
    yield gpu.PLAINEST


def _run_first_that_works(
    queue: cl.CommandQueue, space: Workspace, product: Product, desc: GemmDesc
) -> cpu.Launch | None:
    rejected: set[tuple[GemmConfig, np.dtype[Any]]] = space.attached.setdefault(__name__, set())
    failures: dict[GemmConfig, DeviceError] = {}
    for config in _candidates(space.device, desc):
        if (rejected and (config, desc.dtype) in rejected) or (failures and config in failures):
            continue
        if _misfit(desc, config):
            continue
        try:
            launch = _run(queue, space, product, desc, config)
        except (BuildError, LaunchError) as error:
            failures[config] = error
            note(f"passed over {summary(config)}: {str(error).splitlines()[0]}")
            continue
        # Only now is it clear that those configurations were at fault, and not the device.
        for failed, failure in failures.items():
            _log.warning("%s failed, so %s runs in its place: %s", summary(failed), summary(config), failure)
            if len(rejected) < MOST_REJECTIONS:
                rejected.add((failed, desc.dtype))
        return launch
    rejected.clear()  # Something has changed, so all get another chance next time.
    raise next(iter(failures.values()), DeviceError(f"no kernel configuration fits {space.device.name!r}"))


def _run(
    queue: cl.CommandQueue, space: Workspace, product: Product, desc: GemmDesc, config: GemmConfig
) -> cpu.Launch | None:
    """Run with one configuration. If memory runs out, free what is cached and try once more, in panels."""
    limit_bytes = space.largest_buffer_bytes - space.alignment_bytes
    if LAUNCHERS[config.kernel] is gpu:
        limit_bytes = min(limit_bytes, space.memory_bytes // GPU_BUFFERS, MOST_GPU_BUFFER_BYTES)
    try:
        try:
            return _run_within(queue, product, desc, config, limit_bytes)
        except cl.Error as error:
            if not is_out_of_memory(error):
                raise
            _free_memory(queue, space)
            tried_bytes = min(limit_bytes, max(panels.buffer_bytes(panels.shape_of(product), desc, config)))
            return _run_within(queue, product, desc, config, max(tried_bytes // 4, LEAST_PANEL_BYTES))
    except cl.Error as error:
        name = space.device.name
        if is_out_of_memory(error):
            size = f"{product.m} x {product.n} x {product.k}"
            raise DeviceError(f"{name!r} has no memory left for a {size} product: {error}") from error
        raise LaunchError(f"{summary(config)} does not launch on {name!r}: {error}") from error


def _free_memory(queue: cl.CommandQueue, space: Workspace) -> None:
    note("the device ran out of memory, so its cached buffers and resident operands were freed")
    space.pool.clear()
    free_scratch(space)
    release_memory(queue)


def _run_within(
    queue: cl.CommandQueue, product: Product, desc: GemmDesc, config: GemmConfig, limit_bytes: int
) -> cpu.Launch | None:
    run = LAUNCHERS[config.kernel].run
    whole = panels.shape_of(product)
    panel = panels.largest_panel(whole, desc, config, limit_bytes)
    if panel == whole:
        launch: cpu.Launch | None = run(queue, product, config)
        note(f"ran {summary(config)}")
        return launch
    count = panels.stream(product, panel, lambda part: run(queue, part, config))
    note(f"ran {summary(config)}, streamed in {count} panels to fit the device's memory")
    return None


def summary(config: GemmConfig) -> str:
    return f"the {config.kernel!r} kernel with {config.block_m} x {config.block_n} x {config.block_k} blocks"
