"""A policy's phases, and what becomes of open policies at a fork and at interpreter exit."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  Its exit hook must be registered before ours, to run after it.
import enum
import gc
import os
import threading
import weakref
from collections.abc import Iterable
from typing import Protocol

from dselect.core import interrupts


class Phase(enum.Enum):
    """Each value completes an error message."""

    NEW = "has no resources yet: call initialize() first"
    OPEN = "already has its resources: initialize() may be called only once"
    CLOSING = "is being closed: make a new policy"
    CLOSED = "is closed: make a new policy"
    FORKED = "belongs to the parent of this forked process: make a new policy, or start processes with spawn"


OPEN = Phase.OPEN  # Looking up an enum member is slow enough to show in an empty task's round trip.


class Closable(Protocol):
    def has_work(self) -> bool: ...

    def finish_at_exit(self) -> None: ...

    def close_at_exit(self) -> None: ...

    def disown(self) -> None: ...


policies: weakref.WeakSet[Closable] = weakref.WeakSet()
exiting = False
_on_process_pools: weakref.WeakSet[Closable] = weakref.WeakSet()
_is_hooked_again = False
_register_early_exit_hook = getattr(threading, "_register_atexit", atexit.register)


def _finish_open_work(policies: Iterable[Closable] = policies) -> None:
    global exiting
    exiting = True
    if any(policy.has_work() for policy in list(policies)):
        gc.collect()  # A job that nothing refers to can never end, so its policy must not be waited for.
    for policy in list(policies):
        policy.finish_at_exit()


def finish_before_process_pools(policy: Closable) -> None:
    """Their module's exit hook is newer than ours if it was imported after dselect, and so runs first."""
    global _is_hooked_again
    _on_process_pools.add(policy)
    if not _is_hooked_again and not exiting:
        _is_hooked_again = True
        _register_early_exit_hook(lambda: _finish_open_work(_on_process_pools))


def _close_policies() -> None:
    for policy in list(policies):
        policy.close_at_exit()


def _disown_after_fork() -> None:
    interrupts.adopt_this_thread()
    for policy in policies:
        policy.disown()


# Executors stop taking work before `atexit` runs, so work is finished from the earlier hook that they use
# themselves. Policies close only afterwards, when no other thread can still be using them.
_register_early_exit_hook(_finish_open_work)
atexit.register(_close_policies)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
