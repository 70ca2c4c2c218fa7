"""The OpenCL C of matrix products."""

import functools

from dselect.opencl import source
from dselect.opencl.source import defines

__all__ = ["defines", "read"]

read = functools.partial(source.read, __name__)
