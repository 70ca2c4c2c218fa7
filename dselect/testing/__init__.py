"""For authors of policies and back ends."""

from dselect.testing.simulation import SimulatedDevice, Simulator

__all__ = ["SimulatedDevice", "Simulator"]
