"""One attempt at one task, as its back end sees it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager
from numbers import Real
from typing import TYPE_CHECKING, Any

from dselect.core.context import Scope, local
from dselect.core.failures import log
from dselect.core.interrupts import exposed, shielded

if TYPE_CHECKING:
    from dselect.core.dispatcher import Dispatcher
    from dselect.core.selection import Candidate, Request
    from dselect.core.submission import Submission


class Job(Scope):
    """One attempt at one task. The back end calls `run`, then `finish` or `fail`, once."""

    __slots__ = (
        "_abandoned", "_claim", "_handed_over", "_interrupt", "candidate", "dispatcher", "ended", "free_at",
        "queues", "request", "started_at", "submission", "submitted_at", "tried",
    )  # fmt: skip

    def __init__(
        self,
        dispatcher: Dispatcher,
        request: Request,
        candidate: Candidate,
        submission: Submission[Any],
        tried: tuple[Candidate, ...],
    ) -> None:
        Scope.__init__(self, candidate.resource, candidate.target, candidate.backend)
        self.dispatcher = dispatcher
        self.request = request
        self.candidate = candidate
        self.submission = submission
        self.tried = tried
        """Where earlier attempts failed."""
        self.submitted_at = self.started_at = self.free_at = candidate.backend.read_clock()
        self.ended = self._abandoned = self._handed_over = False
        self._interrupt: BaseException | None = None
        self.queues = candidate.backend.claims_jobs and not request.is_launcher
        """Whether it waits in this process, where it can still be cancelled."""
        self._claim = threading.Lock()
        """Starting and cancelling race to take this, and nobody gives it back."""

    def run(self) -> Any:
        """Call the launcher or the task's implementation, and return its value."""
        request, candidate = self.request, self.candidate
        outer = local.scope, local.parent
        self.started_at = candidate.backend.read_clock()
        try:
            local.scope, local.parent = self, self.submission
            if request.is_launcher:
                return request.task(self.resource, *request.args, **request.kwargs)
            implementation = request.task.implementations[candidate.kind]
            return candidate.backend.call_implementation(
                self.target, implementation, request.args, request.kwargs
            )
        except (KeyboardInterrupt, SystemExit) as interrupt:
            self._interrupt = interrupt if request.is_launcher else None
            raise
        finally:
            local.scope, local.parent = outer

    def finish(
        self,
        result: Any = None,
        seconds: float | None = None,
        *,
        transfer_seconds: float = 0.0,
        transfer_bytes: int = 0,
    ) -> None:
        """End with `result`. `seconds` is the run time; by default, the time since `run` was called."""
        if seconds is None:
            seconds = self.candidate.backend.read_clock() - self.started_at - self.transfer_seconds
        elif type(seconds) is not float:
            if not isinstance(seconds, Real):
                return self.fail(TypeError(f"{self._backend_name} gave seconds={seconds!r}: give a number"))
            seconds = float(seconds)
        self.transfer_seconds += transfer_seconds
        self.transfer_bytes += transfer_bytes
        if not shielded(self.dispatcher.settle, self, result, None, seconds):
            self._ended_twice()
        return None

    def fail(self, error: BaseException) -> None:
        """End with `error`, which lands on the submission unless the task is retried."""
        if not isinstance(error, BaseException):
            error = TypeError(f"{self._backend_name} failed a job with {error!r}: give an exception")
        if not shielded(
            self.dispatcher.settle, self, None, error, self.candidate.backend.read_clock() - self.started_at
        ):
            self._ended_twice()

    # The rest serves the core and the built-in back ends.

    @property
    def is_launcher(self) -> bool:
        return self.request.is_launcher

    @property
    def task(self) -> Any:
        return self.request.task

    @property
    def args(self) -> tuple[Any, ...]:
        return self.request.args

    @property
    def kwargs(self) -> dict[str, Any]:
        return self.request.kwargs

    @property
    def implementation(self) -> Callable[..., Any]:
        function: Callable[..., Any] = self.request.task.implementations[self.candidate.kind]
        return function

    def start(self) -> Submission[Any]:
        """Hand the job to its back end, once. Whatever happens, the job will end."""
        if not self._handed_over:
            next(self._hand_over())
            if self._interrupt is not None:
                raise self._interrupt
        return self.submission

    def _hand_over(self) -> Iterator[None]:
        # A generator's frame forgets its caller. A plain one would tie a launcher's traceback to every frame
        # above it, and so keep the arguments alive.
        try:
            self._handed_over = True
            if self.queues or self.claim():
                self.candidate.backend.submit(self.target, self)
        except BaseException as error:
            # A worker that has claimed the job ends it itself, however `submit` was interrupted.
            is_ours = self._claim.acquire(False) or not self.queues
            if is_ours and not self.abandon(error) and isinstance(error, Exception):
                log.error("%s.submit raised after its job had ended", self._backend_name, exc_info=error)
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
        yield

    def execute(self, turn: AbstractContextManager[Any] | None = None) -> None:
        """Run the task in this thread, holding `turn`, and end the job, unless it was cancelled first."""
        outer, local.serving = local.serving, (self.target, turn)
        try:
            with turn or threading.Lock():
                if not self.claim():
                    return
                result = exposed(self.run)
        except BaseException as error:
            self.fail(error)
        else:
            self.finish(result)
        finally:
            local.serving = outer

    def withdraw(self) -> bool:
        """Cancel the job if it has not begun."""
        return shielded(lambda: self._claim.acquire(False) and self.cancel())

    def cancel(self) -> bool:
        return shielded(self.dispatcher.settle, self, None, CancelledError(), 0.0, cancelled=True)

    def abandon(self, error: BaseException) -> bool:
        """Fail the job over the head of its back end, which may still report on it later."""
        self._abandoned = not self.ended
        return shielded(self.dispatcher.settle, self, None, error, 0.0)

    def unqueued_seconds(self) -> float:
        """The time since the job reached the front of a resource that serves in order."""
        return self.candidate.backend.read_clock() - max(self.started_at, self.free_at)

    def release(self) -> None:
        """Let go of the arguments: a back end or a traceback may keep the job for long after it ends."""
        self.request.job = None
        del self.request

    def claim(self) -> bool:
        """Claim the job for running. False if it was cancelled."""
        if not self._claim.acquire(False):
            return False
        self.submission._started = True
        return True

    @property
    def _backend_name(self) -> str:
        return type(self.candidate.backend).__name__

    def _ended_twice(self) -> None:
        if not self._abandoned:
            message = f"{self._backend_name} ended a job twice: call job.finish or job.fail exactly once"
            log.error(message)  # The caller is often a driver's thread, where an exception goes unseen.
            raise RuntimeError(message)
