"""The job that a back end gets: one attempt at a task, from its hand-over to its end."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager
from functools import partial
from numbers import Real
from typing import Any, Protocol

from dselect.core.agenda import Agenda
from dselect.core.context import Scope, local
from dselect.core.failures import drop_locals, log
from dselect.core.interrupts import exposed, shielded
from dselect.core.job import Job
from dselect.core.launchers import explain_mistake
from dselect.core.record import Record
from dselect.core.selection import Candidate


class AttemptOwner(Protocol):
    """What an attempt asks of its scheduler. Each is False if the attempt has ended."""

    def claim(self, attempt: Attempt) -> bool: ...

    def note_arrays(self, attempt: Attempt, have_arrived: bool) -> bool: ...

    def settle(
        self, attempt: Attempt, result: Any, error: BaseException | None, seconds: float, is_cancelled: bool
    ) -> bool: ...

    def settle_now(
        self, agenda: Agenda, attempt: Attempt, result: Any, error: BaseException | None, seconds: float,
        is_cancelled: bool,
    ) -> bool: ...  # fmt: skip

    def locked(self, function: Callable[..., bool], *args: Any) -> bool: ...

    def withdraw(self, attempt: Attempt) -> bool: ...

    def refuse(self, attempt: Attempt, reason: str) -> bool: ...


class Attempt(Job):
    __slots__ = (
        "_inline", "_interrupt", "_owner", "_ran_on", "candidate", "has_arrays", "is_abandoned",
        "is_bringing", "is_claimed", "record",
    )  # fmt: skip

    record: Record

    def __init__(self, owner: AttemptOwner, record: Record, candidate: Candidate) -> None:
        Scope.__init__(self, candidate.resource, candidate.target, candidate.backend)
        self._owner = owner
        self.candidate = candidate
        self.started_at = record.placed_at
        self.ended = self.is_claimed = self.is_abandoned = False
        self.has_arrays = record.arrays is None
        """Whether its arguments are in the resource's memory."""
        self.is_bringing = not self.has_arrays
        """Whether a thread is asking for them now. Until it has, the task cannot go elsewhere."""
        self._interrupt: BaseException | None = None
        self._inline: tuple[int, Agenda] | None = None
        """The thread that is inside the back end's `submit` with it, and that one's agenda."""
        self._ran_on = 0
        """The thread that has called `run` or `call`, and so is one of the resource's workers."""
        self.bind(record)

    def bind(self, record: Record) -> None:
        self.record = record
        self.task = task = record.task
        self.is_launcher = record.is_launcher
        self.arrays = record.arrays
        call = record if record.arrays is None or not self.has_arrays else record.arrays
        self.args, self.kwargs = call.args, call.kwargs
        self.context = record.context
        if record.is_launcher:
            self.implementation = task
        elif record.variant is None:
            self.implementation = task.implementations[self.candidate.kind]
        else:
            self.implementation = task.variants[self.candidate.kind][record.variant]

    def end(self) -> None:
        """Let go of the call: a back end or a traceback may keep the job for long after it ends."""
        self.ended = True
        self.task = self.arrays = None
        self.args, self.kwargs, self.implementation = (), {}, _do_nothing
        del self.record, self.context

    # Handing over.

    def start(self, agenda: Agenda) -> None:
        """Bring the arrays, if there are any, and then give the job to its back end."""
        if not agenda.may_hand_over:
            threading.Thread(target=Agenda([self.start]).run, name="dselect-handover").start()
            return
        if not self.has_arrays and not self._bring():
            return
        # If the back end ends it on the spot, what follows joins this agenda instead of deepening the stack.
        self._inline = threading.get_ident(), agenda
        try:
            next(self._submit())
        finally:
            self._inline = None

    def launch(self) -> None:
        """Call a launcher on its caller's thread. Whatever happens, the job will end."""
        if self.claim():
            next(self._submit())
        if self._interrupt is not None:
            raise self._interrupt

    def _bring(self) -> bool:
        arrays, record = self.arrays, getattr(self, "record", None)
        if arrays is None or record is None:
            return False
        try:
            have_arrived = arrays.bring(
                self.candidate.memory, self.target, self._after_bringing, can_wait=not record.is_nested
            )
        except Exception as error:
            self.abandon(error)
            return False
        if self._owner.note_arrays(self, have_arrived):
            return have_arrived
        if record.has_ended:
            arrays.release()  # It was cancelled before `bring` had anything to undo.
        return False

    def _after_bringing(self, error: BaseException | None) -> None:
        if error is not None:
            self.abandon(error)
        elif self._owner.note_arrays(self, True):
            Agenda([self.start]).run()

    def _submit(self) -> Iterator[None]:
        # A generator's frame forgets its caller. A plain one would tie a launcher's traceback to every frame
        # above it, and so keep the arguments alive.
        only_queues = self.backend.claims_jobs and not self.is_launcher
        try:
            if only_queues:
                self.backend.submit(self.target, self)
            elif not self.ended:
                exposed(self.backend.submit, self.target, self)
        except BaseException as error:
            # A worker that has claimed the job ends it itself, even if `submit` is interrupted.
            is_ours = isinstance(error, Exception) or not (only_queues and self.is_claimed)
            if is_ours and not self.abandon(error) and isinstance(error, Exception) and not self.is_abandoned:
                log.error("%s.submit raised after its job had ended", self._backend_name, exc_info=error)
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
        yield

    # The interface of `Job`.

    def claim(self) -> bool:
        return not self.ended and (self.is_claimed or self._owner.claim(self))

    def run(self) -> Any:
        return self.call(self._invoke)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if local.scope is self:
            return function(*args, **kwargs)
        if not self.claim():
            return None
        candidate, outer = self.candidate, local.serving
        try:
            if candidate.can_take_back and not (self.is_launcher or (outer and outer[0] is candidate.target)):
                local.serving, self._ran_on = (candidate.target, None), threading.get_ident()
            return self._run_as_task(partial(function, *args, **kwargs) if args or kwargs else function)
        finally:
            local.serving = outer

    def execute(self, turn: AbstractContextManager[Any] | None = None) -> None:
        outer, local.serving = local.serving, (self.candidate.target, turn)
        try:
            with turn or threading.Lock():
                if not self.claim():
                    return
                if not self.has_arrays and self.arrays is not None:
                    self.arrays.bring_now(self.candidate.memory, self.target)
                    self.args, self.kwargs = self.arrays.args, self.arrays.kwargs
                results = [exposed(self._run_as_task, self._invoke)]
        except BaseException as error:
            self.fail(error)
        else:
            self.finish(results.pop())  # A variable would keep a device's array allocated past its eviction.
        finally:
            local.serving = outer

    def finish(
        self,
        result: Any = None,
        seconds: float | None = None,
        *,
        transfer_seconds: float = 0.0,
        transfer_bytes: int = 0,
    ) -> None:
        if seconds is None:
            seconds = self.candidate.read_clock() - self.started_at - self.transfer_seconds
        elif type(seconds) is not float:
            if not isinstance(seconds, Real):
                return self.fail(TypeError(f"{self._backend_name} gave seconds={seconds!r}: give a number"))
            seconds = float(seconds)
        self.transfer_seconds += transfer_seconds
        self.transfer_bytes += transfer_bytes
        if (arrays := self.arrays) is not None:
            try:
                result = arrays.keep(result, self.candidate.name)
            except Exception as error:
                return self.fail(error)
        if not self._settle(result, None, seconds):
            self._ended_twice()
        return None

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, BaseException):
            error = TypeError(f"{self._backend_name} failed a job with {error!r}: give an exception")
        if not self._settle(None, error, self.candidate.read_clock() - self.started_at):
            self._ended_twice()

    def cancel(self) -> bool:
        return self._settle(None, CancelledError(), 0.0, is_cancelled=True)

    def withdraw(self) -> bool:
        return self._owner.withdraw(self)

    def abandon(self, error: BaseException) -> bool:
        self.is_abandoned |= not self.ended
        return self._settle(None, error, 0.0)

    def refuse(self, reason: str) -> None:
        if not self._owner.refuse(self, reason):
            self._ended_twice()

    def unqueued_seconds(self) -> float:
        free_at = self.started_at if self.ended else self.record.free_at
        return self.candidate.read_clock() - max(self.started_at, free_at)

    # Running and ending.

    def _run_as_task(self, function: Callable[[], Any]) -> Any:
        outer = local.scope, local.parent
        self.started_at = self.candidate.read_clock()
        try:
            local.scope, local.parent = self, self.record.submission
            return function() if self.is_launcher else self.context.copy().run(function)
        finally:
            local.scope, local.parent = outer

    def _invoke(self) -> Any:
        if self.is_launcher:
            return self._invoke_launcher()
        backend, states = self.backend, self.record.caller_states
        if states is None or (manager_for := states.get(id(backend))) is None:
            return backend.call_implementation(self.target, self.implementation, self.args, self.kwargs)
        with manager_for(self.target):
            return backend.call_implementation(self.target, self.implementation, self.args, self.kwargs)

    def _invoke_launcher(self) -> Any:
        try:
            return self.implementation(self.resource, *self.args, **self.kwargs)
        except (KeyboardInterrupt, SystemExit) as interrupt:
            self._interrupt = interrupt
            raise
        except Exception as error:
            explain_mistake(self.implementation, self.resource, error)
            raise

    def _settle(
        self, result: Any, error: BaseException | None, seconds: float, is_cancelled: bool = False
    ) -> bool:
        if error is not None and isinstance(error, Exception):
            drop_locals(error)
        owner, inline, thread = self._owner, self._inline, threading.get_ident()
        if inline is not None and inline[0] == thread:
            return shielded(
                owner.locked, owner.settle_now, inline[1], self, result, error, seconds, is_cancelled
            )
        if self._ran_on != thread:
            return owner.settle(self, result, error, seconds, is_cancelled)
        outer = local.serving
        try:
            local.serving = self.candidate.target, None  # Done-callbacks hold up this worker too.
            return owner.settle(self, result, error, seconds, is_cancelled)
        finally:
            local.serving = outer

    @property
    def _backend_name(self) -> str:
        return type(self.backend).__name__

    def _ended_twice(self) -> None:
        if not self.is_abandoned:
            message = f"{self._backend_name} ended a job twice: call job.finish or job.fail exactly once"
            log.error(message)  # The caller is often a driver's thread, where an exception goes unseen.
            raise RuntimeError(message)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
