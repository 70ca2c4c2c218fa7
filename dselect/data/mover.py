"""Carries out what the rules decide: the copies themselves, and the callbacks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from threading import get_ident
from typing import Any

import numpy as np

from dselect.core.failures import drop_locals
from dselect.core.interrupts import shielded
from dselect.core.staging import MoveReport
from dselect.data import rules
from dselect.data.host_arrays import aligned, sealed
from dselect.data.memory import Copies, Memory, Observer, Reservation, Transfer, lock
from dselect.data.reports import report
from dselect.data.space import Array, MemorySpace


def reserve(reservation: Reservation, replacing: Reservation | None = None) -> bool:
    """Start to get room and arrays. True if they are there now, and then nobody is called back."""
    return shielded(_reserve, reservation, replacing)


def release(reservation: Reservation) -> None:
    shielded(_apply, rules.release, reservation)


def reserve_now(reservation: Reservation, replacing: Reservation | None = None) -> None:
    """The same as `reserve`, making in this thread the moves that no other has begun."""
    reservation.is_blocking, reservation.can_wait = True, False
    try:
        reserve(reservation, replacing)
        while transfer := _next_awaited(reservation):
            _make(transfer)
            transfer.ended.wait()
        if reservation.error is not None:
            raise reservation.error
    except BaseException:
        release(reservation)
        raise


def make_room(memory: Memory, nbytes: int, on_move: Observer | None = None) -> None:
    """Evict, in this thread, until `nbytes` are free or all that is left is in use."""
    if nbytes > memory.free_bytes:
        reservation = Reservation(memory, {}, nbytes, on_move)
        reserve_now(reservation)
        release(reservation)


def free_all(memory: Memory, on_move: Observer | None = None) -> bool:
    """Evict all that is not in use, after an allocation has failed. True if there was anything."""
    shielded(_apply, rules.drop_prefetches, memory)
    shielded(_apply, lambda effects: rules.forget_lost(effects, [c.of() for c in memory.idle_copies()]))
    with lock:
        only_copies = {array: None for c in memory.idle_copies() if c.is_only() and (array := c.of())}
    reservation = Reservation(None, only_copies, on_move=on_move)
    reserve_now(reservation)
    release(reservation)
    with lock:
        return memory.drop_duplicates(memory.idle_copies())


def review_room(memory: Memory, on_move: Observer | None) -> None:
    """After a call: let in those who wait, and evict what its results have put over the capacity."""
    if memory.used_bytes > memory.capacity_bytes:
        eviction = Reservation(memory, {}, on_move=on_move, can_wait=False)
        reserve(eviction)  # Once admitted it holds nothing, so it needs no release.
    elif memory.waiting or memory.waiting_prefetches:
        shielded(_apply, lambda effects: effects.to_review.setdefault(memory))


def downloaded(space: MemorySpace, array: Copies, value: Any) -> Array:
    host = space.download(value)
    if not isinstance(host, np.ndarray) or (host.shape, host.dtype) != (array.shape, array.dtype):
        raise TypeError(
            f"{type(space).__name__}.download gave {_describe(host)}: give the same array as NumPy's"
        )
    return sealed(aligned(host))


def checked_upload(space: MemorySpace, value: Any) -> Any:
    if value is None or not space.holds(value):
        raise TypeError(
            f"{type(space).__name__}.upload gave {_describe(value)}, which its own `holds` denies"
        )
    return value


def _describe(value: Any) -> str:
    return (
        f"a {value.dtype} array of shape {value.shape}"
        if isinstance(value, np.ndarray)
        else repr(type(value))
    )


def _reserve(reservation: Reservation, replacing: Reservation | None) -> bool:
    effects = rules.Effects()
    with lock:
        if replacing is not None:
            rules.release(effects, replacing)
        rules.reserve(effects, reservation)
        rules.review(effects)
        is_there = reservation.is_settled and reservation.is_admitted
    if is_there:
        reservation.then = None
    _carry_out(effects, may_call_back=False)
    return is_there


def _apply(rule: Callable[..., object], *args: Any, may_call_back: bool = False) -> None:
    effects = rules.Effects()
    with lock:
        rule(effects, *args)
        rules.review(effects)
    _carry_out(effects, may_call_back)


def _carry_out(effects: rules.Effects, may_call_back: bool) -> None:
    """Without `may_call_back` the caller may hold a policy's lock, so callbacks are scheduled."""
    for transfer in effects.to_start:
        space = transfer.link.space
        _schedule(space, partial(_make_in_turn, transfer, space.read_clock()), transfer.array.nbytes)
    called = [(each, space) for each, space in effects.settled if each.then is not None]
    # A callback may run a whole task, so only the last is made on this thread.
    for index, (reservation, its_space) in enumerate(called, 1):
        if its_space is None or (may_call_back and index == len(called)):
            _call_back(reservation)
        else:
            _schedule(its_space, partial(_call_back, reservation), 0)


def _schedule(space: MemorySpace, run: Callable[[], None], nbytes: int) -> None:
    try:
        space.schedule(run, nbytes)
    except RuntimeError:  # No thread can be started, and a move that is never made would hang its task.
        run()


def _call_back(reservation: Reservation) -> None:
    then, reservation.then = reservation.then, None
    if then is not None:
        then(reservation.error)


def _next_awaited(reservation: Reservation) -> Transfer | None:
    with lock:
        awaited = () if reservation.is_settled else reservation.awaited
        return min(awaited, key=lambda transfer: transfer.is_claimed, default=None)


def _claim(transfer: Transfer) -> bool:
    with lock:
        if transfer.is_claimed or transfer.ended.is_set():
            return False
        transfer.claimed_by = get_ident()
        transfer.link.remove(transfer)
        return True


def _make_in_turn(transfer: Transfer, started_at: float) -> None:
    """What the link's space has scheduled. A blocking caller may have made the move in the meantime."""
    if not _claim(transfer):
        _apply(rules.free_link, transfer.link)
        return
    _copy(transfer, started_at)
    _apply(rules.end_turn, transfer, may_call_back=True)


def _make(transfer: Transfer) -> None:
    try:
        if _claim(transfer):
            _copy(transfer, None)
            shielded(_apply, rules.end_transfer, transfer)
    except BaseException:  # Ctrl-C, which must not strand others who wait for the move.
        if transfer.claimed_by == get_ident():
            shielded(_apply, rules.abandon_transfer, transfer)
        raise


def _copy(transfer: Transfer, started_at: float | None) -> None:
    """Make one move, and report it. `started_at` is `None` in a blocking caller's thread."""
    array, link = transfer.array, transfer.link
    source = transfer.source.memory if transfer.source else None
    target = transfer.target.memory if transfer.target else None
    is_callers_thread = started_at is None
    with link.turn:
        started_at = link.space.read_clock() if started_at is None else started_at
        [(transfer.value, cause)] = _attempt(transfer)
        ended_at = link.space.read_clock()
    if is_callers_thread and isinstance(cause, KeyboardInterrupt | SystemExit):
        raise cause
    error = None
    if cause is not None and target is not None:
        error = target.fault(f"could not move {array} to {target.name!r}", cause)
    elif cause is not None and source is not None:
        error = source.fault(f"{array} cannot be read from {source.name!r}", cause)
    transfer.error = error
    move = MoveReport(source, target, array.nbytes, started_at, ended_at, transfer.is_eviction, error)
    report(move, transfer.on_move)


def _attempt(transfer: Transfer) -> Iterator[tuple[Any, BaseException | None]]:
    # A generator's frame forgets its caller, so the traceback keeps no array alive through the frames above.
    try:
        yield _moved(transfer), None
    except BaseException as cause:
        del transfer
        drop_locals(cause)
        yield None, cause


def _moved(transfer: Transfer) -> Any:
    array, source, target, space = transfer.array, transfer.source, transfer.target, transfer.link.space
    if target is None:
        assert source is not None
        return downloaded(space, array, source.value)
    if source is None:
        assert array.host is not None
        send = partial(space.upload, array.host)
    else:
        send = partial(space.fetch, source.memory.space, source.value)
    try:
        return checked_upload(space, send())
    except MemoryError:  # Other programs, or the tasks' own arrays, have taken what seemed free.
        if not free_all(target.memory, transfer.on_move):
            raise
    return checked_upload(space, send())
