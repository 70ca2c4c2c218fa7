"""Start, Ctrl-C, fork and exit, each in a real interpreter."""

import gc
import os
import subprocess
import sys
import textwrap
import threading

import pytest
from manual import eventually

import dselect as ds

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and fork")

PRELUDE = """
import os, signal, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import dselect as ds

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.

def interrupt_in(seconds):
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
"""


def python(script):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done


def test_import_starts_no_driver_and_no_thread():
    done = python(
        "print(threading.active_count(), {'pyopencl', 'anyio', 'rich', 'sqlite3'} & set(sys.modules))"
    )
    assert done.stdout == "1 set()\n"


def test_exit_finishes_open_work_without_retries_and_logs_unread_errors():
    done = python("""
        def step(n):
            time.sleep(0.05)
            print(n)
            policy.submit(task, n + 1) if n < 2 else 1 / 0
        task = ds.Task("step", cpu=step, retries=3)
        policy = ds.RoundRobinPolicy([ThreadPoolExecutor(1)])
        policy.submit(task, 0)
    """)
    assert done.stdout.split() == ["0", "1", "2"]
    assert "nobody read its error" in done.stderr


@pytest.mark.parametrize("raised", ["error", "ValueError() from error", "ExceptionGroup('all', [error])"])
def test_an_error_that_the_collector_logs_leaves_the_parser_alone(raised):
    """The collector may run inside `ast.parse`, which early 3.11s cannot enter twice."""
    done = python(f"""
        import gc, json
        def fail():
            try:
                json.loads("{{")
            except ValueError as caught:
                error = caught
            raise {raised}
        parsed = []
        sys.addaudithook(lambda event, args: event == "compile" and parsed.append(args))
        gc.disable()
        with ThreadPoolExecutor(1) as pool:
            cycle = [ds.RoundRobinPolicy([pool])]
            cycle += [cycle, cycle[0].submit(ds.Task("fail", cpu=fail))]
        del cycle, parsed[:]
        gc.collect()
        print(len(parsed), file=sys.stderr)
    """)
    assert "nobody read its error" in done.stderr
    assert "return _default_decoder.decode(s)" in done.stderr
    assert done.stderr.splitlines()[-1] == "0"


def test_exit_does_not_wait_for_a_job_that_its_back_end_has_dropped():
    done = python("""
        class Forgetful(ds.BackendBase):
            accepts = submit = lambda *args: True
        print(ds.RoundRobinPolicy(["a"], backend=Forgetful()).submit(str).done())
    """)
    assert done.stdout == "False\n"


@posix
def test_a_forked_child_is_refused_and_exits_cleanly():
    done = python("""
        release = threading.Event()
        with ds.RoundRobinPolicy([ThreadPoolExecutor(1)]) as policy:
            executor = policy.executor()
            blocked = executor.submit(release.wait)
            if os.fork() == 0:
                executor.shutdown()
                assert "fork" in str(blocked.exception())
                try:
                    policy.submit(str)
                except RuntimeError as error:
                    sys.exit(0 if "fork" in str(error) else 1)
            print(os.wait()[1])
            release.set()
    """)
    assert done.stdout == "0\n"


@posix
@pytest.mark.parametrize(
    "wait",
    ["policy.submit(block)", "first.result()", "policy.submission_group().wait()", "policy.close()", "pass"],
)
def test_ctrl_c_interrupts_a_wait_and_leaves_with_at_once(wait):
    done = python(f"""
        release = threading.Event()
        block = ds.Task("block", cpu=release.wait)
        try:
            with ds.RoundRobinPolicy([ThreadPoolExecutor(1)], capacity=2) as policy:
                first, second = policy.submit(block), policy.submit(block)
                interrupt_in(0.1)
                {wait}
        except KeyboardInterrupt:
            release.set()
            print(first.result(), second.cancelled())
    """)
    assert done.stdout == "True True\n"


@posix
@pytest.mark.parametrize("task", ["ds.Task('t', cpu=int)", "lambda pool: 0"])
def test_ctrl_c_at_random_moments_loses_no_capacity(task):
    done = python(f"""
        import random
        random.seed(1)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        task = {task}
        policy = ds.DynamicLoadPolicy([ThreadPoolExecutor(1)], capacity=2, submit_timeout=10)
        for _ in range(1500):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-4))
                while True:
                    policy.submit(task), policy.submit(task), policy.submit_and_wait(task)
            except KeyboardInterrupt:
                pass
        print(policy.submission_group().wait(10), policy.stats()["cpu0"].in_flight, flush=True)
        os._exit(0)
    """)
    assert done.stdout == "True 0\n"


def test_a_dropped_policy_finishes_its_work_and_its_threads_end():
    before = set(threading.enumerate())
    task = ds.Task("one", cpu=lambda: 1, opencl=lambda queue: 1)
    policy = ds.RoundRobinPolicy()
    submissions = [policy.submit(task) for _ in range(4)]
    del policy
    assert [submission.result(10) for submission in submissions] == [1] * 4
    del submissions
    eventually(lambda: gc.collect() >= 0 and set(threading.enumerate()) <= before)


def test_exit_finishes_a_chain_on_a_process_pool_that_was_imported_late():
    done = python("""
        from concurrent.futures import ProcessPoolExecutor
        policy, last = ds.RoundRobinPolicy([ProcessPoolExecutor(1)]), 0
        for _ in range(5):
            last = policy.enqueue(ds.Task("abs", cpu=abs), last)
        last.add_done_callback(lambda last: print(last.result()))
    """)
    assert done.stdout == "0\n"


def test_a_thread_that_outlives_the_main_one_can_go_on_with_a_policy_that_has_been_used():
    done = python("""
        os.environ["DSELECT_DEVICES"] = "cpu"
        policy, task = ds.RoundRobinPolicy(), ds.Task("abs", cpu=abs)
        policy.submit(task, -1).result()
        def serve():
            threading.main_thread().join()
            print(policy.submit(task, -2).result())
        threading.Thread(target=serve).start()
    """)
    assert done.stdout == "2\n"


@posix
def test_a_program_that_ignores_its_children_is_not_aborted(cl_device):
    done = python("""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        import numpy as np
        from dselect.gemm import gemm
        with ds.RoundRobinPolicy() as policy:
            a = np.ones((3, 5), "f4")
            ran = [policy.submit(gemm, a, a.T, epilogue=lambda z: z * z - z) for _ in range(2)]
        print({each.result().item(0) for each in ran})
    """)
    assert done.stdout == "{20.0}\n"
