from concurrent.futures import ThreadPoolExecutor

import pytest
from manual import manual_task

import dselect as ds

TASK = manual_task()


def placements(policy, count, task=TASK):
    return "".join(policy.submit(task).resource for _ in range(count))


def test_fixed_uses_only_its_index(manual):
    assert placements(ds.FixedResourcePolicy(list("abc"), index=1, backend=manual), 3) == "bbb"


def test_fixed_refuses_when_its_own_resource_is_full(manual):
    policy = ds.FixedResourcePolicy(list("ab"), backend=manual, capacity=1)
    policy.submit(TASK)
    assert policy.try_submit(TASK) is None


def test_fixed_raises_when_its_own_resource_cannot_run_the_task(manual):
    policy = ds.FixedResourcePolicy({"x": "a", "y": "b"}, backend=manual)
    with pytest.raises(ds.NoResourceError, match=r"'x' is too small; 'y' is not at the fixed index 0"):
        policy.submit(manual_task(accepts=lambda r: "is too small" if r == "a" else None))


@pytest.mark.parametrize("index", [-1, 2, 0.5, True])
def test_fixed_rejects_an_index_out_of_range(index):
    with pytest.raises(ValueError, match="index"):
        ds.FixedResourcePolicy(list("ab"), index=index)


def test_round_robin_goes_round(manual):
    assert placements(ds.RoundRobinPolicy(list("abc"), backend=manual), 7) == "abcabca"


def test_round_robin_passes_over_full_and_unable_resources(manual):
    policy = ds.RoundRobinPolicy({r: r for r in "abcd"}, backend=manual, capacity={"a": 1})
    picky = manual_task(accepts=lambda r: "no" if r == "c" else None)
    assert placements(policy, 7, picky) == "abdbdbd"


def test_round_robin_has_one_cursor_for_all_threads():
    with ds.RoundRobinPolicy(list("abc")) as policy, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: policy.submit(lambda resource: None), range(900)))
    assert [stats.completed for stats in policy.stats().values()] == [300, 300, 300]


def test_dynamic_load_takes_the_least_busy_and_then_the_first(manual):
    policy = ds.DynamicLoadPolicy(list("abc"), backend=manual)
    assert placements(policy, 4) == "abca"
    manual.finish(2)
    assert placements(policy, 3) == "cbc"
