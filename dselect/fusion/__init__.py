"""Fusion: a NumPy function is traced to a program, which runs in a kernel or on a panel in NumPy.

`tracer` records the function as a `graph`, `binding` turns that into a `program` and its captured values,
and `source` writes the program as OpenCL C.
"""

from dselect.fusion.graph import NotFusable
from dselect.fusion.program import IDENTITY, Fused
from dselect.fusion.tracer import trace

__all__ = ["IDENTITY", "Fused", "NotFusable", "trace"]
