"""PyOpenCL's command queues as resources, and the discovery of the devices behind them."""

from dselect.backends.opencl.backend import OpenCLBackend, device_identity

__all__ = ["OpenCLBackend", "device_identity"]
