"""One module per architecture, each meeting `ArchSpec`."""

import importlib
from typing import cast

from dselect.gemm.config import ArchSpec, Hardware


def arch_for(hardware: Hardware) -> ArchSpec:
    return cast(ArchSpec, importlib.import_module(f"{__name__}.{hardware.family}"))
