"""Residents on their own: reading them, sending them to a device, and making room there."""

import gc
import pickle
import threading
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
from spaces import Card, CardArray, CardBackend, CardMemory, block

import dselect as ds


@pytest.fixture
def card():
    card = Card(capacity_bytes=3 * 800)
    with ds.FixedResourcePolicy({"card0": card}, backend=CardBackend()):
        yield card


def test_it_describes_itself_as_an_array_does():
    kept = ds.resident(np.ones((2, 3), "f4"))
    assert (kept.shape, kept.dtype, kept.size, kept.ndim, kept.nbytes) == ((2, 3), "f4", 6, 2, 24)
    assert isinstance(kept, ds.Resident)
    with pytest.raises(TypeError, match=r"make one with resident\(array\)"):
        ds.Resident(np.ones(3))


def test_a_snapshot_of_a_broadcast_array_stays_small():
    value = np.ones(1, "f4")
    kept = ds.resident(np.broadcast_to(value, (2**20, 2**20)))
    value[0] = 2
    assert (kept.nbytes, kept.get()[-1, -1]) == (2**42, 1)


def test_a_devices_array_is_adopted_where_it_lies_and_downloaded_once(card):
    own = CardArray(card.memory, block(7))
    kept = ds.resident(own)
    assert kept.on(card) is own
    assert card.memory.downloads == []
    assert kept.get()[0] == np.asarray(kept)[0] == pickle.loads(pickle.dumps(kept)).get()[0] == 7
    assert (card.memory.uploads, card.memory.downloads) == ([], [7])
    with pytest.raises(ValueError, match="WRITEABLE"):
        kept.get().flags.writeable = True


def test_threads_that_ask_at_once_share_one_upload(card):
    kept, got = ds.resident(block(1)), []
    card.memory.may_move.clear()
    threads = [threading.Thread(target=lambda: got.append(kept.on(card))) for _ in range(4)]
    for thread in threads:
        thread.start()
    card.memory.may_move.set()
    for thread in threads:
        thread.join()
    assert (len(got), len(set(got)), card.memory.uploads) == (4, 1, [1])


def test_copies_go_with_their_resident(card):
    kept = ds.resident(block(1))
    copy = weakref.ref(kept.on(card))
    assert copy() is not None
    del kept
    assert copy() is None


def test_duplicates_are_evicted_first_then_only_copies_by_way_of_the_host(card):
    only = ds.resident(CardArray(card.memory, block(0)))
    old, recent, new = (ds.resident(block(value)) for value in (1, 2, 3))
    for each in recent, old, recent, new, recent:
        each.on(card)
    assert (card.memory.uploads, card.memory.downloads) == ([2, 1, 3], [])
    large = ds.resident(block(4, 3 * 800))
    large.on(card)
    assert (card.memory.downloads, card.memory.peak_bytes) == ([0], 3 * 800)
    assert only.get()[0] == 0


def test_packed_forms_are_made_once_and_evicted_as_other_copies_are(card):
    residents, made = [ds.resident(block(value)) for value in range(4)], []
    for index in 0, 1, 2, 0, 3, 0, 1:
        residents[index].form(card.memory, "packed", lambda index=index: (made.append(index), 800))
    assert made == [0, 1, 2, 3, 1]


def test_an_upload_that_runs_out_of_memory_is_tried_again_with_room():
    class Small(CardMemory):
        def upload(self, array):
            if self.live_bytes >= 1600:
                raise MemoryError
            return super().upload(array)

    memory = Small()
    residents = [ds.resident(CardArray(memory, block(0))), ds.resident(block(1)), ds.resident(block(2))]
    assert [each.on(memory).values[0] for each in residents] == [0, 1, 2]
    assert residents[0].get()[0] == 0


def test_a_failed_move_loses_nothing(card):
    kept = ds.resident(block(1))
    card.memory.upload_error = OSError("link down")
    with pytest.raises(ds.DeviceError, match=r"could not move a float64 array .* to 'card0'.*link down"):
        kept.on(card)
    card.memory.upload_error = None
    assert kept.on(card).values[0] == 1


def test_an_interrupted_move_can_be_asked_for_again(card):
    kept = ds.resident(CardArray(card.memory, block(1)))

    def interrupted(value):
        del card.memory.download
        raise KeyboardInterrupt

    card.memory.download = interrupted
    with pytest.raises(KeyboardInterrupt):
        kept.get()
    assert kept.get()[0] == 1


class DirectMemory(CardMemory):
    fetch_error = None

    def can_fetch(self, source):
        return isinstance(source, CardMemory)

    def fetch(self, source, value):
        if self.fetch_error:
            raise self.fetch_error
        return CardArray(self, value.values)


@pytest.mark.parametrize("fetch_error", [None, OSError("no peer access")])
def test_a_direct_move_skips_the_host_unless_it_fails(card, fetch_error):
    other = DirectMemory()
    other.fetch_error = fetch_error
    assert ds.resident(CardArray(card.memory, block(1))).on(other).values[0] == 1
    assert card.memory.downloads == other.uploads == ([1] if fetch_error else [])


def test_a_copy_that_cannot_be_read_is_passed_over_for_another(card):
    kept, other = ds.resident(CardArray(card.memory, block(1))), DirectMemory()
    kept.on(other)
    card.memory.download_error = OSError("fell off the bus")
    assert kept.get()[0] == 1


def test_a_copy_that_the_device_has_lost_is_sent_anew_or_reported(card):
    duplicate, only = ds.resident(block(1)), ds.resident(CardArray(card.memory, block(2)))
    duplicate.on(card)
    card.memory.alive.clear()
    assert card.memory.holds(duplicate.on(card))
    with pytest.raises(ds.DeviceError, match="is lost: its only copy was on 'card0'"):
        only.get()


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [("upload", None, "its own `holds` denies"), ("download", np.zeros(3), "give the same array")],
)
def test_a_space_that_returns_the_wrong_thing_is_told_so(card, method, result, message):
    setattr(card.memory, method, lambda value: result)
    with pytest.raises(ds.DeviceError, match=message):
        ds.resident(ds.resident(block(1)).on(card)).get()


def test_a_resource_is_still_known_once_its_policy_adapter_and_back_end_have_gone():
    class Slot:
        card = Card()

    slot = Slot()
    ds.FixedResourcePolicy([slot], adapter=lambda slot: slot.card, backend=CardBackend()).close()
    gc.collect()
    assert slot.card.memory.holds(ds.resident(block(1)).on(slot))


def test_a_space_may_be_a_dataclass():
    @dataclass
    class Plain(ds.MemorySpace):
        capacity_bytes: int

        def holds(self, value):
            return isinstance(value, CardArray) and value.memory is counted

        def upload(self, array):
            return CardArray(counted, array)

        def download(self, value):
            return value.values

    counted = CardMemory()
    assert ds.resident(block(1)).on(Plain(800)).values[0] == 1
    with pytest.raises(ValueError, match="capacity_bytes of Plain is '8 GB'"):
        ds.resident(block(1)).on(Plain("8 GB"))
