"""The policy behind `matmul` when it is given none, and how products that suit NumPy avoid its cost."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from dselect import lifecycle
from dselect.backends.discovery import discover
from dselect.backends.executor import HostExecutor
from dselect.gemm import cost, host
from dselect.gemm.call import Call
from dselect.gemm.task import gemm
from dselect.policies.earliest_finish import EarliestFinishPolicy

T = TypeVar("T")

# Asking the policy costs a tenth of a millisecond or two. While it keeps choosing NumPy for a key it is
# asked less and less often, down to once in this long, which still lets it see that things have changed.
LONGEST_LEASE_SECONDS = 0.05
# It is asked this many times in a row before the first lease, to give it room to try the other devices.
CHOICES_BEFORE_LEASE = 4
MAX_LEASES = 4096  # the oldest goes first, and its key merely asks the policy again


class CallersThread(HostExecutor):
    """The CPU, which runs a task on the spot for a caller who would only sit and wait for it."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting = threading.local()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if not getattr(self.waiting, "here", False):
            return super().submit(fn, *args, **kwargs)  # one panel of several, or a retry
        future: Future[T] = Future()
        future.set_result(fn(*args, **kwargs))
        return future


@dataclass(slots=True)
class Lease:
    """Races between threads may miscount it, which at worst asks the policy early or late."""

    numpy_choices: int = 0
    calls_left: int = 0


class DefaultPolicy:
    def __init__(self) -> None:
        resources = discover()
        self._cpu = CallersThread()
        self._leases: dict[Hashable, Lease] = {}
        self._leases_lock = threading.Lock()
        self.policy = EarliestFinishPolicy(
            {name: self._cpu if isinstance(each, HostExecutor) else each for name, each in resources.items()}
        )

    def run(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = cost.key(call)
        lease = self._leases.get(key) or self._new_lease(key)
        if lease.calls_left > 0:
            lease.calls_left -= 1
            return host.run(call)

        started = time.perf_counter()
        self._cpu.waiting.here = True
        try:
            submission = self.policy.submit(gemm, *args, **kwargs)
        finally:
            self._cpu.waiting.here = False
        result = submission.result()
        if submission.resource is not self._cpu:
            lease.numpy_choices //= 2
        elif (extra_choices := lease.numpy_choices + 1 - CHOICES_BEFORE_LEASE) <= 0:
            lease.numpy_choices += 1
        else:
            longest = int(LONGEST_LEASE_SECONDS / (time.perf_counter() - started))
            lease.calls_left = min(4**extra_choices, longest)
            lease.numpy_choices += lease.calls_left < longest
        return result

    def _new_lease(self, key: Hashable) -> Lease:
        with self._leases_lock:
            if len(self._leases) >= MAX_LEASES:
                del self._leases[next(iter(self._leases))]
            return self._leases.setdefault(key, Lease())


_lock = threading.Lock()
_default: DefaultPolicy | None = None
_forked = False


def default_policy() -> DefaultPolicy | None:
    """The process's own, made on first need. None where drivers are unsafe: after a fork, and at exit."""
    global _default
    if _forked or lifecycle.exiting:
        return None
    if _default is None:
        with _lock:
            _default = _default or DefaultPolicy()
    return _default


def _after_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
