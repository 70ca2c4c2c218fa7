import concurrent.futures as cf
import gc
import threading
import traceback
import weakref

import numpy as np
import pytest
from manual import counts, manual_task

import dselect as ds


@pytest.fixture
def policy():
    with cf.ThreadPoolExecutor(1) as pool, ds.RoundRobinPolicy({"pool": pool}) as policy:
        yield policy


@pytest.fixture
def blocker(policy):
    """Occupies the pool's one worker until the event is set."""
    started, release = threading.Event(), threading.Event()
    submission = policy.submit(ds.Task("block", cpu=lambda: (started.set(), release.wait(10))))
    started.wait(10)
    yield submission, release
    release.set()


class Falsy(Exception):
    def __len__(self):
        return 0


ECHO = ds.Task("echo", cpu=lambda value=None, **kwargs: value)


def test_submissions_work_with_the_standard_library(policy):
    submissions = [policy.submit(ECHO, n) for n in range(5)]
    assert sorted(done.result() for done in cf.as_completed(submissions, timeout=10)) == [0, 1, 2, 3, 4]


def test_any_keyword_reaches_the_task(policy):
    assert policy.submit_and_wait(ds.Task("keywords", cpu=dict), task=1, self=2) == {"task": 1, "self": 2}


@pytest.mark.parametrize(
    "error", [KeyError("k"), TimeoutError(), SystemExit(3), KeyboardInterrupt(), Falsy()]
)
def test_a_tasks_error_lands_with_its_type_and_traceback(policy, error):
    def explode():
        raise error

    submission = policy.submit(ds.Task("explode", cpu=explode))
    assert submission.wait(10) is True
    assert submission.exception() is error
    with pytest.raises(type(error)):
        submission.result()
    assert "in explode" in "".join(traceback.format_exception(error))
    assert counts(policy) == (1, 0, 1, 0, 0)


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_in_a_launcher_also_propagates(policy, interrupt):
    def launcher(pool):
        raise interrupt

    with pytest.raises(interrupt):
        policy.submit(launcher)
    assert counts(policy) == (1, 0, 1, 0, 0)


def test_only_a_queued_task_can_be_cancelled(policy, blocker):
    running, release = blocker
    ran = []
    queued = policy.submit(ds.Task("never", cpu=ran.append), 1)
    launched = policy.submit(lambda pool: pool.submit(int))
    assert (running.running(), queued.running(), queued.wait(0)) == (True, False, False)
    assert (running.cancel(), launched.cancel(), queued.cancel(), queued.cancel()) == (
        False,
        False,
        True,
        True,
    )
    assert cf.wait([queued], timeout=0).done == {queued}
    assert counts(policy) == (3, 0, 0, 1, 2)
    release.set()
    policy.close()
    assert ran == []


def test_cancel_racing_with_the_worker_has_one_winner(policy):
    ran = []
    task = ds.Task("append", cpu=ran.append)
    kept = [n for n in range(2000) if not policy.submit(task, n).cancel()]
    policy.close()
    assert ran == kept
    assert counts(policy) == (2000, len(kept), 0, 2000 - len(kept), 0)


def test_counts_and_capacity_are_settled_before_callbacks(manual):
    policy = ds.RoundRobinPolicy(["a"], backend=manual, capacity=1)
    seen = []
    policy.submit(manual_task()).add_done_callback(lambda _: seen.append(counts(policy)))
    manual.time = 2.0
    manual.jobs.pop().finish(None, seconds=1.5)
    assert seen == [(1, 1, 0, 0, 0)]
    assert policy.stats()["manual0"].busy_seconds == 1.5


def test_callbacks_run_outside_the_lock(manual):
    policy = ds.RoundRobinPolicy(["a"], backend=manual)
    seen = []
    with cf.ThreadPoolExecutor(1) as other:
        policy.submit(manual_task()).add_done_callback(
            lambda _: seen.append(other.submit(policy.stats).result(5))
        )
        manual.finish()
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("fails", "as_launcher"), [(False, False), (True, False), (False, True), (True, True)]
)
def test_a_finished_submission_keeps_no_argument_alive(policy, fails, as_launcher):
    def body(*args):
        return 1 / (not fails)

    argument = np.zeros(4)
    alive = weakref.ref(argument)
    submission = policy.submit(body if as_launcher else ds.Task("body", cpu=body), argument)
    del argument
    policy.submit_and_wait(ECHO)
    gc.collect()
    assert alive() is None
    assert (submission.exception() is not None) == fails


def test_close_logs_only_the_errors_that_nobody_read(policy, caplog):
    divide = ds.Task("divide", cpu=lambda n: n / 0)
    policy.submit(divide, 1).wait()
    policy.submit(divide, 2).exception()
    with pytest.raises(ZeroDivisionError):
        policy.submit_and_wait(divide, 3)
    caplog.clear()
    policy.close()
    assert [record.getMessage()[:30] for record in caplog.records] == ["task 'divide' failed on 'pool'"]


def test_explain_says_why_others_were_left_out(manual):
    policy = ds.DynamicLoadPolicy({r: r for r in "abc"}, backend=manual, capacity=1)
    task = manual_task(accepts=lambda resource: "is too small" if resource == "c" else None)
    policy.submit(task)
    text = policy.submit(task).explain()
    assert "chose 'b'" in text
    assert "'a' was at capacity" in text
    assert "'c' is too small" in text
