"""Compiled programs on disk, for drivers that keep none themselves.

PyOpenCL's cache has a lock file, and a killed process leaves it behind for every later build to wait on. This
one needs none, as each file appears whole under its final name. It is only a saving, so it never raises.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs
import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

_DIGEST_BYTES = hashlib.sha256().digest_size


def load(device: cl.Device, source: str) -> bytes | None:
    """What an earlier process compiled, unless it is damaged: drivers crash on such a binary."""
    with contextlib.suppress(OSError, RuntimeError):  # The latter, for a user without a home folder.
        if path := _path(device, source):
            content = path.read_bytes()
            digest, binary = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
            return binary if hashlib.sha256(binary).digest() == digest else None
    return None


def save(device: cl.Device, source: str, program: cl.Program) -> None:
    with contextlib.suppress(OSError, RuntimeError, cl.Error):
        if path := _path(device, source):
            binary = program.binaries[program.devices.index(device)]
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                draft = Path(folder, path.name)
                draft.write_bytes(hashlib.sha256(binary).digest() + binary)
                draft.replace(path)


def _path(device: cl.Device, source: str) -> Path | None:
    if has_src_build_cache(device) or os.environ.get("PYOPENCL_NO_CACHE") == "1":
        return None
    key = repr((device.platform.name, device.platform.version, device.name, device.driver_version, source))
    folder = os.environ.get("DSELECT_CACHE_DIR") or platformdirs.user_cache_dir("dselect", appauthor=False)
    return Path(folder, "programs", hashlib.sha256(key.encode()).hexdigest())
