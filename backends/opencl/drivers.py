"""Loads the OpenCL drivers without letting a bad one take the process down.

The OpenCL loader opens every installed driver at the first platform query, once per process. So that query
is rehearsed in a child process. If the child dies, each driver is rehearsed alone, and the loader is then
shown only those that survive.
"""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dselect.backends.opencl import caches, inventory, loader, probe
from dselect.backends.opencl.rehearsal import Findings, rehearse
from dselect.opencl.signals import handlers_kept

logger = logging.getLogger("dselect")


@dataclass(frozen=True)
class Drivers:
    """The drivers of this process, and what is known of their devices."""

    listed: list[probe.Listed]
    findings: Findings
    can_probe_here: bool = True

    def entries(self, terms: Sequence[str]) -> list[inventory.Entry]:
        """Every device and every broken driver. The devices that `terms` ask for have been probed."""
        libraries = [
            inventory.broken(name, fault) for name, fault in self.findings.libraries.items() if fault
        ]
        return inventory.take_inventory(self.listed, terms, self._fault) + libraries

    def _fault(self, listed: probe.Listed) -> str | None:
        """The rehearsal may not have seen the device: it was hidden then, or there could be no rehearsal."""
        if "pocl" in listed.driver.lower() and _ignores_children():
            return "PoCL aborts when it links a kernel while SIGCHLD is ignored"
        faults = self.findings.devices
        if listed.key not in faults and listed.device is not None:
            if not self.can_probe_here:
                return "its driver did not survive the probe"
            with handlers_kept():
                faults[listed.key] = probe.device_fault(listed.device)
        return faults[listed.key]


def load_drivers(terms: Sequence[str]) -> Drivers:
    """Loads every driver that is safe to load, having probed the devices that `terms` ask for."""
    caches.keep_usable()
    # An empty list here would crash the loader, so this removes one.
    loader.set_environment({"OCL_ICD_FILENAMES": os.environ.get("OCL_ICD_FILENAMES", "")})
    registered = loader.registered_libraries()
    libraries = list(dict.fromkeys(registered + loader.intel_from_pypi()))
    # Older loaders have no way to add one driver, so then they are given the whole list.
    as_it_is = contextlib.nullcontext(dict[str, str]())
    with as_it_is if libraries == registered else loader.limited_to(libraries) as settings:
        found = rehearse(settings, libraries, terms)
        if _suggests_damage(found):
            found = _without_pocls_cache(settings, libraries, terms) or found
        if found.death is None:
            return Drivers(_list_here(settings, found), found)

    apart = Findings()
    for library in libraries:
        with loader.limited_to([library]) as settings:
            alone = rehearse(settings, [library], ())
        apart.devices.update(alone.devices)
        apart.libraries[library] = alone.death or alone.libraries.get(library)
    if not any(apart.libraries.values()) and not apart.devices:
        # Windows and macOS list their drivers elsewhere, so the culprit cannot be singled out.
        return Drivers([], Findings(libraries={"OpenCL": found.death}))
    survivors = [library for library, fault in apart.libraries.items() if fault is None]
    with loader.limited_to(survivors) as settings:
        return Drivers(_list_here(settings, apart), apart, can_probe_here=False)


def _ignores_children() -> bool:
    return os.name == "posix" and signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN


def _suggests_damage(found: Findings) -> bool:
    """A truncated file in PoCL's cache aborts each process that reads it, and an empty one has no kernels."""
    return found.has_crashed or any("INVALID_KERNEL_NAME" in (each or "") for each in found.devices.values())


def _without_pocls_cache(
    settings: Mapping[str, str], libraries: list[str], terms: Sequence[str]
) -> Findings | None:
    """What is found with an empty cache, if that is the cure. This process then uses that one too."""
    damaged, empty = caches.pocl_folder(), caches.temporary_folder()
    found = rehearse({**settings, "POCL_CACHE_DIR": empty}, libraries, terms)
    if found.death is not None or _suggests_damage(found):
        return None
    if not _suggests_damage(rehearse(settings, libraries, terms)):  # It was chance.
        return found
    os.environ["POCL_CACHE_DIR"] = empty
    logger.warning("PoCL's cache is damaged, so kernels are compiled afresh: delete %s", damaged)
    return found


def _list_here(settings: Mapping[str, str], found: Findings) -> list[probe.Listed]:
    """Makes the platform query in this process, unless the program has made it already."""
    # PoCL sets this itself, behind `os.environ`, where it would reach the program's children, such as mpirun.
    restored = {"HWLOC_PLUGINS_PATH": os.devnull}
    # Under PoCL's handler, a kernel may divide an integer by zero.
    ceded = [] if callable(signal.getsignal(signal.SIGFPE)) else [signal.SIGFPE]
    with loader.environment({**restored, **settings, **_pocl_thread_settings()}), handlers_kept(but=ceded):
        listed = list(probe.list_devices())
    working = {key for key, fault in found.devices.items() if fault is None}
    for driver in {key.partition("|")[0] for key in working - {each.key for each in listed}}:
        logger.warning(
            "the driver %r works, but OpenCL was started without it: call dselect.discover() first", driver
        )
    return listed


def _pocl_thread_settings() -> dict[str, str]:
    """Linux often wakes all of PoCL's workers on one core, which can double the time of a short kernel.

    PoCL can pin worker i to core i instead. That is right only for a process that has the whole machine, so
    the setting lasts only while drivers load, and child processes decide for themselves.
    """
    chosen = {"POCL_AFFINITY", "POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"} & os.environ.keys()
    cores = os.cpu_count() or 0
    limits = [os.environ.get(f"{library}_NUM_THREADS", "") for library in ("OMP", "OPENBLAS", "MKL")]
    is_limited = any(limit.isdecimal() and int(limit) < cores for limit in limits)
    if sys.platform != "linux" or chosen or is_limited or os.sched_getaffinity(0) != set(range(cores)):
        return {}
    return {"POCL_AFFINITY": "1"}
