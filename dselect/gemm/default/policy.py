"""The one policy per process that stands behind `matmul`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from dselect.backends.discovery import discover
from dselect.backends.executor import HostExecutor
from dselect.core import lifecycle
from dselect.core.selection import Candidate, Outcome, Report, Request
from dselect.gemm.call import cost
from dselect.gemm.call.arguments import Call
from dselect.gemm.default.crowding import Crowding
from dselect.gemm.split import submit as split
from dselect.gemm.task import gemm
from dselect.policies.earliest_finish import EarliestFinishPolicy

T = TypeVar("T")

# What a caller pays for a run on a device beyond its run time: the policy, and two threads woken.
HAND_OFF_SECONDS = 0.0004
# A product that suits the kernel runs there this long before NumPy is tried. By then the trial, and the
# slow runs that follow it, cost a few percent.
HEAD_START_SECONDS = 1.0
MAX_HEAD_STARTS = 64  # or a program whose shapes never repeat would never measure NumPy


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


class DefaultPolicy(EarliestFinishPolicy):
    """Earliest finish, allowing for what a caller who waits for one product at a time really pays."""

    def __init__(self, resources: Mapping[str, Any]) -> None:
        self._cpu = CallersThread()
        self._crowding = Crowding()
        self._head_starts: dict[Hashable, float] = {}  # seconds left, by key
        super().__init__(
            {name: self._cpu if isinstance(each, HostExecutor) else each for name, each in resources.items()}
        )
        self._host_silicon = next((c.silicon for c in self.candidates if c.resource is self._cpu), None)
        self.has_other_processor = any(c.silicon != self._host_silicon for c in self.candidates)

    def multiply(self, call: Call) -> tuple[Any, bool]:
        """The result of the call, and whether NumPy alone computed it."""
        if split.may_split(self, call):
            result, resources = split.run(self, call)
            return result, all(resource is self._cpu for resource in resources)
        if len(self._head_starts) < MAX_HEAD_STARTS and cost.suits_kernel(call):
            self._head_starts.setdefault(cost.key(call), HEAD_START_SECONDS)
        args, kwargs = call.arguments()
        try:
            self._cpu.waiting.here = True
            submission = self.submit(gemm, *args, **kwargs)
        finally:
            self._cpu.waiting.here = False
        return submission.result(), submission.resource is self._cpu

    def try_select_impl(self, request: Request) -> Candidate | None:
        if self._head_starts.get(request.key, 0.0) > 0:
            devices = [each for each in request.candidates if each.resource is not self._cpu]
            request.candidates = devices or request.candidates
        return super().try_select_impl(request)

    def report_impl(self, report: Outcome) -> None:
        if report.kind is Report.COMPLETION and report.seconds is not None:
            if report.request.key in self._head_starts:
                # At most a tenth of it, since the run may have waited for a build.
                self._head_starts[report.request.key] -= min(report.seconds, HEAD_START_SECONDS / 10)
            report = report._replace(seconds=self._fair_seconds(report, report.seconds))
        super().report_impl(report)

    def _fair_seconds(self, report: Outcome, seconds: float) -> float:
        """What the run would have cost its caller, had it not just followed its rival on the same cores."""
        request, is_numpy = report.request, report.candidate.resource is self._cpu
        if report.candidate.silicon == self._host_silicon:
            assert isinstance(request.work, tuple)
            if is_numpy == cost.Work(*request.work).suits_numpy:
                seconds -= self._crowding.lost_seconds(request.key, seconds, report.ended_at)
            else:
                self._crowding.note_rival(request.key, report.ended_at)
        return seconds if is_numpy else seconds + HAND_OFF_SECONDS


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


def _after_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
