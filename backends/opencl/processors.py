"""Which processor stands behind a device. Several drivers may offer one, each under a name of its own."""

import contextlib
import re
from collections.abc import Hashable
from typing import Any

import pyopencl as cl

from dselect.backends.silicon import card
from dselect.core.backend import HOST_PROCESSOR
from dselect.opencl.identify import is_host_processor

# Mesa knows AMD's chips by their code names, and ROCm by LLVM's. From LLVM's table of AMDGPU processors.
_AMD_CHIPS = {
    "fiji": "gfx803", "polaris10": "gfx803", "polaris11": "gfx803", "polaris12": "gfx803", "vegam": "gfx803",
    "vega10": "gfx900", "raven": "gfx902", "vega12": "gfx904", "vega20": "gfx906", "arcturus": "gfx908",
    "mi100": "gfx908", "raven2": "gfx909", "aldebaran": "gfx90a", "mi200": "gfx90a", "renoir": "gfx90c",
    "navi10": "gfx1010", "navi12": "gfx1011", "navi14": "gfx1012", "navi21": "gfx1030",
    "sienna_cichlid": "gfx1030", "navi22": "gfx1031", "navy_flounder": "gfx1031", "navi23": "gfx1032",
    "dimgrey_cavefish": "gfx1032", "vangogh": "gfx1033", "navi24": "gfx1034", "beige_goby": "gfx1034",
    "rembrandt": "gfx1035", "yellow_carp": "gfx1035", "raphael_mendocino": "gfx1036", "navi31": "gfx1100",
    "navi32": "gfx1101", "navi33": "gfx1102", "phoenix": "gfx1103", "phoenix2": "gfx1103",
}  # fmt: skip


def silicon(device: cl.Device) -> Hashable:
    """A value that is equal for devices that compete for one processor."""
    if is_host_processor(device) and _optional(device, "parent_device") is None:
        return HOST_PROCESSOR
    address = _pci_address(device)
    return device.int_ptr if address is None else card(*address)


def are_one(first: cl.Device, second: cl.Device) -> bool:
    """Whether two drivers' devices are one processor, by the best evidence that both give."""
    if is_host_processor(first) or is_host_processor(second):
        return is_host_processor(first) and is_host_processor(second)
    if (first.type, first.vendor_id) != (second.type, second.vendor_id):
        return False
    for evidence in (_pci_address, _amd_chip):
        if (mine := evidence(first)) and (theirs := evidence(second)):
            return mine == theirs
    # Mesa words every name its own way, and drives every card that the vendor's driver does.
    return first.name.strip() == second.name.strip() or _is_mesas(first) != _is_mesas(second)


def _pci_address(device: cl.Device) -> tuple[int, int] | None:
    """The domain and bus, where the driver tells them."""
    if (bus := _optional(device, "pci_bus_id_nv", "cl_nv_device_attribute_query")) is not None:
        return _optional(device, "pci_domain_id_nv") or 0, bus
    if (topology := _optional(device, "topology_amd", "cl_amd_device_attribute_query")) is not None:
        return 0, topology.bus & 0xFF  # The driver's type for it is a signed byte.
    return None


def _amd_chip(device: cl.Device) -> str | None:
    name = device.name.lower()
    if number := re.search(r"gfx[0-9a-f]{3,4}", name):
        return number[0]
    return next((_AMD_CHIPS[word] for word in re.findall(r"\w+", name) if word in _AMD_CHIPS), None)


def _is_mesas(device: cl.Device) -> bool:
    return device.platform.name.lower() in ("rusticl", "clover")


def _optional(device: cl.Device, query: str, extension: str = "") -> Any:
    with contextlib.suppress(cl.Error, AttributeError):  # An older driver or PyOpenCL lacks the query.
        if extension in device.extensions:
            return getattr(device, query)
    return None
