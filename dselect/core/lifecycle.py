"""A policy's states, and what becomes of open policies at a fork and at interpreter exit."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  Its exit hook must be registered before ours, to run after it.
import enum
import gc
import os
import threading
import weakref
from typing import TYPE_CHECKING

from dselect.core import interrupts

if TYPE_CHECKING:
    from dselect.core.dispatcher import Dispatcher


class State(enum.Enum):
    """Each value completes an error message."""

    NEW = "has no resources yet: call initialize() first"
    OPEN = "already has its resources: initialize() may be called only once"
    CLOSING = "is being closed: make a new policy"
    CLOSED = "is closed: make a new policy"
    FORKED = "belongs to the parent of this forked process: make a new policy, or start processes with spawn"


dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
exiting = False


def _finish_open_work() -> None:
    global exiting
    exiting = True
    if any(dispatcher.open for dispatcher in list(dispatchers)):
        gc.collect()  # A job that nothing refers to can never end, so its policy must not be waited for.
    for dispatcher in list(dispatchers):
        if dispatcher.state is State.OPEN:
            dispatcher.drain()


def _close_policies() -> None:
    for dispatcher in list(dispatchers):
        if dispatcher.state is State.OPEN:
            dispatcher.policy.close()
        elif dispatcher.state is State.CLOSING:  # Left by Ctrl-C, so its work is not waited for.
            dispatcher.release()


def _disown_after_fork() -> None:
    interrupts.adopt_this_thread()
    for dispatcher in dispatchers:
        dispatcher.state = State.FORKED
        dispatcher.lock = threading.RLock()  # Its holder may not have come along.
        for submission in dispatcher.open:
            if not submission.done():
                submission._disown(RuntimeError(f"this submission's policy {State.FORKED.value}"))
        for failure in dispatcher.failures.take():
            failure.mark_read()  # They are the parent's to report.


# Executors stop taking work before `atexit` runs, so work is finished from the earlier hook that they use
# themselves. Policies close only afterwards, when no other thread can still be using them.
getattr(threading, "_register_atexit", atexit.register)(_finish_open_work)
atexit.register(_close_policies)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
