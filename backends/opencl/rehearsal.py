"""Loads drivers and probes their devices in a child process, which a bad driver may crash or hang."""

import ctypes
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from dselect.backends.opencl import inventory, loader, probe

# A cold compiler on a busy machine needs a few seconds. A driver that takes this long twice has hung.
TIMEOUT_SECONDS = 20.0

# Drivers print to standard output too, so the child's own lines carry a mark.
_MARK = "dselect-probe:"


@dataclass(frozen=True)
class Findings:
    """The fault, or None, of each device that was probed, by its key, and of each driver library."""

    devices: dict[str, str | None] = field(default_factory=dict)
    libraries: dict[str, str | None] = field(default_factory=dict)
    death: str | None = None
    has_crashed: bool = False


def rehearse(settings: Mapping[str, str], libraries: list[str], terms: Sequence[str]) -> Findings:
    """Finds nothing where this interpreter cannot start another."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return Findings()
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, json.dumps([settings, libraries, terms])],
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
                "OPENBLAS_NUM_THREADS": "1",
                "PYOPENCL_NO_CACHE": "1",
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Findings(death=f"did not answer in {TIMEOUT_SECONDS:g} s")
    except OSError:
        return Findings()
    lines = child.stdout.decode(errors="replace").splitlines()
    match [json.loads(line.removeprefix(_MARK)) for line in lines if line.startswith(_MARK)]:
        case []:
            return Findings()
        case ["started", dict(findings)]:
            return Findings(**findings)
    status = child.returncode
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return Findings(death=f"crashed ({cause})", has_crashed=True)


def _main(settings: dict[str, str], libraries: list[str], terms: list[str]) -> None:
    _say("started")
    loader.set_environment(settings)  # Only now, because importing PyOpenCL resets one of these.
    found = Findings()

    def try_device(listed: probe.Listed) -> str | None:
        assert listed.device is not None
        return found.devices.setdefault(listed.key, probe.device_fault(listed.device))

    inventory.take_inventory(probe.list_devices(), terms, try_device)
    found.libraries.update({library: _library_fault(library) for library in libraries})
    _say(asdict(found))


def _library_fault(library: str) -> str | None:
    """Why the loader passed over this driver, which it does in silence."""
    try:
        handle = ctypes.CDLL(library)
    except OSError as error:
        return f"cannot be loaded: {error}"
    return None if hasattr(handle, "clGetExtensionFunctionAddress") else "is not an OpenCL driver"


def _say(message: Any) -> None:
    print(f"\n{_MARK}{json.dumps(message)}", flush=True)


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
    os._exit(0)  # Unloading drivers is slow, and proves nothing.
