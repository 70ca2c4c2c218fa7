"""The policy behind `matmul` when it is given none, and how products that suit NumPy avoid its cost."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from dselect import lifecycle
from dselect.backends.discovery import discover
from dselect.backends.executor import HostExecutor
from dselect.gemm import cost, host, split
from dselect.gemm.call import Call
from dselect.gemm.task import gemm
from dselect.gemm.views import Array
from dselect.policies.earliest_finish import EarliestFinishPolicy
from dselect.selection import Outcome, Report

T = TypeVar("T")

# Asking the policy costs up to 0.3 ms, with cold caches. While it keeps choosing NumPy for a key it is
# asked less and less often, down to once in this long, which still lets it see that things have changed.
LONGEST_LEASE_SECONDS = 0.2
FIRST_LEASE_CALLS = 8
LEASE_GROWTH = 4
# On a CPU the kernel wins a plain product by little, and a first try may spend over a second on a build. If
# the policy saw no promise in it at first, that try waits until it would cost a few percent of the time.
BUILD_LEASE_SECONDS = 60.0
# It must choose NumPy this many times in a row before a lease, which gives it room to try the other devices.
CHOICES_BEFORE_LEASE = {True: 2, False: 4}  # by whether the product suits NumPy
MAX_HISTORIES = 4096  # the oldest goes first, and its key merely asks the policy again

# What a caller pays for a run on a device beyond its run time: the policy, and two threads woken.
HAND_OFF_SECONDS = 0.0004
# OpenBLAS's threads spin for this long after a call, and are slow to spread out again once they have slept.
SETTLING_SECONDS = 0.12
# The share of a run's time that it loses meanwhile, with three busy threads on two cores, and a margin.
CROWDING_LOSS = 0.45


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
class _History:
    """Of one key. Threads may race on it, which at worst asks the policy early or late."""

    suits_numpy: bool  # as far as is known before measuring: plain, and in full precision
    may_need_build: bool = True  # it has not run on a device, nor waited long enough to afford that
    numpy_choices: int = 0  # in a row
    leased_calls: int = 0  # left of the current lease
    next_lease_calls: int = FIRST_LEASE_CALLS
    rival_ended_at: float = -math.inf  # when the side that is not expected to win last ran it


class DefaultPolicy(EarliestFinishPolicy):
    """Earliest finish, allowing for what a caller who waits for one product at a time really pays."""

    def __init__(self, resources: Mapping[str, Any]) -> None:
        self._cpu = CallersThread()
        self._histories: dict[Hashable, _History] = {}
        self._histories_lock = threading.Lock()
        super().__init__(
            {name: self._cpu if isinstance(each, HostExecutor) else each for name, each in resources.items()}
        )
        self._host_silicon = next((c.silicon for c in self.candidates if c.resource is self._cpu), None)
        self._is_one_processor = all(c.silicon == self._host_silicon for c in self.candidates)

    def run(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of `gemm(*args, **kwargs)`, of which `call` is the parsed form."""
        key = cost.key(call)
        history = self._histories.get(key) or self._new_history(key, call)
        if history.leased_calls > 0:
            history.leased_calls -= 1
            return host.run(call)

        started = time.perf_counter()
        result, resources = (
            split.run(self, call) if split.may_split(self, call) else self._run_whole(args, kwargs)
        )
        if any(resource is not self._cpu for resource in resources):
            history.numpy_choices, history.may_need_build = 0, False
        else:
            history.numpy_choices += 1
            if history.numpy_choices >= CHOICES_BEFORE_LEASE[history.suits_numpy]:
                self._grant_lease(history, call, time.perf_counter() - started)
        return result

    def _grant_lease(self, history: _History, call: Call, call_seconds: float) -> None:
        if history.may_need_build and history.suits_numpy and self._is_one_processor:
            history.leased_calls, history.may_need_build = int(BUILD_LEASE_SECONDS / call_seconds), False
        else:
            history.leased_calls = min(history.next_lease_calls, int(LONGEST_LEASE_SECONDS / call_seconds))
        history.next_lease_calls = max(LEASE_GROWTH * history.leased_calls, FIRST_LEASE_CALLS)
        if history.suits_numpy and call.is_plain:
            self._remember(_plain_key(call.a, call.b), history)

    def _run_whole(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        try:
            self._cpu.waiting.here = True
            submission = self.submit(gemm, *args, **kwargs)
        finally:
            self._cpu.waiting.here = False
        return submission.result(), [submission.resource]

    def report_impl(self, report: Outcome) -> None:
        if report.kind is Report.COMPLETION and report.seconds is not None:
            report = report._replace(seconds=self._fair_seconds(report, report.seconds))
        super().report_impl(report)

    def _fair_seconds(self, report: Outcome, seconds: float) -> float:
        """What the run would have cost its caller, had it not just followed its rival on the same cores.

        Without this, whichever of NumPy and a CPU kernel ran a key first would keep it for ever. Only the
        expected winner gets the benefit of the doubt, and only until its true times are in.
        """
        is_numpy = report.candidate.resource is self._cpu
        history = self._histories.get(report.request.key)
        if history is not None and report.candidate.silicon == self._host_silicon:
            if is_numpy != history.suits_numpy:
                history.rival_ended_at = report.ended_at
            else:
                crowded_seconds = history.rival_ended_at + SETTLING_SECONDS - (report.ended_at - seconds)
                seconds -= CROWDING_LOSS * min(seconds, max(crowded_seconds, 0.0))
        return seconds if is_numpy else seconds + HAND_OFF_SECONDS

    def _new_history(self, key: Hashable, call: Call) -> _History:
        suits_numpy = call.is_dense and call.epilogue is None and call.dtype.char != "e"
        return self._remember(key, _History(suits_numpy))

    def _remember(self, key: Hashable, history: _History) -> _History:
        with self._histories_lock:
            self._histories[key] = history
            if len(self._histories) > MAX_HISTORIES:
                del self._histories[next(iter(self._histories))]
        return history


def _plain_key(a: Array, b: Array) -> Hashable:
    return a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype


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
            _default = _default or DefaultPolicy(discover())
    return _default


def take_plain_lease(a: Any, b: Any) -> bool:
    """Whether `numpy.matmul(a, b)` may run at once, unchecked.

    A large product leaves the caches cold, and then even parsing the next call takes 0.1 ms.
    """
    if _default is None or type(a) is not np.ndarray or type(b) is not np.ndarray:
        return False
    history = _default._histories.get(_plain_key(a, b))
    if history is None or history.leased_calls <= 0:
        return False
    history.leased_calls -= 1
    return True


def _after_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
