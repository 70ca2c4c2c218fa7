"""Finds the resources of this machine: the CPU, and every OpenCL device that works."""

import logging
import os
import threading
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from dselect.backends.executor import HostExecutor
from dselect.core.errors import warn

if TYPE_CHECKING:
    from dselect.backends.opencl.drivers import Drivers
    from dselect.backends.opencl.inventory import Entry

logger = logging.getLogger("dselect")

HOST_NAME = "cpu"
# A driver's threads do not survive a fork, so a call into it could wait for ever.
_FORKED = "unavailable in a forked child; start processes with the 'spawn' method"


@dataclass(frozen=True)
class Survey:
    """What `discover` offers and what it leaves out. `failure` says why OpenCL as a whole is out."""

    host: bool
    entries: tuple["Entry", ...] = ()
    failure: str | None = None


def discover() -> dict[str, Any]:
    """This machine's resources by name: the executor "cpu", then a queue for each working OpenCL device.

    Each call makes a new executor and new queues; devices are probed once per process. A broken or missing
    driver is left out, and `dselect devices` says why. The environment variable DSELECT_DEVICES restricts
    the result to a comma-separated list of names ("cpu", "gpu1"), kinds ("gpu", "opencl"), or parts of a
    driver's or model's name ("nvidia").
    """
    found = survey()
    resources: dict[str, Any] = {HOST_NAME: HostExecutor()} if found.host else {}
    for entry in found.entries:
        if entry.name is not None and entry.device is not None and entry.reason is None:
            from dselect.opencl.queues import new_queue

            try:
                resources[entry.name] = new_queue(entry.device)
            except Exception as error:  # The device has been lost since the probe.
                logger.warning("leaving out %r, which cannot make a queue: %s", entry.name, error)
    return resources


def offers_host() -> bool:
    """Whether DSELECT_DEVICES leaves the executor in. Asking loads no driver."""
    return not (terms := _terms()) or HOST_NAME in terms


def _terms() -> list[str]:
    return [term.strip().lower() for term in os.environ.get("DSELECT_DEVICES", "").split(",") if term.strip()]


def survey() -> Survey:
    """Applies DSELECT_DEVICES to the inventory, and keeps one driver for each processor."""
    setting, terms, host = os.environ.get("DSELECT_DEVICES", ""), _terms(), offers_host()
    device_terms = [term for term in terms if term != HOST_NAME]
    if terms and not device_terms:
        return Survey(host, failure=f"not loaded, because DSELECT_DEVICES={setting!r}")

    entries, failure = _inventory.get(device_terms)
    matches: dict[str, list[Entry]] = {term: [] for term in device_terms}
    if entries:
        from dselect.backends.opencl.inventory import matching, without_duplicates

        matches = {term: matching(entries, term) for term in device_terms}
        wanted = {entry.name for matched in matches.values() for entry in matched}
        unwanted = f"not in DSELECT_DEVICES={setting!r}"
        entries = without_duplicates(
            [replace(e, reason=unwanted) if terms and e.name and e.name not in wanted else e for e in entries]
        )

    if unmatched := [term for term, matched in matches.items() if not matched]:
        known = [repr(HOST_NAME), *(f"{e.name!r} ({e.model}; {e.driver})" for e in entries if e.name)]
        message = (
            f"DSELECT_DEVICES={setting!r}: no working device matches {', '.join(map(repr, unmatched))}; "
            f"choose from {', '.join(known)}, or unset it"
        )
        if not host and not any(matches.values()):
            raise ValueError(message + (f" (OpenCL is {failure})" if failure else ""))
        warn(message)
    return Survey(host, tuple(entries), failure)


class _Inventory:
    """The OpenCL devices of this process, whose drivers are loaded on first need."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._started = self._forked = self._inherited = False
        self._loaded: Drivers | str | None = None

    def get(self, terms: list[str]) -> tuple[list["Entry"], str | None]:
        """The entries, or why there are none."""
        if self._inherited:
            return [], _FORKED
        with self._lock:
            if self._loaded is None:
                self._started = True
                self._loaded = self._load(terms)
            return (
                ([], self._loaded) if isinstance(self._loaded, str) else (self._loaded.entries(terms), None)
            )

    def _load(self, terms: list[str]) -> "Drivers | str":
        try:
            from dselect.backends.opencl.drivers import load_drivers
            from dselect.backends.opencl.loader import any_loaded

            if self._forked and any_loaded():  # The parent used PyOpenCL directly.
                return _FORKED
            drivers = load_drivers(terms)
            for entry in drivers.entries(terms):
                if entry.reason is not None:
                    logger.info("leaving out %r: %s", entry.model or entry.driver, entry.reason)
        except Exception as error:
            logger.info("OpenCL is unavailable", exc_info=True)
            return f"unavailable ({type(error).__name__}: {error})"
        return drivers

    def after_fork(self) -> None:
        # The parent's contexts stay referenced, since even releasing one is a call into the driver.
        self._lock = threading.Lock()
        self._forked, self._inherited = True, self._started


_inventory = _Inventory()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_inventory.after_fork)
