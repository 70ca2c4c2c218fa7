"""Calls to one Dask worker that always end, whatever becomes of the worker."""

import asyncio
import concurrent.futures
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import distributed

from dselect.backends.dask import worker as dask_worker
from dselect.backends.dask.pickling import Pickled
from dselect.backends.dask.worker import Destination, DeviceInfo, Reply, WorkerInfo
from dselect.core.errors import DeviceError

# Dask keeps a task for a worker that has gone until one with that address appears, so we have to ask.
POLL_SECONDS = 0.25
# As long as Dask itself waits for a connection.
ANSWER_SECONDS = 30.0
# A larger call is sent ahead as data, since the scheduler would hold on to it as part of the task.
MAX_INLINE_BYTES = 2**20
# The client sends its messages in batches, 10 ms apart. Dropping each call's futures at once would use up the
# batch that the next call could have gone in, so they are dropped together, this often.
DROP_SECONDS = 0.1

_log = logging.getLogger("dselect.dask")


@dataclass(eq=False)
class _Lifetime:
    """A worker process, from when it was found until it is lost."""

    worker: WorkerInfo
    heard_from_at: float = field(default_factory=time.monotonic)
    is_lost: bool = False


class Connection:
    """The way to one worker, and to its successor if it is restarted. The methods block."""

    def __init__(self, client: distributed.Client, worker: WorkerInfo, addresses: Iterable[str]) -> None:
        self.client = client
        self._lifetime = _Lifetime(worker)
        self._generation = client.generation  # It counts `client.restart()`.
        self._other_addresses = set(addresses) - {worker.address}
        self._reconnecting = threading.Lock()
        self._spent: list[distributed.Future] = []

    @property
    def worker(self) -> WorkerInfo:
        return self._lifetime.worker

    def serve(self, device: DeviceInfo, call: Pickled, arrays: list[distributed.Future]) -> Reply:
        """Run a call there. Its own errors come back in the reply, so whatever is raised is the cluster's."""
        lifetime = self._current_lifetime()
        with self._faults(lifetime):
            future = self.client.submit(
                dask_worker.serve,
                Destination(lifetime.worker.id, device.name, self.client.id),
                call if call.nbytes <= MAX_INLINE_BYTES else self.scatter(call),
                *arrays,
                workers=[lifetime.worker.address],
                pure=False,
                # An OpenCL task gives its thread back at once, so it may go ahead of those for the CPU.
                priority=int(device.kind == "opencl"),
            )
            try:
                reply: Reply | None = self._wait(lifetime, future.result)
            except BaseException:
                future.release()
                raise
        self._drop_soon([future, *arrays])
        if reply is None:
            raise self._lose(lifetime, "was restarted")
        return reply

    def scatter(self, pickled: Pickled) -> distributed.Future:
        lifetime = self._current_lifetime()
        there = [lifetime.worker.address]
        with self._faults(lifetime):
            return self._wait(lifetime, lambda: self.client.scatter([pickled], workers=there, hash=False))[0]

    def fetch(self, future: distributed.Future) -> distributed.Future:
        """Have the worker make a copy of its own. This is no task, which would wait for a free thread."""
        lifetime = self._current_lifetime()
        there = [lifetime.worker.address]
        [key] = self._wait(
            lifetime, lambda: self.client.run(dask_worker.fetch, future.key, self.client.id, workers=there)
        ).values()
        return self.claim(key)

    def claim(self, key: str) -> distributed.Future:
        """The worker has told the scheduler that our client wants this key."""
        return distributed.Future(key, self.client, state="memory")

    def result_of(self, future: distributed.Future) -> Any:
        return self._wait(self._current_lifetime(), future.result)

    def read(self, future: distributed.Future) -> Any:
        """Data from whichever worker has it now, since one that retires hands its data on."""
        # A copy of the lifetime, as the outcome says nothing of this worker.
        return self._wait(replace(self._lifetime), future.result, lambda: future.status == "finished")

    def _drop_soon(self, futures: list[distributed.Future]) -> None:
        loop = self.client.loop.asyncio_loop

        def add() -> None:
            if not self._spent:
                loop.call_later(DROP_SECONDS, self._spent.clear)
            self._spent += futures

        with suppress(RuntimeError):  # The client has just closed its loop.
            loop.call_soon_threadsafe(add)

    @contextmanager
    def _faults(self, lifetime: _Lifetime) -> Iterator[None]:
        try:
            yield
        except DeviceError:
            raise
        except Exception as error:
            raise self._lose(lifetime, f"failed ({type(error).__name__}: {error})") from error

    def _wait(
        self,
        lifetime: _Lifetime,
        start: Callable[[], Awaitable[Any]],
        outlives_worker: Callable[[], bool] = lambda: False,
    ) -> Any:
        """Make a blocking call of Dask's on its event loop, where it can be given up."""

        async def call() -> Any:
            return await start()

        self._check_client(lifetime)
        pending = asyncio.run_coroutine_threadsafe(call(), self.client.loop.asyncio_loop)
        try:
            while not (pending.cancelled() or concurrent.futures.wait([pending], POLL_SECONDS).done):
                if self._has_left(lifetime) and not outlives_worker():
                    raise self._lose(lifetime, "has left the cluster")
            lifetime.heard_from_at = time.monotonic()
            return pending.result()
        except (concurrent.futures.CancelledError, asyncio.CancelledError) as error:
            raise self._lose(lifetime, f"lost the task or its data ({error})") from None
        finally:
            pending.cancel()

    def _current_lifetime(self) -> _Lifetime:
        """A worker that was restarted while it had nothing to do must not cost the next task its run."""
        with self._reconnecting:
            lifetime, generation = self._lifetime, self.client.generation
            was_idle = time.monotonic() - lifetime.heard_from_at > POLL_SECONDS
            if lifetime.is_lost or generation != self._generation or (was_idle and self._has_left(lifetime)):
                self._lifetime, self._generation = _Lifetime(self._find_successor(lifetime)), generation
                _log.info("Dask worker %r is back, at %s", self.worker.name, self.worker.address)
            return self._lifetime

    def _find_successor(self, lost: _Lifetime) -> WorkerInfo:
        if new_addresses := list(self._ask(lost, self.client.nthreads).keys() - self._other_addresses):
            answers: dict[str, WorkerInfo] = self._ask(
                lost, self.client.run, dask_worker.identify, workers=new_addresses, on_error="ignore"
            )
            for worker in answers.values():
                if worker.succeeds(lost.worker):
                    return worker
                self._other_addresses.add(worker.address)
        raise self._lose(lost, "has left the cluster")

    def _has_left(self, lifetime: _Lifetime) -> bool:
        return not self._ask(lifetime, self.client.nthreads, [lifetime.worker.address])

    def _ask(self, lifetime: _Lifetime, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._check_client(lifetime)
        try:
            return method(*args, callback_timeout=ANSWER_SECONDS, **kwargs)
        except (Exception, asyncio.CancelledError) as error:
            raise self._lose(lifetime, f"cannot be reached ({type(error).__name__}: {error})") from error

    def _check_client(self, lifetime: _Lifetime) -> None:
        if self.client.status != "running":
            raise self._lose(lifetime, f"cannot be reached, because its client is {self.client.status}")

    def _lose(self, lifetime: _Lifetime, what_happened: str) -> DeviceError:
        """The next call will look for the worker afresh."""
        message = f"Dask worker {lifetime.worker.name!r} at {lifetime.worker.address} {what_happened}"
        if not lifetime.is_lost:
            lifetime.is_lost = True
            _log.warning("%s", message)
        return DeviceError(f"{message}; a task with retries= moves to another resource")
