import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from manual import ManualBackend, manual_task

import dselect as ds


def test_equal_and_unhashable_resources_stay_apart():
    first, second = [], []
    with ds.RoundRobinPolicy([first, second]) as policy:
        policy.submit(list.append, 1)
        policy.submit(list.append, 2)
    assert (first, second) == ([1], [2])
    assert list(policy.stats()) == ["resource0", "resource1"]


def test_launchers_see_the_users_resource_and_bare_executors_skip_the_adapter():
    with ThreadPoolExecutor(1) as inner, ThreadPoolExecutor(1) as bare:
        box = SimpleNamespace(pool=inner)
        with ds.RoundRobinPolicy([box, bare], adapter=lambda resource: resource.pool) as policy:
            assert policy.resources == [box, bare]
            assert policy.submit_and_wait(lambda resource: resource.pool.submit(pow, 2, 3)) == 8
            where = ds.Task("where", cpu=ds.current_resource)
            assert [policy.submit_and_wait(where) for _ in range(2)] == [bare, box]


def test_deferred_policy_works_only_after_one_initialize():
    policy = ds.RoundRobinPolicy(ds.DEFERRED)
    for use in (lambda: policy.submit(str), policy.stats, lambda: policy.resources, policy.submission_group):
        with pytest.raises(RuntimeError, match="initialize"):
            use()
    with pytest.raises(ValueError, match="at least one"):
        policy.initialize([])
    policy.initialize(["a"])
    assert policy.submit_and_wait(str) == "a"
    with pytest.raises(RuntimeError, match="only once"):
        policy.initialize(["b"])


@pytest.mark.parametrize(
    ("resources", "options", "error", "words"),
    [
        ([], {}, ValueError, "at least one"),
        ("cpu", {}, TypeError, "put it in a list"),
        (range(5000), {}, ValueError, "limit of 4096"),
        (["a"], {"capacity": 0}, ValueError, "capacity"),
        (["a"], {"capacity": 1.5}, ValueError, "capacity"),
        ({"a": 1}, {"capacity": {"a": -1}}, ValueError, "capacity"),
        ({"a": 1}, {"capacity": {"b": 1}}, ValueError, r"unknown resources \['b'\]"),
        (["a"], {"submit_timeout": -1}, ValueError, "submit_timeout"),
        (["a"], {"submit_timeout": float("nan")}, ValueError, "submit_timeout"),
        (["a"], {"backend": ManualBackend}, TypeError, "instance"),
        (["a"], {"adapter": 3}, TypeError, "adapter"),
    ],
)
def test_bad_arguments_are_named(resources, options, error, words):
    with pytest.raises(error, match=words):
        ds.RoundRobinPolicy(resources, **options)


class UntimedB(ManualBackend):
    def reports(self, resource):
        return ds.Report.COMPLETION if resource == "b" else super().reports(resource)


class NeedsTime(ds.RoundRobinPolicy):
    reports = ds.Report.TIME


def test_resources_without_the_needed_reports_are_left_out():
    with pytest.warns(ds.DselectWarning, match="no TIME report") as caught:
        policy = NeedsTime(list("abc"), backend=UntimedB())
    assert caught[0].filename == __file__
    assert policy.resources == ["a", "c"]
    assert [candidate.index for candidate in policy.candidates] == [0, 1]
    with pytest.raises(ds.NoResourceError, match="no TIME report"):
        NeedsTime(["b"], backend=UntimedB())


def test_no_resource_error_gives_every_reason(manual):
    with ThreadPoolExecutor(1) as pool:
        policy = ds.RoundRobinPolicy({"pool": pool, "m": "m", "other": 7}, backend=manual)
        with pytest.raises(ds.NoResourceError) as caught:
            policy.try_submit(manual_task(accepts=lambda resource: "has no float64 support"))
    for reason in (
        "'pool' has no implementation (pass cpu=...)",
        "'m' has no float64",
        "'other' runs launch",
    ):
        assert reason in str(caught.value)


def test_close_releases_discovered_resources_and_leaves_the_users_own():
    before = set(threading.enumerate())
    task = ds.Task("nothing", cpu=lambda: 1, opencl=lambda queue: 1)
    with ds.RoundRobinPolicy() as policy:
        assert [policy.submit_and_wait(task) for _ in range(4)] == [1] * 4
    assert set(threading.enumerate()) <= before
    with ThreadPoolExecutor(1) as pool:
        ds.RoundRobinPolicy([pool]).close()
        assert pool.submit(abs, -1).result() == 1
