"""One module per architecture, each meeting `ArchSpec`."""

from dselect.gemm.arch import blackwell, cdna, cpu, generic, mobile, nvidia, rdna
from dselect.gemm.config import ArchSpec
from dselect.opencl.limits import Hardware

FAMILIES: dict[str, ArchSpec] = {
    "blackwell": blackwell,
    "cdna": cdna,
    "cpu": cpu,
    "generic": generic,
    "mobile": mobile,
    "nvidia": nvidia,
    "rdna": rdna,
}


def arch_for(hardware: Hardware) -> ArchSpec:
    """The architecture that plans for this hardware. A family that a user made up gets the generic one."""
    return FAMILIES.get(hardware.family, generic)
