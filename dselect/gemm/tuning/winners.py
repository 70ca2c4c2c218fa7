"""The configurations that `dselect tune` has measured, by device and problem."""

import functools
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from dselect.gemm.config import GemmConfig, GemmDesc

if TYPE_CHECKING:
    import pyopencl as cl

_log = logging.getLogger("dselect.gemm")

generation = 0
"""Changes whenever the winners may have, so that plans made from the old ones lapse."""


def problem_key(desc: GemmDesc) -> str:
    """What the store calls a problem: all that decides which configuration is fastest, and which can run."""
    traits = {
        f"batch {desc.batch}": desc.batch > 1,
        "a transposed": desc.a_transposed,
        "b transposed": desc.b_transposed,
        "a bfloat16": desc.a_bfloat16,
        "b bfloat16": desc.b_bfloat16,
        "b resident": desc.b_resident,
        "gated": desc.gated,
        f"mask block {desc.mask_block}": desc.mask_block > 0,
    }
    return ", ".join([f"{desc.m}x{desc.n}x{desc.k} {desc.dtype}", *filter(traits.get, traits)])


def stored_config(device: "cl.Device", desc: GemmDesc) -> GemmConfig | None:
    """The measured winner for this product, if there is one that can be read. It may yet fail to build."""
    return _parse(device, desc) if _stored() else None


def save_config(device: "cl.Device", desc: GemmDesc, config: GemmConfig, seconds: float) -> Path:
    """Store a winner in the user's cache folder, for this process and later ones. Returns the file."""
    from dselect.backends.opencl import device_identity
    from dselect.store.store import Store

    store = Store(True)
    try:
        if not store.save_config(
            device_identity(device), problem_key(desc), json.dumps(asdict(config)), seconds
        ):
            raise OSError(f"cannot write to {store.path}; set DSELECT_CACHE_DIR to a writable folder")
    finally:
        store.close()
    reload()
    return store.path


def reload() -> None:
    """Read the store again when next asked. Otherwise it is read once per process."""
    global generation
    generation += 1
    _stored.cache_clear()
    _parse.cache_clear()


@functools.cache
def _stored() -> dict[tuple[str, str], str]:
    from dselect.store.store import read_configs  # Late, as it imports sqlite3.

    return read_configs()


@functools.lru_cache(maxsize=4096)
def _parse(device: "cl.Device", desc: GemmDesc) -> GemmConfig | None:
    from dselect.backends.opencl import device_identity

    text = _stored().get((device_identity(device), problem_key(desc)))
    if text is None:  # Under a limit on threads, products run on a part of the device that was tuned.
        return None if (whole := _parent(device)) is None else _parse(whole, desc)
    try:
        return GemmConfig(**json.loads(text))
    except (TypeError, ValueError, RecursionError) as error:
        _log.info("ignoring the stored configuration for %s: %s", problem_key(desc), error)
        return None


def _parent(device: "cl.Device") -> "cl.Device | None":
    import pyopencl as cl

    try:
        return device.parent_device
    except cl.Error:  # OpenCL 1.1 has no sub-devices.
        return None
