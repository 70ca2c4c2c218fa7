"""A record of where and when tasks ran, for Perfetto or a browser."""

from dselect.tracing.trace import Trace

__all__ = ["Trace"]
