"""Moved to `dselect.store.store`."""

from dselect.store.store import Store, Timing, read_configs

__all__ = ["Store", "Timing", "read_configs"]
