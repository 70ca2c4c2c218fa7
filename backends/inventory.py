"""Names the OpenCL devices, and decides which of them to offer. Every other one gets a reason."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyopencl as cl

from dselect.backends.drivers import Probed, probe_devices


@dataclass(frozen=True)
class Entry:
    """A device or driver of this machine. It is on offer unless it has a `reason` to be left out."""

    name: str | None  # Only working devices have a name and a context.
    model: str | None
    driver: str
    context: cl.Context | None = None
    reason: str | None = None
    remedy: str | None = None

    @property
    def device(self) -> cl.Device:
        assert self.context is not None
        return self.context.devices[0]

    def new_queue(self) -> cl.CommandQueue:
        assert self.context is not None
        return cl.CommandQueue(self.context, self.device, cl.command_queue_properties.PROFILING_ENABLE)


def take_inventory() -> list[Entry]:
    """Every device and broken driver, the preferred driver of each processor first."""
    numbers: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
    entries = []
    for probed in sorted(probe_devices(), key=_preference):
        model = probed.device.name.strip() if probed.device is not None else None
        fault = probed.fault
        if probed.device is not None and fault is None:
            try:
                context = cl.Context([probed.device])
            except cl.Error as error:
                fault = f"cannot make a context: {error}"
            else:
                kind = _kind(probed.device)
                entries.append(Entry(f"{kind}{next(numbers[kind])}", model, probed.driver, context))
                continue
        entries.append(Entry(None, model, probed.driver, reason=fault, remedy=_remedy(fault or "")))
    return entries


def matching(entries: Sequence[Entry], term: str) -> list[Entry]:
    """The working devices that one lower-case term of DSELECT_DEVICES stands for.

    Drivers come before models, so that "intel" means Intel's runtime even where PoCL drives an Intel CPU.
    """
    working = [(entry.name, entry) for entry in entries if entry.name is not None]
    by_name = [entry for name, entry in working if term in (name, name.rstrip("0123456789"), "opencl")]
    by_driver = [entry for _, entry in working if term in entry.driver.lower()]
    by_model = [entry for _, entry in working if term in (entry.model or "").lower()]
    return by_name if by_name or re.fullmatch(r"(gpu|cl-cpu|accel)\d*", term) else by_driver or by_model


def without_duplicates(entries: Sequence[Entry]) -> list[Entry]:
    """Leaves each processor to the first driver that offers it. Twins under one driver both stay."""
    owners: dict[Hashable, Entry] = {}
    decided = []
    for entry in entries:
        if entry.reason is None:
            owner = owners.setdefault(_processor(entry.device), entry)
            if owner.device.platform != entry.device.platform:
                reason = f"the same processor as {owner.name}"
                entry = replace(
                    entry, reason=reason, remedy=f"DSELECT_DEVICES=cpu,{entry.name} uses this driver"
                )
        decided.append(entry)
    return decided


def _kind(device: cl.Device) -> str:
    if device.type & cl.device_type.GPU:
        return "gpu"
    return "cl-cpu" if device.type & cl.device_type.CPU else "accel"


def _processor(device: cl.Device) -> Hashable:
    """A value that is equal for one processor under two drivers."""
    if _kind(device) == "cl-cpu":
        return "host"
    with contextlib.suppress(cl.Error, AttributeError):  # An older PyOpenCL lacks these queries.
        if "cl_nv_device_attribute_query" in device.extensions:
            return device.vendor_id, device.get_info(cl.device_info.PCI_BUS_ID_NV)
        if "cl_amd_device_attribute_query" in device.extensions:
            topology: Any = device.get_info(cl.device_info.TOPOLOGY_AMD)
            return device.vendor_id, topology.bus
    return device.vendor_id, device.name.strip()


def _preference(probed: Probed) -> tuple[int, list[int]]:
    """PoCL runs our CPU kernel fastest, its newest version first. For a GPU, the vendor's own driver wins."""
    pocl = re.search(r"pocl (\d+)\.(\d+)", probed.driver.lower())
    if probed.device is not None and _kind(probed.device) == "cl-cpu":
        return (2, [-int(part) for part in pocl.groups()]) if pocl else (3, [])
    return int(bool(re.search("pocl|rusticl|clover", probed.driver.lower()))), []


def _remedy(fault: str) -> str:
    if "unknown target CPU" in fault:
        return "this PoCL is older than the processor: install the system's PoCL, or dselect's [intel] extra"
    if "offers no device" in fault:
        return (
            "check that its hardware is present and that this user may open it (on Linux, the render group)"
        )
    return "update or reinstall this driver, or remove it and its .icd file"
