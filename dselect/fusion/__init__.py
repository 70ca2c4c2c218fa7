"""Fused epilogues: a NumPy function is traced to a program, which runs in a kernel or on a panel in NumPy."""

from dselect.fusion.expression import NotFusable
from dselect.fusion.program import IDENTITY, Fused
from dselect.fusion.tracer import trace

__all__ = ["IDENTITY", "Fused", "NotFusable", "trace"]
