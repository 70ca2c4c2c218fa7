"""Loads the OpenCL drivers without letting a bad one take the process down.

The OpenCL loader opens every installed driver at the first platform query, once per process. So that query
is rehearsed in a child process. If the child dies, each driver is rehearsed alone, and the loader is then
shown only those that survive.
"""

import atexit
import contextlib
import ctypes
import json
import logging
import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pyopencl as cl

from dselect.backends import probe

logger = logging.getLogger("dselect")

# A cold compiler on a busy machine needs a few seconds. A driver that takes this long twice has hung.
PROBE_TIMEOUT_SECONDS = 20.0


@dataclass(frozen=True)
class Probed:
    """A device and what the probe made of it; or, with no device, a driver that offers none."""

    driver: str
    platform: cl.Platform | None
    device: cl.Device | None
    fault: str | None


@dataclass(frozen=True)
class _Rehearsal:
    """What a child process found: the fault, or None, of each device key and of each driver library."""

    devices: dict[str, str | None] = field(default_factory=dict)
    libraries: dict[str, str | None] = field(default_factory=dict)
    death: str | None = None


def probe_devices() -> list[Probed]:
    """Loads every driver that is safe to load, and tries each of their devices."""
    _keep_compiler_caches_writable()
    # An empty list here would crash the loader, so this removes one.
    probe.set_environment({"OCL_ICD_FILENAMES": os.environ.get("OCL_ICD_FILENAMES", "")})
    registered = _registered_libraries()
    libraries = list(dict.fromkeys(registered + _intel_from_pypi()))
    # Older loaders have no way to add one driver, so then they are given the whole list.
    as_it_is = contextlib.nullcontext(dict[str, str]())
    with as_it_is if libraries == registered else _loader_limited_to(libraries) as loader:
        found = _rehearse(loader, libraries)
        if found.death is None:
            return _load(loader, found, probe_others=True)

    devices: dict[str, str | None] = {}
    faults: dict[str, str | None] = {}
    for library in libraries:
        with _loader_limited_to([library]) as loader:
            alone = _rehearse(loader, [library])
        devices |= alone.devices
        faults[library] = alone.death or alone.libraries.get(library)
    if not any(faults.values()) and not devices:
        # Windows and macOS list their drivers elsewhere, so the culprit cannot be singled out.
        return [Probed("OpenCL", None, None, found.death)]
    survivors = [library for library, fault in faults.items() if fault is None]
    with _loader_limited_to(survivors) as loader:
        return _load(loader, _Rehearsal(devices, faults), probe_others=False)


def any_loaded() -> bool:
    """Whether a driver is in this process already."""
    for library in _registered_libraries():
        with contextlib.suppress(OSError):
            ctypes.CDLL(library, os.RTLD_NOLOAD)
            return True
    return False


def _load(loader: dict[str, str], found: _Rehearsal, *, probe_others: bool) -> list[Probed]:
    """Makes the platform query in this process.

    It may show other devices than the rehearsal did: there may have been no rehearsal, or the program may
    have made the first query itself, under other settings.
    """
    with _environment(loader | _pocl_thread_settings()):
        listed = list(probe.list_devices())
    probed = []
    unseen = dict(found.devices)
    for key, platform, device in listed:
        fault: str | None
        if device is None:
            fault = "offers no device"
        elif key in found.devices:
            fault = found.devices[key]
            unseen.pop(key, None)
        else:
            fault = probe.device_fault(device) if probe_others else "its driver did not survive the probe"
        probed.append(
            Probed(f"{platform.name} ({' '.join(platform.version.split()[:4])})", platform, device, fault)
        )
    for driver in {key.partition("|")[0] for key, fault in unseen.items() if fault is None}:
        logger.warning(
            "the driver %r works, but OpenCL was started without it: call dselect.discover() first", driver
        )
    probed += [Probed(library, None, None, fault) for library, fault in found.libraries.items() if fault]
    return probed


def _rehearse(loader: Mapping[str, str], libraries: list[str]) -> _Rehearsal:
    """Runs the probe in a child process. Finds nothing where this interpreter cannot start another."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return _Rehearsal()
    try:
        child = subprocess.run(
            # -P keeps the script's own folder, where dask.py and opencl.py live, off the child's path.
            [sys.executable, "-P", probe.__file__, json.dumps([loader, libraries])],
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
                "OPENBLAS_NUM_THREADS": "1",
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=PROBE_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return _Rehearsal(death=f"did not answer in {PROBE_TIMEOUT_SECONDS:g} s")
    except OSError:
        return _Rehearsal()
    lines = child.stdout.decode(errors="replace").splitlines()
    messages = [json.loads(line.removeprefix(probe.MARK)) for line in lines if line.startswith(probe.MARK)]
    match messages:
        case []:
            return _Rehearsal()
        case ["started", dict(findings)]:
            return _Rehearsal(**findings)
    status = child.returncode
    return _Rehearsal(
        death=f"crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
    )


def _registered_libraries() -> list[str]:
    """The driver libraries that the loader will try, by the rules of ocl-icd (PyOpenCL's loader)."""
    chosen = os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH")
    usual = [Path("/etc/OpenCL/vendors")]
    if Path(sys.prefix, "conda-meta").is_dir():
        usual.append(Path(sys.prefix, "etc/OpenCL/vendors"))
    libraries = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    icd_files = sorted(Path(cl.__file__).with_name(".libs").glob("*.icd"))
    if not chosen or os.path.isdir(chosen):
        icd_files += [
            icd for folder in ([Path(chosen)] if chosen else usual) for icd in sorted(folder.glob("*.icd"))
        ]
    elif chosen.endswith(".icd"):
        icd_files.append(usual[0] / chosen)
    else:
        libraries.append(chosen)
    for icd in icd_files:
        with contextlib.suppress(OSError):
            library = icd.read_text(errors="replace").replace("\0", "").strip()
            beside = icd.parent / library  # The PoCL wheel names its library without a folder.
            libraries.append(str(beside) if os.path.isfile(beside) else library)
    return list(dict.fromkeys(filter(None, libraries)))


def _intel_from_pypi() -> list[str]:
    """Intel's runtime, if pip has installed it. No loader finds it: its .icd file holds a wrong path."""
    places = (os.path.join(prefix, "lib", "libintelocl.so") for prefix in (sys.prefix, site.getuserbase()))
    return [path for path in places if os.path.isfile(path)][:1]


@contextlib.contextmanager
def _loader_limited_to(libraries: list[str]) -> Iterator[dict[str, str]]:
    """Loader settings that show these drivers and no others."""
    with tempfile.TemporaryDirectory(prefix="dselect-drivers-") as folder:
        for position, library in enumerate(libraries):
            Path(folder, f"{position}.icd").write_text(library + "\n")
        yield {"OCL_ICD_VENDORS": folder, "OCL_ICD_FILENAMES": "", "PYOPENCL_HOME": folder}


@contextlib.contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name, "") for name in settings}
    probe.set_environment(settings)
    try:
        yield
    finally:
        probe.set_environment(before)


def _pocl_thread_settings() -> dict[str, str]:
    """Linux often wakes all of PoCL's workers on one core, which can double the time of a short kernel.

    PoCL can pin worker i to core i instead. That is right only for a process that has the whole machine, so
    the setting lasts only while drivers load, and child processes decide for themselves.
    """
    chosen = {"POCL_AFFINITY", "POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"} & os.environ.keys()
    if sys.platform == "linux" and not chosen and os.sched_getaffinity(0) == set(range(os.cpu_count() or 0)):
        return {"POCL_AFFINITY": "1"}
    return {}


def _keep_compiler_caches_writable() -> None:
    """Without a writable cache folder PoCL offers no device, and PyOpenCL fails at the first kernel."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if not sys.platform.startswith("linux") or _is_writable(cache):
        return
    os.environ["PYOPENCL_NO_CACHE"] = "1"
    cl._PYOPENCL_NO_CACHE = True  # PyOpenCL has read the variable already.
    if "POCL_CACHE_DIR" not in os.environ:
        os.environ["POCL_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="dselect-pocl-")
        atexit.register(_remove_if_owner, folder, os.getpid())


def _remove_if_owner(folder: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child runs its parent's exit handlers.
        shutil.rmtree(folder, ignore_errors=True)


def _is_writable(folder: str) -> bool:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
