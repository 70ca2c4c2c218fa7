"""How reservations get their room and their arrays: one function for each event, all under the lock.

A call gets room for all of its arrays at once or for none, so no two can each hold what the other waits for.
Nothing here copies or calls back. It lists what to do once the lock is released.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from dselect.core.staging import MoveError
from dselect.data.memory import Copies, Copy, Link, Memory, Reservation, Transfer, next_use
from dselect.data.space import MemorySpace

# Enough to keep a link busy. More would fill a memory that states no capacity with what can wait.
MOST_PREFETCHES = 16


@dataclass(slots=True)
class Effects:
    to_start: list[Transfer] = field(default_factory=list)
    settled: list[tuple[Reservation, MemorySpace | None]] = field(default_factory=list)
    """Each with a space that can schedule its callback."""
    to_review: dict[Memory, None] = field(default_factory=dict)
    """Where room may have come free."""


def reserve(effects: Effects, reservation: Reservation) -> None:
    memory = reservation.memory
    if reservation.is_settled:  # Another thread has released it already.
        return
    forget_lost(effects, reservation.arrays)
    if memory is None:
        _admit(effects, reservation)
    else:
        (memory.waiting_prefetches if reservation.is_prefetch else memory.waiting)[reservation] = None
        effects.to_review[memory] = None


def release(effects: Effects, reservation: Reservation) -> None:
    """Let go of the room and the arrays, and call off the moves that nobody else waits for."""
    reservation.is_settled = True
    _let_go(effects, reservation)


def review(effects: Effects) -> None:
    """Give room to those who wait for it, by priority and then by arrival, and last to prefetches."""
    while effects.to_review:
        memory = effects.to_review.popitem()[0]
        is_blocked = False
        for reservation in sorted(memory.waiting, key=lambda each: -each.priority):
            if not (is_blocked and reservation.can_wait) and not _try_admit(effects, memory, reservation):
                is_blocked = True
        while memory.waiting_prefetches and not is_blocked and len(memory.prefetches) < MOST_PREFETCHES:
            is_blocked = not _try_admit(effects, memory, next(iter(memory.waiting_prefetches)))


def end_transfer(effects: Effects, transfer: Transfer) -> None:
    array, target, error = transfer.array, transfer.target, transfer.error
    value, transfer.value = transfer.value, None
    if error is None and target is not None:
        target.value = value
    elif error is None:
        array.host = value
    has_other_way = error is not None and _find_other_way(transfer)
    _retire(effects, transfer)
    for copy in array.plain.values():
        copy.memory.list_for_eviction(copy)
        effects.to_review[copy.memory] = None
    for reservation in tuple(transfer.waiters):
        reservation.awaited.pop(transfer, None)
        if reservation.is_settled:
            continue
        if error is not None and not has_other_way:
            _fail(effects, reservation, error, transfer.link.space)
        elif array in reservation.missing:
            _advance(effects, reservation, array, transfer.link.space)
    transfer.waiters.clear()


def end_turn(effects: Effects, transfer: Transfer) -> None:
    # In this order, the next move of a task that waits goes ahead of the prefetches.
    end_transfer(effects, transfer)
    review(effects)
    free_link(effects, transfer.link)


def abandon_transfer(effects: Effects, transfer: Transfer) -> None:
    """The thread that was making the move has been interrupted, so it goes back in the queue."""
    transfer.claimed_by = None
    if not transfer.ended.is_set() and transfer is not transfer.link.current:
        transfer.link.needed[transfer] = None
        _start_next(effects, transfer.link)


def drop_prefetches(effects: Effects, memory: Memory) -> None:
    """The device has less room than it seemed to."""
    for prefetch in (*memory.prefetches, *memory.waiting_prefetches):
        release(effects, prefetch)


def free_link(effects: Effects, link: Link) -> None:
    link.current = None
    _start_next(effects, link)


def forget_lost(effects: Effects, arrays: Iterable[Copies | None]) -> bool:
    """Drop those of their copies that a device has lost. True if there were any."""
    lost = {copy: array for array in arrays if array for copy in array.plain.values() if copy.is_lost()}
    for copy, array in lost.items():
        array.lost_in = copy.memory
        copy.memory.drop(copy)
        effects.to_review[copy.memory] = None
    return bool(lost)


# ---- Room ----


def _try_admit(effects: Effects, memory: Memory, reservation: Reservation) -> bool:
    if _lacking_bytes(memory, reservation) > 0 and not _make_room(effects, memory, reservation):
        return False
    (memory.waiting_prefetches if reservation.is_prefetch else memory.waiting).pop(reservation)
    if reservation.is_prefetch:
        memory.prefetches[reservation] = None
    _admit(effects, reservation)
    return True


def _make_room(effects: Effects, memory: Memory, reservation: Reservation) -> bool:
    """Evict until it fits. False if that means waiting, for a download or for other calls."""
    while True:
        # Counted anew each time: a prefetch that is put off gives up the room of arrays that both need.
        nbytes = _lacking_bytes(memory, reservation)
        victims = memory.idle_copies(nbytes, reservation.arrays)
        if forget_lost(effects, [copy.of() for copy in victims]):
            continue
        is_short = sum(copy.nbytes for copy in victims) < nbytes
        if not is_short or reservation.is_prefetch or not memory.prefetches:
            break
        _put_off(effects, memory, next(reversed(memory.prefetches)))
    # With nobody to wait for, as when the capacity has been lowered, it overfills the memory.
    if (
        is_short
        and reservation.can_wait
        and (reservation.is_prefetch or memory.has_users(reservation.arrays))
    ):
        return False
    only_copies = [copy for copy in victims if copy.is_only()]
    memory.drop_duplicates(victims)
    for copy in only_copies:
        if (array := copy.of()) is not None:
            _await(effects, reservation, array.download or _download(array, copy, reservation, True))
    return not only_copies


def _lacking_bytes(memory: Memory, reservation: Reservation) -> float:
    new_bytes = sum(array.nbytes for array in reservation.arrays if memory not in array.plain)
    return new_bytes + reservation.spare_bytes - memory.free_bytes


def _put_off(effects: Effects, memory: Memory, prefetch: Reservation) -> None:
    _let_go(effects, prefetch)
    prefetch.is_settled = False
    memory.waiting_prefetches = {prefetch: None, **memory.waiting_prefetches}


def _admit(effects: Effects, reservation: Reservation) -> None:
    memory = reservation.memory
    reservation.is_admitted = True
    if memory is not None:
        memory.spare_bytes += reservation.spare_bytes
        for array in reservation.arrays:
            copy = array.plain.get(memory) or memory.add(array, array.nbytes)
            copy.holders.add(reservation)
            copy.last_use = next_use()
            reservation.held.append(copy)
    space = None if memory is None else memory.space
    missing = [array for array in reservation.arrays if not array.is_in(memory)]
    reservation.missing.update(missing)
    for array in missing:
        if not reservation.is_settled:
            _advance(effects, reservation, array, space)
    if not missing:
        _settle(effects, reservation, space)


def _let_go(effects: Effects, reservation: Reservation) -> None:
    while reservation.awaited:
        transfer = reservation.awaited.popitem()[0]
        del transfer.waiters[reservation]
        if not transfer.waiters and not transfer.is_claimed and transfer is not transfer.link.current:
            _retire(effects, transfer)
    while reservation.held:
        _unhold(effects, reservation.held.pop(), reservation)
    reservation.missing.clear()
    if (memory := reservation.memory) is not None:
        for reservations in (memory.waiting, memory.waiting_prefetches, memory.prefetches):
            reservations.pop(reservation, None)
        memory.spare_bytes -= reservation.spare_bytes if reservation.is_admitted else 0
        effects.to_review[memory] = None
    reservation.is_admitted = False


def _unhold(effects: Effects, copy: Copy, holder: object) -> None:
    copy.holders.discard(holder)
    if copy.value is None and not copy.holders:
        copy.memory.drop(copy)
    effects.to_review[copy.memory] = None


def _settle(effects: Effects, reservation: Reservation, space: MemorySpace | None) -> None:
    reservation.is_settled = True
    effects.settled.append((reservation, space))


def _fail(effects: Effects, reservation: Reservation, error: MoveError, space: MemorySpace | None) -> None:
    # Each task gets an exception of its own, to which notes and tracebacks are added.
    own = reservation.error = MoveError(*error.args)
    own.memory, own.__cause__ = error.memory, error.__cause__
    _let_go(effects, reservation)
    _settle(effects, reservation, space)


# ---- Moves ----


def _advance(effects: Effects, reservation: Reservation, array: Copies, space: MemorySpace | None) -> None:
    """Ask for the next move that brings `array` closer, or note that it has arrived."""
    if array.is_in(reservation.memory):
        reservation.missing.remove(array)
        if not reservation.missing:
            _settle(effects, reservation, space)
    elif transfer := _next_transfer(reservation, array):
        _await(effects, reservation, transfer)
    else:
        _fail(effects, reservation, array.loss(), space)


def _next_transfer(reservation: Reservation, array: Copies) -> Transfer | None:
    if (memory := reservation.memory) is not None:
        target = array.plain[memory]
        if target.upload is not None:
            return target.upload
        if array.host is not None:
            return _upload(array, None, target, reservation)
        if source := array.direct_source(memory):
            return _upload(array, source, target, reservation)
    sources = array.sources()
    return array.download or (_download(array, sources[0], reservation, False) if sources else None)


def _upload(array: Copies, source: Copy | None, target: Copy, cause: Reservation) -> Transfer:
    transfer = target.upload = Transfer(array, source, target, target.memory.inward, cause.on_move, False)
    target.holders.add(transfer)
    if source is not None:
        source.holders.add(transfer)
    return transfer


def _download(array: Copies, source: Copy, cause: Reservation, is_eviction: bool) -> Transfer:
    # An only copy is safe without a holder, and must still be seen as the next to go.
    transfer = array.download = Transfer(
        array, source, None, source.memory.outward, cause.on_move, is_eviction
    )
    if not is_eviction:
        source.holders.add(transfer)
    return transfer


def _await(effects: Effects, reservation: Reservation, transfer: Transfer) -> None:
    transfer.waiters[reservation] = reservation.awaited[transfer] = None
    link = transfer.link
    if reservation.is_blocking or transfer.is_claimed or transfer is link.current or transfer in link.needed:
        return
    if reservation.is_prefetch:
        link.ahead[transfer] = None
    else:
        link.remove(transfer)
        link.needed[transfer] = None
    _start_next(effects, link)


def _start_next(effects: Effects, link: Link) -> None:
    if link.current is None and (queue := link.needed or link.ahead):
        link.current = next(iter(queue))
        link.remove(link.current)
        effects.to_start.append(link.current)


def _find_other_way(transfer: Transfer) -> bool:
    """Note that `transfer` failed. True if the array can come by another route."""
    source = transfer.source
    if source is None:
        return False
    if transfer.target is not None:
        transfer.array.may_fetch = False  # The way through the host will show which end is at fault.
        return True
    source.has_failed = True
    return any(not copy.has_failed for copy in transfer.array.sources())


def _retire(effects: Effects, transfer: Transfer) -> None:
    transfer.link.remove(transfer)
    if transfer.target is None:
        transfer.array.download = None
    else:
        transfer.target.upload = None
    for copy in (transfer.source, transfer.target):
        if copy is not None:
            _unhold(effects, copy, transfer)
    transfer.ended.set()
