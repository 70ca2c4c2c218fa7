"""Names for processors that the back ends agree on, whichever library each reaches them through."""

import os
import platform
from collections.abc import Hashable
from functools import cache


def card(pci_domain: int, pci_bus: int) -> Hashable:
    """The `silicon` of the graphics card at this address."""
    return "pci", pci_domain, pci_bus


@cache
def processor_name() -> str:
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
            model = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        model = platform.processor() or platform.machine()
    return f"{model} ({os.cpu_count()} cores)"
