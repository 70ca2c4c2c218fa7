"""One product over several devices, when a policy's forecasts say that it will finish sooner."""

from dselect.gemm.split.submit import may_split, run

__all__ = ["may_split", "run"]
