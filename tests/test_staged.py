"""Staged tasks under a policy: on threads, processes, OpenCL and a user's own device."""

import gc
import threading
from collections import namedtuple
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import ml_dtypes
import numpy as np
import pytest
from manual import eventually
from spaces import Card, CardArray, CardBackend, CardMemory, block, staged

import dselect as ds
from dselect.data.memory import memory_of

increment = staged("increment", lambda x: x + 1)
add = staged("add", np.add)


def on_cards(*cards, policy=ds.DynamicLoadPolicy, **others):
    return policy({f"card{i}": card for i, card in enumerate(cards)} | others, backend=CardBackend())


@pytest.fixture
def threads():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def test_a_chain_crosses_the_link_once_each_way_and_outlives_its_policy():
    card, step = Card(), block(0)
    with on_cards(card) as policy:
        for _ in range(5):
            step = policy.enqueue(increment, step)
    assert card.memory.downloads == []
    assert step.result().get()[0] == 5
    assert (card.memory.uploads, card.memory.downloads) == ([0], [5])
    eventually(lambda: card.memory.live_bytes == 800)


def test_each_kind_of_array_arrives_as_the_resources_own(threads):
    here, there = Card(), Card()
    total = staged("total", lambda *arrays: sum(arrays))
    arrays = (
        block(1),
        ds.resident(block(2)),
        CardArray(here.memory, block(4)),
        CardArray(there.memory, block(8)),
    )
    with on_cards(here, there, cpu=threads) as policy:
        for name in "card0", "cpu":
            assert policy.submit_and_wait(total.options(on=name), *arrays).get()[0] == 15
    assert here.memory.uploads == [1, 2, 8]


def test_arguments_cannot_be_written_and_other_values_pass_as_they_are(threads):
    def look(array, plain, *, keyword):
        return array.flags.writeable, keyword.flags.writeable, plain

    given, plain = block(1), [block(2)]
    with ds.FixedResourcePolicy([threads]) as policy:
        task = ds.Task("look", cpu=look, staged=True)
        assert policy.submit_and_wait(task, given, plain, keyword=ds.resident(given)) == (False, False, plain)
    assert given.flags.writeable


def test_arrays_in_a_returned_tuple_stay_too(threads):
    pair = namedtuple("Pair", "array label")
    with ds.FixedResourcePolicy([threads]) as policy:
        result = policy.submit_and_wait(staged("pair", lambda x: pair(x + 1, "label")), block(1))
    assert (type(result.array), result.array.get()[0], result.label) == (ds.Resident, 2, "label")


def test_a_result_never_changes_with_the_callers_array(threads):
    given = block(1)
    with ds.FixedResourcePolicy([threads]) as policy:
        result = policy.submit_and_wait(staged("reverse", lambda x: x[::-1]), given)
    given[:] = 2
    assert result.get()[0] == 1


def test_a_resident_that_is_handed_back_is_the_same_one():
    kept = ds.resident(block(1))
    task = ds.Task("same", staged=True).extend(card=lambda card, x: x)
    with on_cards(Card()) as policy:
        assert policy.submit_and_wait(task, kept) is kept


def test_a_task_that_is_not_staged_gets_the_resident_itself():
    card, kept = Card(), ds.resident(block(1))
    with on_cards(card) as policy:
        assert policy.submit_and_wait(ds.Task("plain").extend(card=lambda card, x: x), kept) is kept
    assert card.memory.uploads == []


def test_a_masked_array_is_refused_rather_than_unmasked(threads):
    with ds.FixedResourcePolicy([threads]) as policy, pytest.raises(TypeError, match="its data and its mask"):
        policy.submit(increment, np.ma.masked_all(3))


def test_it_runs_in_another_process():
    card = Card()
    with ProcessPoolExecutor(1, get_context("spawn")) as pool, on_cards(card, pool=pool) as policy:
        first = policy.enqueue(increment.options(on="card0"), block(1))
        result = policy.enqueue(ds.Task("add", cpu=np.add, staged=True), first, block(3)).result()
    assert (type(result), result.get()[0], card.memory.downloads) == (ds.Resident, 5, [2])


def test_it_runs_on_opencl_with_a_policy_or_without(queue, threads):
    def twice(queue, x):
        assert x.queue == queue
        return x + x

    task, given = ds.Task("twice", cpu=lambda x: x + x, opencl=twice, staged=True), np.ones((3, 5), "f4")
    result = task.run(queue, given.T)
    with ds.FixedResourcePolicy([queue]) as policy:
        result = policy.enqueue(task, policy.enqueue(task, result)).result()
        view = policy.submit_and_wait(ds.Task("row", opencl=lambda queue, x: x[1], staged=True), given)
    given[:] = 0
    assert np.array_equal(task.run(threads, result), np.full((5, 3), 16))
    assert view.get().tolist() == [1] * 5


def test_the_next_tasks_arrays_arrive_while_the_device_computes():
    card, has_arrived = Card(), threading.Event()
    upload = card.memory.upload
    card.memory.upload = lambda array: (upload(array), has_arrived.set())[0]
    with on_cards(card) as policy:
        first = policy.enqueue(staged("wait", lambda: has_arrived.wait(30)))
        policy.enqueue(increment, block(1))
    assert first.result()
    assert card.memory.uploads == [1]


def test_enqueue_does_not_wait_for_a_move_and_the_task_can_still_be_cancelled():
    card = Card()
    card.memory.may_move.clear()
    with on_cards(card) as policy:
        waiting = policy.enqueue(increment, block(1))
        assert waiting.cancel()
        card.memory.may_move.set()
        assert policy.submit_and_wait(increment, block(2)).get()[0] == 3


def test_policies_see_every_array_that_would_have_to_move(threads):
    class Looking(ds.PolicyBase):
        def try_select_impl(self, request):
            seen.append([request.transfer_bytes(each) for each in request.candidates])
            return request.candidates[0]

    seen = []
    with on_cards(Card(), Card(), policy=Looking, cpu=threads) as policy:
        policy.submit_and_wait(add, policy.submit_and_wait(increment, block(1)), block(2, 8))
    assert seen == [[800, 800, 0], [8, 808, 800]]


# ---- A full device ----


def test_arguments_that_do_not_fit_go_elsewhere_or_are_refused_with_both_sizes():
    grow, has_enqueued = staged("grow", lambda: has_enqueued.wait(30) and block(1, 2400)), threading.Event()
    with on_cards(Card(1000), Card(2000)) as policy:
        assert policy.submit(add, block(1), block(2)).resource_name == "card1"
        with pytest.raises(ds.NoResourceError, match=r"'card1' has room for 2000 bytes, .* take 2400"):
            policy.submit(increment, block(1, 2400))
        late = policy.enqueue(increment, policy.enqueue(grow))
        has_enqueued.set()
        assert isinstance(late.exception(), ds.NoResourceError)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_graph_larger_than_the_device_stays_within_its_capacity(workers):
    card = Card(4 * 800, workers=workers)
    with on_cards(card) as policy:
        level = [policy.enqueue(increment, block(value)) for value in range(32)]
        while len(level) > 1:
            level = [policy.enqueue(add, level[i], level[-1 - i]) for i in range(len(level) // 2)]
    assert level[0].result().get()[0] == sum(range(1, 33))
    assert card.memory.peak_bytes <= 4 * 800


def test_a_new_task_without_arguments_finds_room_for_its_result():
    card = Card(capacity_bytes=1600)
    with ds.RoundRobinPolicy([card], backend=CardBackend()) as policy:
        results = [policy.enqueue(staged(name, lambda: block(1))) for name in "abcd"]
    assert card.memory.peak_bytes == 1600
    assert all(each.result().get()[0] == 1 for each in results)


def test_a_result_larger_than_the_device_goes_to_the_host():
    card = Card(1000)
    with on_cards(card) as policy:
        result = policy.submit_and_wait(staged("grow", lambda x: np.tile(x, 3)), block(1))
        assert policy.submit_and_wait(increment, block(1)).get()[0] == 2
    assert card.memory.downloads == [1, 2]
    assert result.get().shape == (300,)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_task_that_fills_the_device_can_wait_for_one_that_it_enqueued(workers):
    outer = staged("outer", lambda x: policy.enqueue(increment, block(5)).result(30).get()[0])
    with on_cards(Card(800, workers=workers)) as policy:
        assert policy.submit(outer, block(1)).result(30) == 6


def test_a_copy_that_a_running_task_has_asked_for_is_not_evicted():
    def use_both(card, first, second):
        return first.on(card), second.on(card), first.on(card)

    card = Card(800)
    with on_cards(card) as policy:
        policy.submit_and_wait(ds.Task("both").extend(card=use_both), *map(ds.resident, (block(1), block(2))))
    assert card.memory.uploads == [1, 2]


@pytest.mark.parametrize("policy_type", [ds.DynamicLoadPolicy, ds.EarliestFinishPolicy])
@pytest.mark.parametrize("waits_for_child", [True, False])
def test_a_task_that_has_the_room_can_wait_for_one_that_is_queued_for_it(policy_type, waits_for_child):
    def wait(x):
        eventually(lambda: memory_of(memory).waiting and queued)
        return (policy.enqueue(on_second, block(1)) if waits_for_child else queued[0]).result(30)

    memory, queued, on_second = CardMemory(2400), [], increment.options(on="card1")
    with on_cards(Card(memory=memory), Card(memory=memory), policy=policy_type) as policy:
        parent = policy.enqueue(staged("parent", wait).options(on="card0"), block(0))
        eventually(parent.running)
        queued.append(policy.enqueue(on_second, block(1)))
    assert parent.result().get()[0] == queued[0].result().get()[0] == 2


def test_an_urgent_task_passes_one_that_is_waiting_for_room():
    memory, release, order = CardMemory(2400), threading.Event(), []
    log = staged("log", lambda x: order.append(x[0]) or x)
    with on_cards(Card(memory=memory), Card(memory=memory)) as policy:
        holder = policy.enqueue(staged("hold", lambda x: release.wait(30)).options(on="card0"), block(0))
        eventually(holder.running)
        policy.enqueue(log.options(on="card1"), block(1))
        policy.enqueue(log.options(on="card1", priority=1), block(2))
        release.set()
    assert order == [2, 1]


class PeerMemory(CardMemory):
    def can_fetch(self, source):
        return True

    def fetch(self, source, value):
        return CardArray(self, value.values)


def test_an_array_may_be_fetched_from_a_device_that_is_evicting_it():
    near, far = Card(memory=PeerMemory(1600)), Card(memory=PeerMemory(1600))
    on_near, on_far = increment.options(on="card0"), increment.options(on="card1")
    with on_cards(near, far) as policy:
        moved = policy.submit_and_wait(on_far, block(1))
        far.memory.may_move.clear()
        evicting = policy.enqueue(on_far, block(5))
        assert policy.submit(on_near, moved).exception(30) is None
        crowding = policy.enqueue(on_near, block(7))
        far.memory.may_move.set()
        assert [each.result(30).get()[0] for each in (evicting, crowding)] == [6, 8]
    assert moved.get()[0] == 2


def test_a_devices_array_that_many_tasks_are_given_is_never_moved():
    card, release = Card(4000), threading.Event()
    mine, first = CardArray(card.memory, block(1)), staged("first", lambda x: release.wait(30) and x[0])
    with on_cards(card) as policy:
        ran = [policy.enqueue(first, mine) for _ in range(20)]
        release.set()
    assert [each.result() for each in ran] == [1] * 20
    assert card.memory.uploads == card.memory.downloads == []


# ---- Faults ----


def test_a_device_that_has_lost_its_arrays_has_room_again():
    card = Card(1600)
    with on_cards(card) as policy:
        lost = policy.submit_and_wait(increment, block(1))
        card.memory.alive.clear()
        card.memory.download_error = OSError("no such array")
        assert policy.submit(increment, block(5)).exception(30) is None
    with pytest.raises(ds.DeviceError, match="is lost"):
        lost.get()


def test_a_copy_is_not_evicted_as_the_duplicate_of_a_lost_one():
    reset, full = Card(memory=PeerMemory()), Card(memory=PeerMemory(1600))
    with on_cards(reset, full) as policy:
        copied = policy.submit_and_wait(increment.options(on="card0"), block(1))
        copied.on(full)
        reset.memory.alive.clear()
        policy.submit_and_wait(increment.options(on="card1"), block(5))
    assert copied.get()[0] == 2


def test_a_failed_move_is_the_devices_fault_and_loses_nothing():
    bad, good, kept = Card(), Card(), ds.resident(block(1))
    bad.memory.upload_error = OSError("link down")
    retried = staged("increment", lambda x: x + 1, retries=1)
    with on_cards(bad, good, policy=ds.RoundRobinPolicy) as policy:
        with pytest.raises(ds.DeviceError, match=r"to 'card0'.*link down"):
            policy.submit_and_wait(increment, kept)
        assert all(policy.submit_and_wait(retried, kept).get()[0] == 2 for _ in range(20))
        assert policy.stats()["card0"].failed < 10  # It has been rested.


def test_a_lost_only_copy_names_its_task_and_device_and_rests_no_other():
    lost, healthy = Card(), Card()
    with on_cards(lost, healthy) as policy:
        made = policy.submit(increment.options(on="card0"), block(1))
        made.wait()
        lost.memory.download_error = OSError("fell off the bus")
        with pytest.raises(ds.DeviceError, match="'increment' on 'card0'"):
            made.result().get()
        for _ in range(8):
            dependent = policy.enqueue(add, policy.enqueue(add.options(on="card1"), made, made), 1)
            with pytest.raises(ds.DeviceError, match="'increment' on 'card0'"):
                dependent.result()
        assert policy.submit(increment, block(1)).resource_name == "card1"


def test_an_eviction_that_fails_fails_the_task_and_keeps_the_copy():
    card = Card(1600)
    with on_cards(card) as policy:
        only = policy.submit_and_wait(increment, block(1))
        card.memory.download_error = OSError("link down")
        assert isinstance(policy.submit(increment, block(5)).exception(30), ds.DeviceError)
    card.memory.download_error = None
    assert only.get()[0] == 2


def test_nothing_stays_on_the_device_after_failures_even_while_their_errors_are_kept():
    card = Card()
    gc.disable()
    try:
        with on_cards(card) as policy:
            error = policy.enqueue(
                staged("bad", lambda x: 1 / 0), policy.enqueue(increment, block(1))
            ).exception()
            card.memory.download_error = OSError
            to_host = ds.Task("read").extend(card=lambda card, x: x.get())
            fault = policy.enqueue(to_host, policy.enqueue(increment, block(1))).exception()
        assert (type(error), isinstance(fault, ds.DeviceError)) == (ZeroDivisionError, True)
        eventually(lambda: card.memory.live_bytes == 0)  # The card's thread may still be returning.
    finally:
        gc.enable()


def test_a_devices_array_that_is_handed_back_does_not_change_with_the_callers():
    card = Card()
    mine = CardArray(card.memory, block(1))
    with on_cards(card) as policy:
        kept = policy.submit_and_wait(ds.Task("same", staged=True).extend(card=lambda card, x: x), mine)
    mine.values[:] = 2
    assert kept.get()[0] == 1


@pytest.mark.parametrize("dtype", ["T", "O", "M8[s]", "i1,f8", ml_dtypes.float8_e5m2])
def test_a_result_of_any_dtype_is_kept_read_only(threads, dtype):
    if dtype == "T" and np.__version__ < "2":
        pytest.skip("strings of any length need NumPy 2")
    array = np.arange(6).astype(dtype)
    with on_cards(Card(), threads=threads) as policy:
        for name in ("card0", "threads"):
            kept = policy.submit_and_wait(staged("reverse", lambda x: x[::-1]).options(on=name), array).get()
            assert kept.dtype == array.dtype
            assert np.array_equal(kept, array[::-1])
            assert not kept.flags.writeable


def test_on_knows_a_named_tuple_as_a_resource_once_its_back_end_has_gone():
    card = namedtuple("Card", "memory workers")(Card().memory, 1)

    class TupleBackend(CardBackend):
        def accepts(self, resource):
            return resource is card

    ds.RoundRobinPolicy([card], backend=TupleBackend()).close()
    gc.collect()
    assert card.memory.holds(ds.resident(block(1)).on(card))


def test_on_refuses_a_resources_name():
    with pytest.raises(TypeError, match="'card0': pass the resource itself"):
        ds.resident(block(1)).on("card0")


def test_a_back_end_can_evict_all_but_the_arguments_of_its_running_task():
    card = Card()
    evict = ds.Task("evict", staged=True).extend(card=lambda card, x: card.memory.evict_unused())
    with on_cards(card) as policy:
        used, unused = (policy.submit_and_wait(increment, block(value)) for value in (0, 1))
        assert policy.submit_and_wait(evict, used)
        assert not policy.submit_and_wait(evict, used)
    assert (card.memory.downloads, card.memory.live_bytes) == ([2], 800)
    assert unused.get()[0] == 2


def test_a_back_end_that_ends_jobs_inline_gets_the_next_only_once_it_has_let_go_of_a_result():
    depths, results = [], []

    class InlineBackend(CardBackend):
        def submit(self, resource, job):
            depths.append(len(results))
            results.append(job.run())
            job.finish(results[-1])
            results.pop()

    card, step = Card(), block(0)
    card.memory.may_move.clear()
    with ds.RoundRobinPolicy([card], backend=InlineBackend()) as policy:
        for _ in range(3):
            step = policy.enqueue(increment, step)
        card.memory.may_move.set()
    assert depths == [0, 0, 0]


def test_an_urgent_task_passes_several_that_are_waiting_for_room():
    memory, release, order = CardMemory(2400), threading.Event(), []
    log = staged("log", lambda x: order.append(x[0]) or x).options(on="card1")
    with on_cards(Card(memory=memory), Card(memory=memory, workers=3)) as policy:
        holder = policy.enqueue(staged("hold", lambda x: release.wait(30)).options(on="card0"), block(0))
        eventually(holder.running)
        for value in 1, 2, 3:
            policy.enqueue(log, block(value))
        policy.enqueue(log.options(priority=1), block(4))
        release.set()
    assert order == [4, 1, 2, 3]


def test_a_task_that_has_the_room_can_wait_for_another_policys():
    def wait(x):
        eventually(lambda: memory_of(memory).waiting and queued)
        return queued[0].result(10)

    memory, queued = CardMemory(2400), []
    with on_cards(Card(memory=memory)) as first, on_cards(Card(memory=memory)) as second:
        parent = first.enqueue(staged("parent", wait), block(0))
        eventually(parent.running)
        queued.append(second.enqueue(increment, block(1)))
    assert parent.result().get()[0] == 2
