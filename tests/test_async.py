import asyncio
import threading

import anyio
import pytest
from manual import Caller, counts, manual_task, waiting_callers

import dselect as ds

TASK = manual_task(lambda resource, *args: args)


@pytest.fixture(params=["asyncio", "trio"])
def run(request):
    return lambda main: anyio.run(main, backend=request.param)


def test_results_and_errors_are_awaited(run, pool):
    async def main():
        async with ds.RoundRobinPolicy([pool]) as policy:
            divide = ds.Task("divide", cpu=divmod)
            assert await (await policy.submit_async(divide, 7, 2)) == (3, 1)
            assert await policy.submit_and_wait_async(lambda pool: pool.submit(abs, -1)) == 1
            with pytest.raises(ZeroDivisionError):
                await policy.submit_and_wait_async(divide, 1, 0)
            last = policy.submit(ds.Task("nap", cpu=threading.Event().wait), 0.02)
        assert last.done()

    run(main)


def test_coroutines_wait_in_order_without_threads(run, manual):
    policy = ds.RoundRobinPolicy(["a"], backend=manual, capacity=2)
    threads, served = threading.active_count(), []

    async def main():
        async with anyio.create_task_group() as group:
            for number in range(200):
                group.start_soon(policy.submit_and_wait_async, TASK, number)
                while len(manual.jobs) + waiting_callers(policy) <= number:
                    await anyio.sleep(0)
            assert threading.active_count() <= threads
            while len(served) < 200:
                if manual.jobs:
                    served.extend(manual.jobs[0].args)
                    manual.finish()
                await anyio.sleep(0)

    run(main)
    assert served == list(range(200))


@pytest.mark.parametrize(
    ("timeout", "gives_up"),
    [(None, lambda: anyio.move_on_after(0.01)), (0.01, lambda: pytest.raises(ds.SubmitTimeoutError))],
    ids=["cancelled", "timed out"],
)
def test_a_wait_that_is_given_up_leaks_nothing(run, manual, timeout, gives_up):
    policy = ds.RoundRobinPolicy(["a"], backend=manual, capacity=1, submit_timeout=timeout)

    async def main():
        first = await policy.submit_async(TASK, 1)
        with gives_up():
            await policy.submit_async(TASK, 2)
        with anyio.move_on_after(0.01):
            await first
        manual.finish()
        assert await first == (1,)

    run(main)
    assert (counts(policy), waiting_callers(policy)) == ((1, 1, 0, 0, 0), 0)


def test_cancelling_withdraws_queued_work_and_lets_started_work_finish(run, pool):
    started, release = threading.Event(), threading.Event()
    block = ds.Task("block", cpu=lambda: (started.set(), release.wait(10)))

    async def main():
        async with ds.RoundRobinPolicy([pool]) as policy:
            async with anyio.create_task_group() as group:
                group.start_soon(policy.submit_and_wait_async, block)
                group.start_soon(policy.submit_and_wait_async, block)
                while not started.is_set() or counts(policy)[0] < 2:
                    await anyio.sleep(0.001)
                group.cancel_scope.cancel()
            release.set()
        assert counts(policy) == (2, 1, 0, 1, 0)

    run(main)


@pytest.mark.parametrize("inner", ["asyncio", "trio"])
def test_a_coroutines_task_may_run_a_loop_of_its_own(run, pool, inner):
    async def main():
        async with ds.RoundRobinPolicy([pool]) as policy:
            task = ds.Task("loop", cpu=lambda: anyio.run(anyio.to_thread.run_sync, int, backend=inner))
            return await policy.submit_and_wait_async(task)

    assert run(main) == 0


def test_a_blocking_launcher_leaves_the_loop_running(run):
    release = threading.Event()

    async def main():
        async with ds.RoundRobinPolicy(["a"]) as policy:
            with anyio.move_on_after(0.05) as scope:
                await policy.submit_async(lambda resource: release.wait(10))
            release.set()
        assert scope.cancelled_caught
        assert counts(policy)[-1] == 0

    run(main)


@pytest.mark.asyncio
async def test_tasks_and_launchers_start_in_the_order_of_their_calls(pool):
    tasks, launchers = [], []
    async with ds.RoundRobinPolicy([pool], capacity=2) as policy:
        calls = [policy.submit_async, policy.submit_and_wait_async] * 50
        task = ds.Task("append", cpu=tasks.append)
        await asyncio.gather(*[call(task, n) for n, call in enumerate(calls)])
        await asyncio.gather(*[call(lambda _, n: launchers.append(n), n) for n, call in enumerate(calls)])
    assert tasks == list(range(100))
    # The interpreter may still switch threads between one launcher's signal and its first line.
    assert sum(n != due for due, n in enumerate(launchers)) <= 6


@pytest.mark.asyncio
@pytest.mark.parametrize("stall_seconds", [0, 0.15])
@pytest.mark.parametrize("waiting", [1, 3])
async def test_a_coroutine_does_not_overtake_those_that_have_yet_to_wake(manual, waiting, stall_seconds):
    started = []
    task = manual_task(lambda resource, n: started.append(n))
    policy = ds.RoundRobinPolicy(["a"], backend=manual, capacity=2)
    policy.submit(TASK), policy.submit(TASK)
    calls = [asyncio.create_task(policy.submit_async(task, n)) for n in range(waiting)]
    await asyncio.sleep(0)
    calls.append(asyncio.create_task(policy.submit_async(task, waiting)))  # The loop runs this one first.
    manual.finish_all()
    threading.Event().wait(stall_seconds)
    while len(started) < len(calls):
        await asyncio.sleep(0)
        manual.finish_all()
    await asyncio.gather(*calls)
    assert started == list(range(waiting + 1))


def test_aclose_turns_waiting_coroutines_away(run, manual):
    policy = ds.RoundRobinPolicy(["a"], backend=manual, capacity=1)

    async def turned_away():
        with pytest.raises(RuntimeError, match="closed"):
            await policy.submit_async(TASK)
        manual.finish()

    async def main():
        policy.submit(TASK)
        async with anyio.create_task_group() as group:
            group.start_soon(turned_away)
            await anyio.wait_all_tasks_blocked()
            await policy.aclose()

    run(main)
    assert counts(policy) == (1, 1, 0, 0, 0)


@pytest.mark.asyncio
async def test_submissions_work_with_gather_and_wait_for(pool):
    async with ds.RoundRobinPolicy([pool], capacity=2) as policy:
        task = ds.Task("abs", cpu=abs)
        assert await asyncio.gather(*[policy.submit(task, -n) for n in range(4)]) == [0, 1, 2, 3]
        assert await asyncio.wait_for(policy.submit(task, -5), 10) == 5


@pytest.mark.asyncio
async def test_a_blocking_submit_does_not_wait_behind_its_own_loop(manual):
    policy = ds.RoundRobinPolicy(["a"], backend=manual, capacity=1, submit_timeout=10)
    policy.submit(TASK)
    waiting = asyncio.create_task(policy.submit_async(TASK))
    await anyio.wait_all_tasks_blocked()
    manual.finish()
    policy.submit(TASK)
    manual.finish()
    assert (await waiting).resource == "a"


def test_a_closed_loop_gives_up_its_place_in_line(manual):
    policy = ds.RoundRobinPolicy(["a"], backend=manual, capacity=1)
    policy.submit(TASK)
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    stranded = [loop.create_task(policy.submit_async(TASK)) for _ in range(2)]
    loop.run_until_complete(asyncio.sleep(0.01))
    caller = Caller(policy, TASK)
    loop.close()
    manual.finish()
    assert caller.answer().resource == "a"
    assert not any(task.done() for task in stranded)


@pytest.mark.asyncio
@pytest.mark.parametrize("timeout", [None, 5])
async def test_a_caller_may_wake_to_find_its_task_waiting_for_a_retry(manual, timeout):
    policy = ds.RoundRobinPolicy(["a", "b"], backend=manual, capacity=1, submit_timeout=timeout)
    policy.submit(TASK), policy.submit(TASK)
    waiting = asyncio.create_task(policy.submit_async(manual_task(retries=1)))
    await asyncio.sleep(0)
    behind = asyncio.create_task(policy.submit_async(TASK))
    manual.finish_all()
    await asyncio.sleep(0)  # `behind` starts the task ahead of it too.
    manual.jobs.pop(0).fail(ds.DeviceError("gone"))
    retried = await asyncio.wait_for(waiting, 10)
    manual.finish_all()
    assert retried.result(0) == (await behind).resource
