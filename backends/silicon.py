"""The name of a graphics card that back ends agree on, whichever library each reaches it through."""

from collections.abc import Hashable


def card(pci_domain: int, pci_bus: int) -> Hashable:
    return "pci", pci_domain, pci_bus
