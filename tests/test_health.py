import pytest
from manual import counts, manual_task

import dselect as ds


def failing_on(broken, error=ds.DeviceError, **options):
    def body(resource):
        if resource in broken:
            raise error(resource)
        return resource

    return manual_task(body, **options)


def one_by_one(policy, manual, task, count):
    places = ""
    for _ in range(count):
        submission = policy.submit(task)
        manual.finish_all()
        submission.exception()
        places += submission.resource
    return places


def test_a_faulty_resource_rests_for_growing_times_and_returns(manual):
    broken = {"a"}
    policy, task = ds.DynamicLoadPolicy(list("ab"), backend=manual), failing_on(broken)
    assert one_by_one(policy, manual, task, 6) == "aaabbb"
    manual.time += 1.1
    assert one_by_one(policy, manual, task, 3) == "abb"
    manual.time += 1.1
    assert one_by_one(policy, manual, task, 2) == "bb"
    assert "is resting" in policy.submit(task).explain()
    broken.clear()
    manual.time += 1
    assert one_by_one(policy, manual, task, 3) == "aaa"


def test_a_rested_resource_is_probed_by_one_task_at_a_time(manual):
    policy, task = ds.DynamicLoadPolicy(list("ab"), backend=manual), failing_on("a")
    one_by_one(policy, manual, task, 3)
    manual.time += 2
    assert "".join(policy.submit(task).resource for _ in range(5)) == "abbbb"


def test_a_burst_of_faults_is_one_rest(manual):
    policy, task = ds.DynamicLoadPolicy(list("ab"), backend=manual), failing_on("a")
    burst = [policy.submit(task) for _ in range(40)]
    manual.finish_all()
    assert sum(submission.exception() is not None for submission in burst) == 20
    manual.time += 1.1
    assert one_by_one(policy, manual, task, 1) == "a"


def test_a_tasks_own_errors_rest_nothing(manual):
    policy = ds.DynamicLoadPolicy(list("ab"), backend=manual)
    assert one_by_one(policy, manual, failing_on("a", ValueError), 6) == "aaaaaa"


def test_the_last_able_resource_and_fixeds_never_rest(manual):
    only_a = failing_on("a", accepts=lambda resource: None if resource == "a" else "no")
    assert one_by_one(ds.RoundRobinPolicy(list("ab"), backend=manual), manual, only_a, 6) == "aaaaaa"
    assert (
        one_by_one(ds.FixedResourcePolicy(list("ab"), backend=manual), manual, failing_on("a"), 6) == "aaaaaa"
    )


@pytest.mark.parametrize("error", [ds.DeviceError, ValueError])
def test_a_retry_moves_to_a_resource_not_yet_tried(manual, error):
    policy = ds.DynamicLoadPolicy(list("abc"), backend=manual)
    submission = policy.submit(failing_on("ab", error, retries=2))
    manual.finish_all()
    assert (submission.result(), submission.resource) == ("c", "c")
    assert counts(policy) == (3, 1, 2, 0, 0)
    assert f"failed on 'manual1' with {error.__name__}" in submission.explain()


def test_spent_retries_give_the_last_error(manual):
    policy = ds.DynamicLoadPolicy(list("ab"), backend=manual)
    submission = policy.submit(failing_on("ab", retries=3))
    manual.finish_all()
    assert str(submission.exception()) == "b"
    assert counts(policy) == (4, 0, 4, 0, 0)


def test_a_retry_waits_for_capacity_and_goes_first(manual):
    policy = ds.DynamicLoadPolicy(list("ab"), backend=manual, capacity=1)
    retried = policy.submit(failing_on("a", retries=1))
    policy.submit(manual_task())
    manual.finish()
    assert (retried.done(), retried.cancel(), counts(policy)) == (False, False, (2, 0, 1, 0, 1))
    manual.finish()
    assert manual.jobs[0].resource == "b"
    manual.finish()
    assert retried.result() == "b"
