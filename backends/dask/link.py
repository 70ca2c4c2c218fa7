"""Calls to one Dask worker that always end, whatever becomes of the worker."""

import asyncio
import concurrent.futures
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import distributed

from dselect.backends.dask import worker as dask_worker
from dselect.backends.dask.parcel import Parcel, pack
from dselect.backends.dask.worker import DeviceInfo, Reply, Ticket, WorkerInfo
from dselect.backends.remote import Ran
from dselect.backends.remote_errors import PackedError
from dselect.core.errors import DeviceError
from dselect.core.pinned import Pinned, pinned_arguments

# Dask keeps a task for a worker that has gone until one with that address appears, so we have to ask.
POLL_SECONDS = 0.25
# As long as Dask itself waits for a connection.
ANSWER_SECONDS = 30.0
# A larger call is sent ahead as data, since the scheduler would hold on to it as part of the task.
MAX_INLINE_BYTES = 2**20

_log = logging.getLogger("dselect.dask")


@dataclass(eq=False)
class _Session:
    """One life of a worker, and what has been sent to it. Dask frees a value once its future is dropped."""

    worker: WorkerInfo
    pinned: WeakKeyDictionary[Pinned, distributed.Future] = field(default_factory=WeakKeyDictionary)
    uploading: threading.Lock = field(default_factory=threading.Lock)
    is_lost: bool = False


class Link:
    """The way to one worker, and to its successor if it is restarted. The methods block."""

    def __init__(self, client: distributed.Client, worker: WorkerInfo, addresses: Iterable[str]) -> None:
        self.client = client
        self._session = _Session(worker)
        self._other_addresses = set(addresses) - {worker.address}
        self._reconnecting = threading.Lock()

    @property
    def worker(self) -> WorkerInfo:
        return self._session.worker

    def bytes_to_send(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """An estimate that costs no pickling."""
        missing = {value for value in pinned_arguments(args, kwargs) if value not in self._session.pinned}
        return _array_bytes(args, kwargs) + sum(value.nbytes for value in missing)

    def run(
        self,
        device: DeviceInfo,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        passes_queue: bool,
    ) -> Ran:
        """Run a function there. All of the round trip that is neither running nor queueing is transfer."""
        session = self._live_session()
        started = time.perf_counter()
        pinned: list[Pinned] = []
        try:
            call = pack((function, args, kwargs), pinned)
        except Exception as error:
            raise TypeError(
                f"the task or its arguments cannot be pickled for Dask worker {session.worker.name!r} "
                f"({error}): pass plain data, or run it on a local resource"
            ) from error

        sent_bytes = _array_bytes(args, kwargs)
        try:
            for value in pinned:
                asked_at = time.perf_counter()
                with session.uploading:
                    started += time.perf_counter() - asked_at  # That was another task's upload.
                    if value not in session.pinned:
                        session.pinned[value] = self._upload(session, pack(value))
                        sent_bytes += value.nbytes
            ticket = Ticket(session.worker.id, device.name, passes_queue)
            reply = self._serve(session, device, ticket, call, [session.pinned[value] for value in pinned])
        except DeviceError:
            raise
        except Exception as error:  # The task's own errors come back as values, so this is the cluster's.
            raise self._lose(session, f"failed ({type(error).__name__}: {error})") from error

        outcome, waited_seconds = reply
        if isinstance(outcome, PackedError):
            raise outcome.unpack()
        ran: Ran = outcome.open()
        transfer_seconds = time.perf_counter() - started - waited_seconds - ran.seconds
        return ran._replace(transfer_seconds=max(transfer_seconds, 0.0), transfer_bytes=sent_bytes)

    def result_of(self, future: distributed.Future) -> Any:
        """Wait for a future that a launcher made itself."""
        return self._wait(self._live_session(), future.result)

    def _serve(
        self, session: _Session, device: DeviceInfo, ticket: Ticket, call: Parcel, pinned: list[Any]
    ) -> Reply:
        future = self.client.submit(
            dask_worker.serve,
            ticket,
            call if call.nbytes <= MAX_INLINE_BYTES else self._upload(session, call),
            *pinned,
            workers=[session.worker.address],
            pure=False,
            # An OpenCL task gives its thread back at once, so it may go ahead of those for the CPU.
            priority=int(device.kind == "opencl"),
        )
        try:
            reply: Reply | None = self._wait(session, future.result)
        finally:
            future.release()
        if reply is None:
            raise self._lose(session, "was restarted")
        return reply

    def _upload(self, session: _Session, parcel: Parcel) -> distributed.Future:
        workers = [session.worker.address]
        return self._wait(session, lambda: self.client.scatter([parcel], workers=workers, hash=False))[0]

    def _wait(self, session: _Session, start: Callable[[], Awaitable[Any]]) -> Any:
        """Make a blocking call of Dask's on its event loop, where it can be given up."""

        async def call() -> Any:
            return await start()

        self._check_client(session)
        pending = asyncio.run_coroutine_threadsafe(call(), self.client.loop.asyncio_loop)
        try:
            while not (pending.cancelled() or concurrent.futures.wait([pending], POLL_SECONDS).done):
                if not self._addresses(session, among=[session.worker.address]):
                    raise self._lose(session, "has left the cluster")
            return pending.result()
        except (concurrent.futures.CancelledError, asyncio.CancelledError) as error:
            raise self._lose(session, f"lost the task or its data ({error})") from None
        finally:
            pending.cancel()

    def _live_session(self) -> _Session:
        with self._reconnecting:
            if self._session.is_lost:
                self._session = _Session(self._find_successor(self._session))
                _log.info("Dask worker %r is back, at %s", self.worker.name, self.worker.address)
            return self._session

    def _find_successor(self, lost: _Session) -> WorkerInfo:
        if new_addresses := list(self._addresses(lost) - self._other_addresses):
            answers: dict[str, WorkerInfo] = self._ask(
                lost, self.client.run, dask_worker.identify, workers=new_addresses, on_error="ignore"
            )
            for worker in answers.values():
                if worker.succeeds(lost.worker):
                    return worker
                self._other_addresses.add(worker.address)
        raise self._lose(lost, "has left the cluster")

    def _addresses(self, session: _Session, among: list[str] | None = None) -> set[str]:
        return set(self._ask(session, self.client.nthreads, among))

    def _ask(self, session: _Session, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._check_client(session)
        try:
            return method(*args, callback_timeout=ANSWER_SECONDS, **kwargs)
        except (Exception, asyncio.CancelledError) as error:
            raise self._lose(session, f"cannot be reached ({type(error).__name__}: {error})") from error

    def _check_client(self, session: _Session) -> None:
        if self.client.status != "running":
            raise self._lose(session, f"cannot be reached, because its client is {self.client.status}")

    def _lose(self, session: _Session, what_happened: str) -> DeviceError:
        """The next call will look for the worker afresh, and send its pinned values again."""
        message = f"Dask worker {session.worker.name!r} at {session.worker.address} {what_happened}"
        if not session.is_lost:
            session.is_lost = True
            _log.warning("%s", message)
        return DeviceError(f"{message}; a task with retries= moves to another resource")


def _array_bytes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Of the arguments, and of the items of those that are lists or tuples, judged by their first."""
    total = 0
    for value in (*args, *kwargs.values()):
        count, item = (len(value), value[0]) if isinstance(value, list | tuple) and value else (1, value)
        if isinstance(item, bytes | bytearray | str):
            total += count * len(item)
        elif not isinstance(item, Pinned):
            nbytes = getattr(item, "nbytes", None)
            total += count * (nbytes if isinstance(nbytes, int) else 8)
    return total
