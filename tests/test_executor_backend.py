import contextvars
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from urllib.error import HTTPError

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


@pytest.mark.parametrize("make_pool", [ThreadPoolExecutor, process_pool])
@pytest.mark.parametrize("work", [ds.Task("t", cpu=int), lambda pool: pool.submit(int)])
def test_a_pool_that_has_been_shut_down_is_rested(make_pool, work):
    closed = make_pool()
    closed.shutdown()
    with ThreadPoolExecutor(1) as healthy, ds.DynamicLoadPolicy([closed, healthy]) as policy:
        errors = [error for _ in range(30) if (error := policy.submit(work).exception(10))]
    assert 3 <= len(errors) < 10
    assert all(isinstance(error, RuntimeError) and "after shutdown" in str(error) for error in errors)


def test_a_pool_is_not_blamed_for_one_that_its_task_has_shut_down():
    inner = ThreadPoolExecutor()
    inner.shutdown()
    with ThreadPoolExecutor(1) as pool, ds.FixedResourcePolicy([pool]) as policy:
        assert type(policy.submit(ds.Task("t", cpu=inner.submit), int).exception(10)) is RuntimeError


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


class Wrapper(Executor):
    """Another library's executor, of which dselect knows nothing."""

    def __init__(self, pool):
        self.submit = pool.submit


def test_out_is_filled_on_an_unknown_executor_of_threads():
    out = np.zeros(2)
    with ThreadPoolExecutor(1) as pool, ds.FixedResourcePolicy([Wrapper(pool)]) as policy:
        for _ in range(2):
            policy.submit_and_wait(ds.Task("increment", cpu=increment), out)
    assert out.tolist() == [2, 2]


def test_out_on_an_unknown_executor_of_processes_is_refused_or_goes_elsewhere(processes):
    out, task = np.zeros(2), ds.Task("increment", cpu=increment)
    with (
        ds.FixedResourcePolicy([Wrapper(processes)]) as policy,
        pytest.raises(ds.NoResourceError, match="out="),
    ):
        policy.submit_and_wait(task, out)
    with ThreadPoolExecutor(1) as threads, ds.RoundRobinPolicy([Wrapper(processes), threads]) as policy:
        for _ in range(2):
            policy.submit_and_wait(task, out=out)
    assert out.tolist() == [2, 2]


def test_a_buffer_as_out_is_refused_by_a_process_pool(processes):
    with ds.FixedResourcePolicy([processes]) as policy, pytest.raises(ds.NoResourceError, match="out="):
        policy.submit(ds.Task("increment", cpu=increment), out=bytearray(2))


def test_a_task_in_this_process_sees_a_copy_of_its_callers_context_variables(queue):
    request = contextvars.ContextVar("request")
    task = ds.Task("swap", cpu=lambda: request.set("new").old_value, opencl=lambda queue: request.get())
    request.set("the caller's")
    with ThreadPoolExecutor(1) as pool, ds.RoundRobinPolicy([pool, Wrapper(pool), queue]) as policy:
        assert [policy.submit_and_wait(task) for _ in range(3)] == [request.get()] * 3 == ["the caller's"] * 3


def test_enqueued_tasks_chain_on_processes_and_can_be_cancelled_until_they_leave(processes):
    add = ds.Task("add", cpu=np.add, staged=True)
    with ds.EarliestFinishPolicy([processes]) as policy:
        policy.enqueue(ds.Task("sleep", cpu=time.sleep), 0.3)
        unwanted = policy.enqueue(ds.Task("exit", cpu=os._exit), 1)
        two = policy.enqueue(add, np.ones(3), 1)
        assert unwanted.cancel()
        assert policy.enqueue(add, two, two).result(20).get().tolist() == [4, 4, 4]


class Picky(Exception):
    def __init__(self, row, *, column):
        super().__init__(f"bad cell {row}:{column}")
        self.row = row
        self.lock = threading.Lock()


class Missing(FileNotFoundError):
    def __init__(self, path):
        super().__init__(2, "gone", path)


class Falsy(Exception):
    def __len__(self):
        return 0


class Slotted(Exception):
    __slots__ = ("row",)

    def __init__(self):
        self.row = 3


@dataclass(frozen=True)
class Frozen(Exception):
    row: int


ERRORS = {
    "picky": lambda: Picky(3, column=4),
    "os": lambda: Missing("f"),
    "falsy": Falsy,
    "slots": Slotted,
    "frozen": lambda: Frozen(row=3),
    "group": lambda: ExceptionGroup("two", [Picky(3, column=4), KeyError("k")]),
    "unicode": lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
    "import": lambda: ImportError("no such", name="module"),
    "attribute": lambda: AttributeError("no such", name="field"),
    "http": lambda: HTTPError("address", 404, "not found", {}, None),
    "exit": lambda: SystemExit(3),
    "stop": lambda: StopIteration(5),
}


def raise_error(name):
    raise ERRORS[name]() from KeyError("why")


def facts(error):
    names = ("row", "errno", "filename", "name", "code", "value", "reason")
    members = [facts(member) for member in getattr(error, "exceptions", ())]
    return type(error), str(error), [getattr(error, name, None) for name in names], members


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_arrives_from_a_process_as_from_a_thread(processes, name):
    with ds.FixedResourcePolicy([processes]) as policy:
        error = policy.submit(ds.Task("raise", cpu=raise_error), name).exception(20)
    assert facts(error) == facts(ERRORS[name]())
    assert facts(error.__cause__) == facts(KeyError("why"))
    assert not error or "in raise_error" in "".join(traceback.format_exception(error))  # It skips falsy ones.


def return_error(name):
    return ERRORS[name]()


def test_an_error_that_is_returned_does_not_break_the_pool(processes):
    with ds.FixedResourcePolicy([processes]) as policy:
        returned = policy.submit_and_wait(ds.Task("return", cpu=return_error), "os")
    assert facts(returned) == facts(Missing("f"))


class Response(Exception):
    def __getattr__(self, name):
        return self.args[0][name]


def raise_response():
    raise Response({"status": 404})


def test_an_error_that_python_cannot_format_does_not_break_the_pool(processes):
    with ds.FixedResourcePolicy([processes]) as policy:
        error = policy.submit(ds.Task("raise", cpu=raise_response)).exception(20)
    assert (type(error), error.status) == (Response, 404)
    assert "in raise_response" in str(error.__cause__)


def raise_what_cannot_travel():
    class Local(ValueError):
        pass

    raise Local("held", threading.Lock())


def test_an_error_of_a_class_that_cannot_travel_arrives_as_its_base(processes):
    with ds.FixedResourcePolicy([processes]) as policy, pytest.raises(ValueError, match=r"held.*lock"):
        policy.submit_and_wait(ds.Task("raise", cpu=raise_what_cannot_travel))


def test_a_thread_that_outlives_the_main_one_can_still_use_every_discovered_resource(cl_device):
    code = """if True:
        import threading, dselect as ds
        def serve():
            threading.main_thread().join()
            with ds.RoundRobinPolicy() as policy:
                task = ds.Task("kind", cpu=lambda: "cpu", opencl=lambda queue: "opencl")
                print(policy.submit_and_wait(task), policy.submit_and_wait(task))
        threading.Thread(target=serve).start()
    """
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert child.stdout == "cpu opencl\n", child.stderr
