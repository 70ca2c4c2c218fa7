import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from manual import counts, manual_task

import dselect as ds


@pytest.fixture
def key_of(manual):
    class Spy(ds.PolicyBase):
        def try_select_impl(self, request):
            self.key = request.key

    spy = Spy(["a"], backend=manual)

    def key_of(task, *args, **kwargs):
        spy.try_submit(task, *args, **kwargs)
        hash(spy.key)
        return spy.key

    return key_of


def test_default_key_uses_shapes_dtypes_and_discrete_scalars(key_of):
    task = manual_task()
    calls = [
        (np.zeros(3),), (np.zeros(4),), (np.zeros(3, "f4"),), (1,), (2,), ("x",), ("y",), ((2, 3),),
        ((2, 4),), (np.True_, 0), (np.False_, 0), ([0.5] * 100,), ([0.5] * 200,),
    ]  # fmt: skip
    assert len({key_of(task, *args) for args in calls}) == len(calls)
    assert key_of(task, np.ones(3), 0.5, object()) == key_of(task, np.zeros(3), 0.7, object())
    assert key_of(task, np.int32(5), a=1, b=2) == key_of(task, 5, b=2, a=1)


def test_work_stands_in_for_scalars(key_of):
    task = manual_task(work=lambda size, frame: size)
    assert key_of(task, 10, 1) == key_of(task, 10, 2) != key_of(task, 11, 1)


def test_a_launcher_is_known_by_its_code(key_of):
    def make(captured):
        return lambda resource, n: captured

    wrapper = functools.wraps(make(0))(lambda *args: None)
    assert (
        key_of(make(1), 5)
        == key_of(make(2), 5)
        == key_of(wrapper, 5)
        == key_of(functools.partial(make(3), 5))
    )
    assert key_of(make(1), 5) != key_of(lambda resource, n: 0, 5)


def test_keys_stay_small_and_keep_nothing_alive(key_of):
    array = np.zeros(3)
    alive = weakref.ref(array)
    cyclic = [array]
    cyclic.append(cyclic)
    key = key_of(functools.partial(lambda *args: None, array), cyclic, "x" * 10**6)
    del array, cyclic
    gc.collect()
    assert alive() is None
    assert len(repr(key)) < 1000


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"work": lambda: 1 / 0}, ZeroDivisionError, "division"),
        ({"key": lambda: {}["k"]}, KeyError, "k"),
        ({"work": lambda: "big"}, TypeError, "return a number"),
        ({"key": list}, TypeError, "unhashable"),
        ({"accepts": lambda resource: True}, TypeError, "return None to accept"),
    ],
)
def test_rejected_arguments_raise_at_submit(manual, options, error, words):
    policy = ds.RoundRobinPolicy(["a"], backend=manual)
    with pytest.raises(error, match=words):
        policy.submit(manual_task(**options))
    assert counts(policy) == (0, 0, 0, 0, 0)


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        (len, {}, TypeError),
        ("", {}, ValueError),
        ("t", {"cpu": 3}, TypeError),
        ("t", {"retries": -1}, ValueError),
    ],
)
def test_a_malformed_task_is_refused(name, options, error):
    with pytest.raises(error, match="must"):
        ds.Task(name, **options)


def test_extend_leaves_the_original_alone(manual):
    original = ds.Task("t")
    policy = ds.RoundRobinPolicy(["a"], backend=manual)
    submission = policy.submit(original.extend(manual=lambda resource, n: resource * n), 2)
    manual.finish()
    assert submission.result() == "aa"
    with pytest.raises(ds.NoResourceError, match=r"extend\(manual="):
        policy.submit(original, 2)


def test_run_chains_steps_on_the_current_resource():
    double = ds.Task("double", cpu=lambda n: 2 * n)
    twice = ds.Task(
        "twice", cpu=lambda n: double.run(ds.current_resource(), double.run(ds.current_resource(), n))
    )
    with ThreadPoolExecutor(1) as pool, ds.RoundRobinPolicy([[pool]], adapter=lambda box: box[0]) as policy:
        assert policy.submit_and_wait(twice, 1) == twice.run(pool, 1) == 4
        with pytest.raises(ds.NoResourceError, match="too big"):
            ds.Task("picky", cpu=int, accepts=lambda resource: "too big").run(pool)


def test_run_finds_a_custom_back_end(manual):
    ds.RoundRobinPolicy(["a"], backend=manual)
    assert manual_task().run("a") == "a"


def test_current_resource_outside_a_task_is_an_error():
    with pytest.raises(RuntimeError, match="outside a task"):
        ds.current_resource()
