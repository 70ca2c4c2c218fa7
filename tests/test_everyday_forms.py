"""`@ds.task`, `policy.executor()`, types, and the first mistakes that people make."""

import asyncio
import functools
import importlib
import pickle
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

import dselect as ds


@ds.task(work=abs)
def square(x):
    """Multiplies."""
    return x * x


@square.register("manual")
def _(resource, x):
    return "plain"


@square.register("manual", variant="tiled")
def _(resource, x):
    return "tiled"


@ds.task
@functools.cache
def negate(x):
    return -x


@negate.register("cpu", variant="subtracted")
def _(x):
    return 0 - x


@negate.register("manual")
def _(resource, x):
    return "tiled"


class Scaler:
    factor = 3
    borrowed = square

    @ds.task(work=lambda self, x: self.factor * x, accepts=lambda resource, self, x: None)
    def scale(self, x):
        return self.factor * x

    @scale.register("manual")
    def _(resource, self, x):
        return resource, self.factor * x


@pytest.fixture
def policy():
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b, ds.EarliestFinishPolicy([a, b]) as policy:
        yield policy


def test_a_decorated_function_is_a_named_task_that_can_still_be_called(policy):
    assert (square.name, square.__doc__) == (f"{__name__}.square", "Multiplies.")
    assert square(3) == policy.submit_and_wait(square, 3) == 9
    assert ds.task(name="mine")(abs).name == "mine"
    assert ds.task(functools.partial(pow, 2))(3) == 8
    with pytest.raises(TypeError, match="name='blur'"):
        ds.task("blur")
    with pytest.raises(TypeError, match="no cpu implementation"):
        ds.Task("device only", opencl=id)()


def test_register_adds_variants_to_the_task_itself(manual):
    submission = ds.RoundRobinPolicy(["a"], backend=manual).submit(square, 1)
    manual.finish()
    assert (submission.variant, submission.result(0), _("a", 1)) == ("default", "plain", "tiled")


def test_a_decorated_method_takes_its_instance(policy, manual):
    scaler = Scaler()
    assert scaler.scale(2) == policy.enqueue(scaler.scale.options(priority=1), 2).result() == 6
    assert (policy.submit_and_wait(Scaler.scale, scaler, 2), scaler.borrowed(2)) == (6, 4)
    submission = ds.RoundRobinPolicy(["a"], backend=manual).submit(scaler.scale, 2)
    manual.finish()
    assert submission.result(0) == ("a", 6)


def test_a_decorated_task_pickles():
    assert pickle.loads(pickle.dumps(square)) is square
    with ProcessPoolExecutor(1, get_context("spawn")) as pool, ds.FixedResourcePolicy([pool]) as policy:
        assert policy.submit_and_wait(square.options(priority=1), 4) == 16
        assert policy.submit_and_wait(Scaler().scale, 4) == 12
        with ds.AutoTunePolicy([pool]) as tuning:
            ran = [tuning.submit(negate, 1) for _ in range(6)]
    assert {(each.variant, each.result()) for each in ran} == {("default", -1), ("subtracted", -1)}


SCRIPT = """
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
import dselect as ds

@ds.task(work=lambda x: x)
def scale(x):
    return x

@scale.register("cpu")
def _(x):
    return 2 * x

def register_locally():
    scale.register("cpu")(lambda x: 4 * x)

if __name__ == "__main__":
    with ProcessPoolExecutor(1, get_context("spawn")) as pool, ds.FixedResourcePolicy([pool]) as policy:
        print(pool.submit(scale, 1).result())

        @scale.register("cpu")
        def _(x):
            return 3 * x

        print(policy.submit(scale, 1).exception())
        register_locally()
        try:
            policy.submit(scale, 1)
        except ds.NoResourceError as error:
            print(error)
        print(pool.submit(abs, -5).result())
"""


def test_a_worker_never_runs_another_function_in_place_of_one_that_it_lacks(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=60
    )
    imported, unregistered, local, afterwards = done.stdout.splitlines()
    assert (imported, afterwards) == ("2", "5")
    assert "register it at the top level" in unregistered
    assert "cannot be pickled" in local


MODULES = {
    "tasks": "import dselect\n@dselect.task\ndef which(): return 'default'",
    **{
        name: f"from tasks import which\n@which.register('cpu', variant='{name}')\ndef _(): return '{name}'"
        for name in ("first", "second")
    },
}


def test_a_worker_finds_variants_that_other_modules_have_registered(tmp_path, monkeypatch):
    for name, text in MODULES.items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    tasks, *_ = map(importlib.import_module, MODULES)
    with (
        ProcessPoolExecutor(1, get_context("spawn"), importlib.import_module, ["second"]) as pool,
        ds.AutoTunePolicy([pool]) as policy,
    ):
        ran = [policy.submit(tasks.which) for _ in range(9)]
    assert {(each.variant, each.result()) for each in ran} == {(x, x) for x in ("default", "first", "second")}


def test_the_executor_serves_asyncio_and_dask(policy):
    dask = pytest.importorskip("dask")

    async def main():
        return await asyncio.get_running_loop().run_in_executor(policy.executor(), pow, 2, 5)

    assert asyncio.run(main()) == 32
    total = dask.delayed(sum)([dask.delayed(abs)(-n) for n in range(10)])
    assert total.compute(scheduler=policy.executor()) == 45
    assert sum(each.completed for each in policy.stats().values()) > 2


def test_shutting_the_executor_down_ends_its_own_work_and_no_other(policy):
    release = threading.Event()
    other = policy.enqueue(ds.Task("gate", cpu=release.wait))
    executor = policy.executor()
    stuck = executor.submit(abs, other)
    executor.shutdown(cancel_futures=True)
    with policy.executor() as executor:
        squares = executor.map(square, range(4))
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)
    assert (list(squares), stuck.cancelled(), other.done()) == ([0, 1, 4, 9], True, False)
    release.set()


def test_shutting_the_executor_down_waits_for_callbacks_but_not_for_its_own(policy):
    release, saved = threading.Event(), []

    def save(submission):
        executor.shutdown()
        time.sleep(0.02)
        saved.append(submission.result())

    with policy.executor() as executor:
        executor.submit(release.wait).add_done_callback(save)
        release.set()
    assert saved == [True]


def test_a_task_can_shut_down_its_own_executor(policy):
    executor = policy.executor()
    assert executor.submit(executor.shutdown).exception(10) is None


def test_a_callback_can_wait_for_a_task_that_shuts_the_executor_down(policy):
    def shut_down(_):
        errors.append(policy.submit(ds.Task("shut down", cpu=executor.shutdown)).exception(10))

    executor, release, errors = policy.executor(), threading.Event(), []
    executor.submit(release.wait).add_done_callback(shut_down)
    release.set()
    policy.submission_group().wait()
    assert errors == [None]


def test_a_plain_function_given_to_submit_explains_itself(policy):
    with pytest.raises(TypeError, match=r"sort is not a Task.*first argument"):
        policy.submit_and_wait(np.sort, np.ones(3))
    with pytest.raises(ValueError, match="norm is not a Task"):
        policy.submit_and_wait(np.linalg.norm, np.eye(2))
    assert not hasattr(policy.submit(lambda x: int("x")).exception(), "__notes__")
    assert not hasattr(policy.submit(lambda executor: executor.nothing).exception(), "__notes__")


def test_a_blocking_launcher_that_keeps_to_one_resource_gets_one_warning():
    with (
        pytest.warns(ds.DselectWarning, match="blocks until") as heard,
        ThreadPoolExecutor(1) as pool,
        ds.DynamicLoadPolicy([pool, "b"]) as policy,
    ):
        policy.submit_and_wait(square, 2)
        for _ in range(20):
            policy.submit(lambda resource: time.sleep(0.002))
    assert [each.filename for each in heard] == [__file__]
    with warnings.catch_warnings(action="error"), ds.RoundRobinPolicy(["a", "b"]) as policy:
        for _ in range(20):
            policy.submit(lambda resource: time.sleep(0.002))


TYPED = """
from typing import Any, assert_type
import numpy as np
from numpy.typing import NDArray
import dselect as ds
from dselect.gemm import matmul

@ds.task
def text(x: int) -> str: return str(x)
@ds.task(retries=1)
def size(x: str) -> int: return len(x)

def use(policy: ds.PolicyBase, untyped: ds.Task) -> None:
    assert_type(policy.submit_and_wait(text, 1), str)
    assert_type(policy.submit_and_wait(ds.Task("size", cpu=size.__call__).options(priority=1), "a"), int)
    assert_type(policy.enqueue(size, policy.submit(text, 1)), ds.Submission[int])
    assert_type(size("a"), int)
    assert_type(policy.submit_and_wait(untyped, 1), Any)
    assert_type(policy.submit_and_wait(ds.Task("device", opencl=print), 1), Any)
    policy.submit_and_wait(lambda queue, x: x, 1)
    policy.submit_and_wait(text, "a")  # type: ignore[call-overload]
    policy.submit_and_wait(text)  # type: ignore[call-overload]
    policy.enqueue(print)  # type: ignore[arg-type]

def multiply(a: NDArray[np.float32], weights: ds.Resident) -> None:
    assert_type(matmul(a, weights, epilogue=np.exp), NDArray[Any])
    assert_type(matmul(a, weights, keep=True), ds.Resident)
    assert_type(matmul(a, weights, a), NDArray[np.float32])
    matmul(a, weights, mask_block=0.5)  # type: ignore[call-overload]
"""


@pytest.mark.analysis
def test_mypy_knows_the_types_of_tasks_and_their_results(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "typed.py").write_text(TYPED)
    command = [
        "-m",
        "mypy",
        "--strict",
        "--follow-imports=silent",
        "--cache-dir",
        tmp_path,
        tmp_path / "typed.py",
    ]
    ran = subprocess.run(
        [sys.executable, *command], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
