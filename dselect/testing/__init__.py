"""For authors of policies and back ends."""

from dselect.testing.conformance_backend import check_backend
from dselect.testing.conformance_policy import check_policy
from dselect.testing.simulated_memory import SimulatedMemory
from dselect.testing.simulation import SimulatedDevice, Simulator

__all__ = ["SimulatedDevice", "SimulatedMemory", "Simulator", "check_backend", "check_policy"]
