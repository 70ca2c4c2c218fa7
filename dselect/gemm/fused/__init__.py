"""Fused epilogues: a NumPy function is traced to a program, which runs in a kernel or on a panel in NumPy."""

from dselect.gemm.fused.expression import NotFusable
from dselect.gemm.fused.program import IDENTITY, Fused
from dselect.gemm.fused.tracer import trace

__all__ = ["IDENTITY", "Fused", "NotFusable", "trace"]
