"""Recognise a live OpenCL device from its driver's answers. Nothing else looks at vendors and names."""

import platform
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyopencl as cl

# CL_DEVICE_TYPE_*, spelled out so that planning by name never imports PyOpenCL.
_CPU, _GPU = 1 << 1, 1 << 2
_LOCAL_IS_GLOBAL = 2  # CL_GLOBAL, as an answer to CL_DEVICE_LOCAL_MEM_TYPE.

# RDNA chips with the larger register file: LLVM's "1_5xVGPRs" feature.
_LARGE_RDNA = ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201")

# The number in an NVIDIA product's name tells its generation where the driver does not (Mesa, clvk).
_NVIDIA_PRODUCTS = (
    (r"RTX 50\d0|Blackwell", 120),
    (r"RTX 40\d0|\bAda\b|\bL40?S?\b", 89),
    (r"RTX (30\d0|2050|A\d)", 86),
    (r"RTX|GTX 16\d0|\bT\d", 75),
)

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


def architecture(device: "cl.Device", known: Collection[str]) -> tuple[str, str]:
    """The device's own architecture, and the one among `known` that is most like it."""
    # The type comes first: AMD, Intel and Apple all make both kinds. Oclgrind claims every type.
    if device.type & _CPU and not device.type & _GPU:
        return (name := _instruction_set(device)), name
    if not device.type & _GPU:
        return "generic", "generic"

    words = f"{device.vendor} {device.name} {_optional(device, 'opencl_c_version')}"
    if re.search(r"samsung|xclipse", words, re.IGNORECASE):  # Before AMD, whose design Xclipse is.
        return "samsung", "samsung"
    if re.search(r"nvidia|geforce", words, re.IGNORECASE):
        return _nvidia(device, known)
    if re.search(r"\bamd\b|advanced micro|radeon", words, re.IGNORECASE):
        return _amd(device, known)
    for pattern, name in (("qualcomm|adreno", "qualcomm"), ("intel", "intel"), ("apple", "apple")):
        if re.search(pattern, words, re.IGNORECASE):
            return name, name
    return "generic", "generic"


def compute_units(device: "cl.Device", architecture: str) -> int:
    """How many units hold work-groups. Intel reports execution units, of which a group spans 8 or 16."""
    if architecture != "intel":
        return max(1, device.max_compute_units)
    return max(1, device.max_compute_units // (16 if device.max_compute_units >= 80 else 8))


def is_host_processor(device: "cl.Device") -> bool:
    """A device of type CPU that has memory of its own is another machine's, as under PoCL's remote driver."""
    return bool(device.type & _CPU) and _optional(device, "host_unified_memory") not in (False, 0)


def has_own_local_memory(device: "cl.Device") -> bool:
    """Mali, for one, only pretends: its local memory is ordinary memory."""
    return bool(_optional(device, "local_mem_type") != _LOCAL_IS_GLOBAL)


def host_cache_bytes(level: int) -> int | None:
    """The size of one of this processor's data caches, where Linux tells. OpenCL reports only one level."""
    try:
        for cache in _CACHES.glob("index*"):
            is_data = (cache / "type").read_text().strip() != "Instruction"
            if is_data and int((cache / "level").read_text()) == level:
                return int((cache / "size").read_text().strip().removesuffix("K")) * 1024
    except (OSError, ValueError):
        pass
    return None


def _instruction_set(device: "cl.Device") -> str:
    lanes = device.native_vector_width_float  # Not the preferred width, which is 1 on Intel's runtime.
    if lanes >= 16:
        return "avx512"
    if lanes >= 8:
        return "avx2"
    words = f"{device.vendor} {device.name} {platform.machine()}"
    return "neon" if re.search(r"\barm|aarch64|cortex|neoverse|apple", words, re.IGNORECASE) else "sse"


def _nvidia(device: "cl.Device", known: Collection[str]) -> tuple[str, str]:
    major = _optional(device, "compute_capability_major_nv")
    minor = _optional(device, "compute_capability_minor_nv")
    if major:
        capability = 10 * major + (minor or 0)
    else:
        capability = next((sm for pattern, sm in _NVIDIA_PRODUCTS if re.search(pattern, device.name)), 0)
    older = [sm for name in known if name.startswith("sm_") and (sm := int(name[3:])) <= capability]
    return (f"sm_{capability}", f"sm_{max(older)}") if older else ("generic", "generic")


def _amd(device: "cl.Device", known: Collection[str]) -> tuple[str, str]:
    # AMD's drivers name the chip, as in "gfx906:sramecc+:xnack-". Mesa and macOS name the product.
    if chip := re.search(r"gfx(\d{1,2})[0-9a-f]{2}\b", device.name):
        name, generation = chip[0], int(chip[1])
        if name in known:
            return name, name
        if generation >= 10:
            return name, "gfx1100" if name in _LARGE_RDNA else "gfx1010" if name < "gfx1030" else "gfx1030"
        return name, "gfx942" if name >= "gfx940" else "gfx906"
    is_rdna = re.search(r"navi|(RX|Pro) W?[5679]\d{3}|Radeon [678]\d0M", device.name, re.IGNORECASE)
    name = "gfx1030" if is_rdna or _optional(device, "wavefront_width_amd") == 32 else "gfx906"
    return name, name


def _optional(device: "cl.Device", attribute: str) -> Any:
    """An answer that only some drivers have. The others raise, each in its own way."""
    try:
        return getattr(device, attribute)
    except Exception:
        return None
