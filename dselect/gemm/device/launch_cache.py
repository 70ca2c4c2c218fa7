"""Keeps the launch that the runner prepared for each kind of product, so that a warm call only launches."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import pyopencl as cl

from dselect.core.context import note
from dselect.core.errors import DeviceError
from dselect.gemm.config import GemmConfig
from dselect.gemm.device import cpu_rows, rowwise, runner
from dselect.gemm.product import Product
from dselect.gemm.row_panels import needs_whole_rows
from dselect.gemm.tuning import winners
from dselect.opencl.session import CommandError, is_out_of_memory
from dselect.opencl.workspace import usable, workspace

MOST_LAUNCHES = 1024  # Per device.


class CachedLaunch(NamedTuple):
    launch: Callable[[cl.CommandQueue, Product], None]
    note: str = ""  # For `explain()`.


def multiply(queue: cl.CommandQueue, config: GemmConfig | None, product: Product) -> None:
    """Fill `product.out`, and return when it is done."""
    cache: dict[Hashable, CachedLaunch] = workspace(usable(queue)).attached.setdefault(__name__, {})
    key = product.kind, config, winners.generation
    if (cached := cache.get(key)) is not None:
        try:
            cached.launch(queue, product)
        except (cl.Error, DeviceError, MemoryError) as error:
            cache.pop(key, None)
            # The runner can recover from a launch that did not start, or lacked memory, but not from a fault.
            if isinstance(error, CommandError) and not is_out_of_memory(error):
                raise
        else:
            if cached.note:
                note(cached.note)
            return
    if (cached := _run_first(queue, config, product)) is not None:
        if len(cache) >= MOST_LAUNCHES:
            cache.clear()
        cache[key] = cached


def _run_first(queue: cl.CommandQueue, config: GemmConfig | None, product: Product) -> CachedLaunch | None:
    """Run a product of a new kind. Nothing is kept for the next if a configuration was passed over."""
    if not needs_whole_rows(product):
        launch = runner.multiply(queue, product, config)
    elif config or usable(queue) is not queue or cpu_rows.config_for(queue, product) is None:
        _run_by_rows(config, queue, product)
        return CachedLaunch(partial(_run_by_rows, config))
    elif (launch := cpu_rows.multiply(queue, product)) is None:
        _run_by_rows(config, queue, product)
    return None if launch is None else CachedLaunch(launch, f"ran {runner.summary(launch.config)}")


def _run_by_rows(config: GemmConfig | None, queue: cl.CommandQueue, product: Product) -> None:
    rowwise.run(queue, product, partial(multiply, queue, config))
