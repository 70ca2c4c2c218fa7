"""Tasks that only the passing of real time can place."""

import threading

from manual import eventually

import dselect as ds


class Reluctant(ds.PolicyBase):
    """Refuses until `is_willing`, given the threads of the offers so far, says otherwise."""

    def __init__(self, pool, is_willing):
        self.threads, self.is_willing = [], is_willing
        super().__init__([pool])

    def try_select_impl(self, request):
        self.threads.append(threading.current_thread())
        return request.candidates[0] if self.is_willing(self.threads) else None


def test_offers_share_a_few_threads_which_then_end(pool):
    with Reluctant(pool, lambda threads: len(threads) > 20) as policy:
        assert policy.enqueue(ds.Task("seven", cpu=lambda: 7)).result(30) == 7
    timers = set(policy.threads) - {threading.current_thread()}
    assert 1 <= len(timers) < 10
    eventually(lambda: not any(each.is_alive() for each in timers))


def test_an_offer_that_blocks_does_not_hold_up_another_policy(pool):
    is_blocked, has_run = threading.Event(), threading.Event()

    def is_on_a_timer(threads):
        return threads[-1] is not threads[0]

    def block(threads):
        if is_on_a_timer(threads):
            is_blocked.set()
            has_run.wait(60)
        return has_run.is_set()

    with Reluctant(pool, block) as first, Reluctant(pool, is_on_a_timer) as second:
        blocked = first.enqueue(ds.Task("seven", cpu=lambda: 7))
        assert is_blocked.wait(30)
        second.enqueue(ds.Task("release", cpu=has_run.set))
        assert blocked.result(30) == 7
