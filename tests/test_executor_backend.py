import multiprocessing
import os
import threading
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from manual import counts

import dselect as ds
from dselect.backends.executor import ExecutorBackend


def process_pool():
    return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module")
def processes():
    with process_pool() as pool:
        yield pool


def chained_pid():
    return ds.Task("pid", cpu=os.getpid).run(ds.current_resource())


def increment(out):
    out += 1


def die_unless_in(pid):
    return pid if os.getpid() == pid else os._exit(1)


def test_a_launcher_runs_here_and_its_future_or_value_is_the_result():
    with ThreadPoolExecutor(1) as pool, ds.FixedResourcePolicy([pool]) as policy:
        assert policy.submit(lambda pool: threading.get_ident()).result(0) == threading.get_ident()
        assert policy.submit_and_wait(lambda pool, n: pool.submit(abs, n), -2) == 2
        with pytest.raises(ZeroDivisionError):
            policy.submit_and_wait(lambda pool: pool.submit(divmod, 1, 0))
        future = Future()
        submission = policy.submit(lambda pool: future)
        future.cancel()
        assert submission.cancelled()


def test_a_launchers_time_leaves_out_the_wait_behind_others():
    class Clocked(ExecutorBackend):
        time = 0.0

        def read_clock(self):
            return self.time

    backend, futures = Clocked(), [Future() for _ in range(4)]
    with ThreadPoolExecutor(2) as pool, ds.FixedResourcePolicy([pool], backend=backend) as policy:
        for future in futures:
            policy.submit(lambda pool, future: future, future)
        for future, backend.time in zip(futures, (1.0, 1.0, 2.0, 2.0), strict=True):
            future.set_result(None)
    assert policy.stats()["cpu0"].busy_seconds == 4


def test_shutting_the_executor_down_ends_every_submission():
    started, release = threading.Event(), threading.Event()
    task = ds.Task("block", cpu=lambda: (started.set(), release.wait(10)))
    pool = ThreadPoolExecutor(1)
    with ds.FixedResourcePolicy([pool]) as policy:
        _, queued = policy.submit(task), policy.submit(task)
        started.wait(10)
        pool.shutdown(wait=False, cancel_futures=True)
        assert queued.cancelled()
        assert "after shutdown" in str(policy.submit(task).exception())
        release.set()
    assert counts(policy) == (3, 1, 1, 1, 0)


def test_a_broken_thread_pool_fails_its_tasks():
    with ThreadPoolExecutor(1, initializer=lambda: 1 / 0) as pool, ds.FixedResourcePolicy([pool]) as policy:
        assert isinstance(policy.submit(ds.Task("t", cpu=int)).exception(10), BrokenExecutor)


def test_tasks_run_and_chain_in_another_process(processes):
    with ds.FixedResourcePolicy([processes]) as policy:
        assert policy.submit_and_wait(ds.Task("chain", cpu=chained_pid)) != os.getpid()
        with pytest.raises(ValueError, match="invalid literal"):
            policy.submit_and_wait(ds.Task("parse", cpu=int), "x")
        with pytest.raises(TypeError, match="pickle"):
            policy.submit_and_wait(ds.Task("id", cpu=id), threading.Lock())


def test_what_cannot_cross_to_a_process_runs_here_or_is_refused(processes):
    out = np.zeros(2)
    calls = [
        (ds.Task("add", cpu=np.add), (1, 2), {"out": out}),
        (ds.Task("increment", cpu=increment), (out,), {}),
        (ds.Task("local", cpu=lambda: 1), (), {}),
    ]
    with ThreadPoolExecutor(1) as threads:
        for (task, args, kwargs), words in zip(calls, ("out=", "out=", "cannot be pickled"), strict=True):
            with ds.RoundRobinPolicy([processes]) as policy, pytest.raises(ds.NoResourceError, match=words):
                policy.submit(task, *args, **kwargs)
            with ds.RoundRobinPolicy([processes, threads]) as policy:
                assert policy.submit(task, *args, **kwargs).resource is threads
    assert out.tolist() == [4, 4]


def test_a_killed_pool_process_is_a_fault_that_retries_survive():
    task = ds.Task("die", cpu=die_unless_in, retries=1)
    with process_pool() as doomed, ThreadPoolExecutor(1) as threads:
        with ds.DynamicLoadPolicy({"doomed": doomed, "threads": threads}) as policy:
            assert [policy.submit_and_wait(task, os.getpid()) for _ in range(6)] == [os.getpid()] * 6
        assert 3 <= policy.stats()["doomed"].failed < 6


def test_default_back_end_waits_off_the_submitting_thread():
    event = threading.Event()
    with ds.FixedResourcePolicy([object()]) as policy:
        submission = policy.try_submit(lambda resource: event)
        assert not submission.done()
        assert policy.submit(lambda resource: 5).result(0) == 5
        event.set()
        assert submission.result(10) is event
