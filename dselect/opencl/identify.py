"""Recognise a live OpenCL device from its driver's answers. Nothing else looks at vendors and names.

No real GPU has been identified: the names here come from vendors' lists and public reports.
"""

import platform
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from dselect.opencl.integers import ceil_div

if TYPE_CHECKING:
    import pyopencl as cl

T = TypeVar("T")

# CL_DEVICE_TYPE_*, spelled out so that planning by name never imports PyOpenCL.
_CPU, _GPU = 1 << 1, 1 << 2
_LOCAL_IS_GLOBAL = 2  # CL_GLOBAL, as an answer to CL_DEVICE_LOCAL_MEM_TYPE.

# RDNA chips with the larger register file: LLVM's "1_5xVGPRs" feature.
_LARGE_RDNA = ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201")

# The number in an NVIDIA product's name tells its generation where the driver does not (Mesa, clvk).
_NVIDIA_PRODUCTS = (
    (r"\bG?B[23]00\b", 100),
    (r"RTX 50[5-9]0|Blackwell", 120),
    (r"\bG?H[12]00\b", 90),
    (r"RTX 40[5-9]0|\bAda\b|\bL40?S?\b", 89),
    (r"\bA(100|30)\b", 80),
    (r"RTX (30[5-9]0|2050|A\d)|\bA(10|40)G?\b", 86),
    (r"RTX|GTX 16\d0|\bT\d", 75),
    (r"\bG?V100\b|TITAN V", 70),
    (r"GTX? 10\d0", 61),
)

# Mesa names many of AMD's chips by their code names.
_AMD_CODE_NAMES = (
    (r"navi1\d", "gfx1010"),
    (r"navi2\d|vangogh|rembrandt|raphael|mendocino|sienna|navy_|dimgrey|beige_|yellow_", "gfx1030"),
    (r"navi3[12]", "gfx1100"),
    (r"navi33|phoenix", "gfx1102"),
    (r"navi4\d", "gfx1200"),
    (r"arcturus|mi100", "gfx908"),
    (r"aldebaran|mi2[015]0", "gfx90a"),
)


class IntelCore(NamedTuple):
    """A sub-slice or Xe-core, which is what holds a work-group."""

    engines: int
    threads_per_engine: int
    local_kib: int


# From Intel's oneAPI GPU optimisation guide. What matches none is taken for Xe-LP.
_INTEL_CORES = (
    (r"GPU Max|Arc\b.*\b(B\d\d+|1[34]0V)\b", IntelCore(8, 8, 128)),  # Xe-HPC and Xe2
    (r"Arc\b|GPU Flex", IntelCore(16, 8, 128)),  # Xe-HPG
    (r"\bHD Graphics|UHD Graphics P?6\d\d|Iris(?!.*Xe)|Gen9", IntelCore(8, 7, 64)),  # Up to Gen11
)
XE_LP = IntelCore(16, 7, 128)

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


def compute_units(device: "cl.Device", architecture: str, family: str) -> int:
    """How many units hold work-groups. Drivers differ in what they count."""
    counted_per_unit = 1
    if architecture == "intel" and "Mesa" not in device.name:
        counted_per_unit = intel_core(device).engines
    elif family == "rdna" and not device.name.startswith("gfx"):  # Only AMD's own drivers count in pairs.
        counted_per_unit = 2
    return max(1, ceil_div(device.max_compute_units, counted_per_unit))


def intel_core(device: "cl.Device") -> IntelCore:
    return _first_match(_INTEL_CORES, device.name) or XE_LP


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
    # LLVM 14 knows no AMD processor with AVX-512, so PoCL 3.0 reports 16 lanes there and compiles for 8.
    is_old_llvm = "LLVM 14." in getattr(_optional(device, "platform"), "version", "")
    if lanes >= 16 and not (is_old_llvm and "AMD" in device.name and "avx512" not in device.name):
        return "avx512"
    if lanes >= 8:
        return "avx2"
    words = f"{device.vendor} {device.name} {platform.machine()}"
    return "neon" if re.search(r"\barm|aarch64|cortex|neoverse|apple", words, re.IGNORECASE) else "sse"


def _nvidia(device: "cl.Device", known: Collection[str]) -> tuple[str, str]:
    major = _optional(device, "compute_capability_major_nv")
    minor = _optional(device, "compute_capability_minor_nv")
    by_name = _first_match(_NVIDIA_PRODUCTS, device.name) or 0
    capability = 10 * major + (minor or 0) if major else by_name
    older = [sm for name in known if name.startswith("sm_") and (sm := int(name[3:])) <= capability]
    return (f"sm_{capability}", f"sm_{max(older)}") if older else ("generic", "generic")


def _amd(device: "cl.Device", known: Collection[str]) -> tuple[str, str]:
    # AMD's drivers name the chip, as in "gfx906:sramecc+:xnack-". Mesa adds it to the product's name, as
    # "gfx1103_r1" or by a code name. macOS names only the product.
    words = f"{device.name} {_first_match(_AMD_CODE_NAMES, device.name)}"
    if chip := re.search(r"gfx(\d{1,2})[0-9a-f]{2}(?![0-9a-f])", words):
        name, generation = chip[0], int(chip[1])
        if name in known:
            return name, name
        if generation >= 10:
            return name, "gfx1100" if name in _LARGE_RDNA else "gfx1010" if name < "gfx1030" else "gfx1030"
        return name, "gfx942" if name >= "gfx940" else "gfx906"
    is_rdna = re.search(r"\b(RX|Pro) W?[5679]\d{3}|Radeon [678]\d0M", device.name, re.IGNORECASE)
    name = "gfx1030" if is_rdna or _optional(device, "wavefront_width_amd") == 32 else "gfx906"
    return name, name


def _first_match(rows: Iterable[tuple[str, T]], name: str) -> T | None:
    return next((value for pattern, value in rows if re.search(pattern, name, re.IGNORECASE)), None)


def _optional(device: "cl.Device", attribute: str) -> Any:
    """An answer that only some drivers have. The others raise, each in its own way."""
    try:
        return getattr(device, attribute)
    except Exception:
        return None
