"""Which task goes first, where it may go, and what dselect can still take back."""

import asyncio
import queue
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from manual import Caller, ManualBackend, counts, eventually, manual_task

import dselect as ds
from dselect.core import sorted_set
from dselect.testing import SimulatedDevice, Simulator, check_backend

TASK = manual_task(lambda resource, *args: args)


class Holding(ManualBackend):
    def handover_limit(self, resource):
        return 1


class Worker(ds.BackendBase):
    """A back end as the manual shows one: a thread, a queue, and the one setting."""

    kind = "cpu"

    def __init__(self):
        self.jobs = queue.SimpleQueue()
        threading.Thread(target=self.serve, daemon=True).start()

    def accepts(self, resource):
        return True

    def handover_limit(self, resource):
        return 1

    def submit(self, resource, job):
        self.jobs.put(job)

    def serve(self):
        for job in iter(self.jobs.get, None):
            try:
                job.finish(job.run())
            except Exception as error:
                job.fail(error)


class Claiming(Worker):
    """The manual's other way: it queues every job, and calls each task's function itself."""

    claims_jobs = True

    def handover_limit(self, resource):
        return None

    def serve(self):
        for job in iter(self.jobs.get, None):
            try:
                if job.claim():
                    job.finish(
                        job.run()
                        if job.is_launcher
                        else job.call(job.implementation, *job.args, **job.kwargs)
                    )
            except Exception as error:
                job.fail(error)


@pytest.fixture(params=[ThreadPoolExecutor, Worker, Claiming])
def one_worker(request):
    if request.param is ThreadPoolExecutor:
        with ThreadPoolExecutor(1) as pool:
            yield {"resources": [pool]}
    else:
        yield {"resources": ["w"], "backend": (worker := request.param())}
        worker.jobs.put(None)


def block(policy):
    started, release = threading.Event(), threading.Event()
    policy.submit(ds.Task("block", cpu=lambda: (started.set(), release.wait(10))))
    started.wait(10)
    return release


@pytest.mark.parametrize("capacity", [None, 1])
@pytest.mark.parametrize("policy_type", [ds.RoundRobinPolicy, ds.EarliestFinishPolicy])
def test_higher_priorities_start_first_and_equal_ones_in_order(one_worker, policy_type, capacity):
    ran, priorities = [], [0, 0, 2, -1, 0, 2, 1]
    with policy_type(**one_worker, capacity=capacity) as policy:
        release = block(policy)
        for number, priority in enumerate(priorities):
            policy.enqueue(ds.Task("append", cpu=ran.append).options(priority=priority), number)
        release.set()
    assert ran == [2, 5, 6, 0, 1, 4, 3]


def test_an_urgent_caller_passes_those_that_wait(manual):
    policy = ds.RoundRobinPolicy(["a"], backend=manual, capacity=1)
    policy.submit(TASK)
    callers = [Caller(policy, TASK, "batch"), Caller(policy, TASK.options(priority=1), "urgent")]
    manual.finish()
    callers[1].answer()
    assert [job.args for job in manual.jobs] == [("urgent",)]
    manual.finish()
    callers[0].answer()


def test_a_back_end_with_a_limit_gets_cancelling_and_nested_waits(one_worker):
    ran = []
    with ds.FixedResourcePolicy(**one_worker) as policy:
        release = block(policy)
        assert policy.submit(ds.Task("never", cpu=ran.append), 1).cancel()
        factorial = ds.Task("!", cpu=lambda n: n * policy.submit_and_wait(factorial, n - 1) if n else 1)
        outer = policy.submit(factorial, 4)
        outer.add_done_callback(lambda done: ran.append(policy.submit_and_wait(factorial, 3)))
        release.set()
    assert (outer.result(), ran, counts(policy)) == (24, [6], (11, 10, 0, 1, 0))


def test_nested_waits_go_deep_and_runaway_ones_end_with_the_books_in_order():
    def descend(frames):
        deepest[0] += not frames
        return descend(frames - 1) if frames else policy.submit_and_wait(task, 0)

    task = ds.Task("descend", cpu=descend)
    for offset in range(12):  # So that the stack runs out at each step of the way.
        deepest = [0]
        policy = ds.DynamicLoadPolicy([ThreadPoolExecutor(1)])
        assert isinstance(policy.submit(task, offset).exception(10), RecursionError)
        assert policy.submission_group().wait(10)
        assert counts(policy) == (deepest[0], 0, deepest[0], 0, 0)
        assert deepest[0] > sys.getrecursionlimit() / 12


def test_a_back_end_that_claims_every_job_and_calls_it_itself_conforms():
    check_backend(backend := Claiming(), "w")
    backend.jobs.put(None)


def test_a_back_end_without_the_setting_gets_each_job_at_once(manual):
    policy = ds.RoundRobinPolicy(["a"], backend=manual)
    tasks = [policy.enqueue(TASK.options(priority=number), number) for number in range(3)]
    assert [job.args for job in manual.jobs] == [(0,), (1,), (2,)]
    assert not tasks[-1].cancel()


def test_a_pool_that_is_shut_down_first_still_runs_what_was_submitted():
    with ThreadPoolExecutor(1) as pool:
        policy = ds.RoundRobinPolicy([pool])
        release = block(policy)
        tasks = [policy.submit(ds.Task("abs", cpu=abs).options(priority=n), -n) for n in range(5)]
        release.set()
    assert [each.result(0) for each in tasks] == [0, 1, 2, 3, 4]


def test_on_keeps_a_task_to_the_resources_named(manual):
    policy = ds.RoundRobinPolicy({"a": "a", 1: "b", ("c", 0): "c"}, backend=manual)
    for on, places in [("a", "aaaa"), (1, "bbbb"), (("c", 0), "cccc"), (["a", 1], "abab")]:
        assert "".join(policy.submit(TASK.options(on=on)).resource for _ in range(4)) == places


def test_options_change_only_what_is_named_and_share_timings(manual):
    class Watching(ds.RoundRobinPolicy):
        def try_select_impl(self, request):
            seen.append((request.family, request.priority, request.work, len(request.eligible)))
            return super().try_select_impl(request)

    seen, policy = [], Watching({"a": "a", "b": "b"}, backend=manual)
    urgent = TASK.options(priority=3, on="b")
    for task in (TASK, urgent.options(work=7), urgent.options(priority=0, on=None)):
        policy.submit(task)
    family = ("manual", None)
    assert seen == [(family, 0, None, 2), (family, 3, 7, 1), (family, 0, None, 2)]


@pytest.mark.parametrize(
    "options", [{"priority": "high"}, {"priority": float("nan")}, {"on": []}, {"work": len}, {"after": 3}]
)
def test_bad_options_name_themselves(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        TASK.options(**options)


def test_variants_run_as_the_policy_says_and_otherwise_the_first(manual):
    class Last(ds.PolicyBase):
        def try_select_impl(self, request):
            request.variant = request.variants(request.candidates[0])[-1]
            return request.candidates[0]

    task = ds.Task("t").extend(manual={"one": lambda resource: 1, "two": lambda resource: 2})
    ran = [policy_type(["a"], backend=manual).submit(task) for policy_type in (ds.RoundRobinPolicy, Last)]
    manual.finish_all()
    assert [(each.variant, each.result(0)) for each in ran] == [("one", 1), ("two", 2)]


def test_a_policy_can_move_a_task_that_has_not_started():
    class Stealing(ds.PolicyBase):
        reports = ds.Report.COMPLETION

        def plan_impl(self, graph):
            yield from graph.ready()
            if not self.candidates[1].in_flight:
                yield from reversed(graph.held(self.candidates[0]))

        def try_select_impl(self, request):
            request.memo = choice = request.candidates[request.candidate is not None]
            return None if request.candidate and choice.in_flight else choice

        def report_impl(self, report):
            reports.append((report.candidate.name, report.request.memo.name, type(report.error)))

    reports, backend = [], Holding()
    policy = Stealing({"a": "a", "b": "b"}, backend=backend)
    first, moved = policy.submit(TASK), policy.submit(TASK)
    backend.finish_all()
    assert (first.resource, moved.resource) == ("a", "b")
    assert reports[0] == ("a", "a", CancelledError)
    assert [each.submitted for each in policy.stats().values()] == [1, 1]
    assert "it moved from 'a'" in moved.explain()


class Reserving(ds.PolicyBase):
    """Keeps its last resource for calls that say "urgent"."""

    def try_select_impl(self, request):
        wanted = self.candidates[-1 if request.args == ("urgent",) else 0]
        return None if wanted.in_flight else wanted


@pytest.mark.parametrize("refused", [3, 500])
def test_refused_tasks_hold_up_no_other(refused):
    simulator = Simulator([SimulatedDevice("batch", 1000.0), SimulatedDevice("reserved", 1.0)])
    task = ds.Task("t").extend(simulated=lambda device, kind: simulator.now())
    with Reserving(simulator.resources, backend=simulator) as policy, simulator:
        for _ in range(refused):
            policy.enqueue(task, "batch")
        urgent = [simulator.place(policy, task, "urgent"), policy.enqueue(task, "urgent")]
    assert urgent[0].result() == 0
    assert urgent[1].result() < 1000


def test_a_long_queue_of_refused_tasks_does_not_slow_another_task_down():
    simulator = Simulator([SimulatedDevice("batch", 1000.0), SimulatedDevice("reserved", 0.01)])
    batch, other = (ds.Task(name).extend(simulated=lambda device, kind: simulator.now()) for name in "ab")
    with Reserving(simulator.resources, backend=simulator) as policy, simulator:
        refused = [policy.enqueue(batch, "batch") for _ in range(500)]
        urgent = [policy.enqueue(other, "urgent") for _ in range(5)]
        simulator.advance(0.06)
        is_through = all(each.done() for each in urgent)
        for each in reversed(refused):
            each.cancel()
    assert is_through


def flaky(failures):
    def body(device):
        if failures:
            raise failures.pop()
        return device.name

    return ds.Task("flaky", retries=1).extend(simulated=body)


@pytest.mark.parametrize("capacity", [None, 1])
@pytest.mark.parametrize("policy_type", [ds.DynamicLoadPolicy, ds.EarliestFinishPolicy])
def test_a_retry_does_not_wait_for_a_hung_resource(policy_type, capacity):
    simulator = Simulator([SimulatedDevice("hung", float("inf")), SimulatedDevice("idle", 0.1)])
    with policy_type(simulator.resources, backend=simulator, capacity=capacity) as policy, simulator:
        hung = policy.submit(flaky([]).options(on="hung"))
        urgent = policy.enqueue(flaky([]).options(on="hung", priority=1))
        retried = simulator.place(policy, flaky([OSError()]))
        simulator.advance(5)
        assert retried.result(0) == "idle"
        assert urgent.cancel()
    assert hung.exception()


@pytest.mark.parametrize("capacity", [None, 1])
def test_a_retry_does_not_leave_a_slow_resource_for_a_pool_that_has_shut_down(monkeypatch, capacity):
    def fail_on_b():
        return "a" if ds.current_resource() is a else 1 / 0

    monkeypatch.setattr("dselect.core.retries.PATIENCE_SECONDS", 0.01)
    release, may_start = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b:
        b.submit(may_start.wait, 10)
        with ds.DynamicLoadPolicy({"a": a, "b": b}, capacity=capacity) as policy:
            policy.submit(ds.Task("block", cpu=release.wait).options(on="a"), 10)
            retried = policy.submit(ds.Task("flaky", cpu=fail_on_b, retries=1))
            b.shutdown(wait=False)
            may_start.set()
            assert not retried.wait(0.3)
            release.set()
    assert retried.result() == "a"


def test_waiting_retries_count_against_capacity():
    simulator = Simulator([SimulatedDevice("good", 1.0), SimulatedDevice("bad", lambda: 1 / 0)])
    tasks = []
    with ds.DynamicLoadPolicy(simulator.resources, backend=simulator, capacity=2) as policy, simulator:
        for _ in range(50):
            tasks.append(simulator.place(policy, flaky([])))
            assert sum(not each.done() for each in tasks) <= 4
    assert {each.result(0) for each in tasks} == {"good"}


@pytest.mark.parametrize("task", [TASK, lambda resource: None])
def test_a_paused_loop_keeps_no_thread_off_an_idle_resource(manual, task):
    policy = ds.RoundRobinPolicy(["a"], backend=manual, capacity=1, submit_timeout=10)
    policy.submit(TASK)
    loop = asyncio.new_event_loop()
    paused = loop.create_task(policy.submit_async(task))
    loop.run_until_complete(asyncio.sleep(0.01))
    manual.finish()
    with ThreadPoolExecutor(1) as other:
        other.submit(policy.submit, TASK, "thread").result(5)
    assert manual.jobs[0].args == ("thread",)
    manual.finish()
    assert loop.run_until_complete(paused).resource == "a"
    loop.close()


def test_closing_on_the_loop_does_not_wait_for_a_launcher_that_needs_the_loop():
    async def main():
        with ds.RoundRobinPolicy(["a"]) as policy:
            launch = asyncio.create_task(policy.submit_async(str))
            await asyncio.sleep(0)
        [outcome] = await asyncio.gather(launch, return_exceptions=True)
        assert isinstance(outcome, RuntimeError) or outcome.result(0) == "a"
        eventually(lambda: counts(policy)[-1] == 0)

    asyncio.run(main())


@given(st.lists(st.integers(0, 40), max_size=120))
def test_the_sorted_set_stays_sorted_as_entries_come_and_go(toggles):
    entries, found = {}, sorted_set.SortedSet()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sorted_set, "BLOCK_ENTRIES", 4)
        for number in toggles:
            if number in entries:
                found.remove(entries.pop(number))
            else:
                found.add(entries.setdefault(number, ((number,), number)))
    assert list(found) == sorted(entries) == list(reversed(found))[::-1]
    assert len(found) == len(entries)


def test_a_waiting_caller_hands_its_own_job_over():
    class Locking(ManualBackend):
        lock = threading.Lock()

        def submit(self, resource, job):
            with self.lock:
                super().submit(resource, job)

    backend = Locking()
    policy = ds.RoundRobinPolicy(["a"], backend=backend, capacity=1)
    policy.submit(TASK)
    caller = Caller(policy, TASK)
    with backend.lock:
        backend.finish()
    assert caller.answer().resource == "a"
    backend.finish()


def test_two_retries_can_trade_places():
    simulator = Simulator([SimulatedDevice("a", 0.1), SimulatedDevice("b", 0.1)])
    with ds.DynamicLoadPolicy(simulator.resources, backend=simulator, capacity=1) as policy, simulator:
        retried = [policy.submit(flaky([ds.DeviceError()])) for _ in range(2)]
    assert ([each.result(0) for each in retried], simulator.now()) == (["b", "a"], 0.1)


@pytest.mark.parametrize("call", ["submit", "enqueue"])
def test_a_pool_can_cancel_its_futures_while_tasks_wait_for_it(call):
    pool, task = ThreadPoolExecutor(1), ds.Task("t", cpu=int)
    with ds.DynamicLoadPolicy([pool], capacity=2) as policy:
        release, queued = block(policy), policy.submit(task)
        waiting = Caller(policy, task) if call == "submit" else policy.enqueue(task)
        pool.shutdown(wait=False, cancel_futures=True)
        assert queued.cancelled()
        assert "after shutdown" in str((waiting.answer() if call == "submit" else waiting).exception(10))
        release.set()


def test_callers_do_not_pass_an_older_enqueued_task_under_a_planning_policy(manual):
    policy = ds.EarliestFinishPolicy(["a"], backend=manual, capacity=1)
    policy.submit(TASK)
    policy.enqueue(TASK, "older")
    caller = Caller(policy, TASK, "newer")
    manual.finish()
    assert [job.args for job in manual.jobs] == [("older",)]
    manual.finish()
    caller.answer()


def test_a_graph_that_a_task_enqueues_is_planned_like_any_other():
    started, step = [], ds.Task("step", cpu=lambda name, *_: started.append(name))

    def build():
        for _ in range(200):
            policy.enqueue(step, "second", policy.enqueue(step, "first"))

    with ThreadPoolExecutor(1) as pool, ds.EarliestFinishPolicy([pool]) as policy:
        policy.submit(ds.Task("build", cpu=build))
    assert started.index("second") <= 16


def test_enqueued_tasks_do_not_pass_older_submitted_ones(pool):
    release, order = threading.Event(), []
    task = ds.Task("append", cpu=lambda n: (release.wait(10), order.append(n)), key=lambda n: 0)
    with ds.EarliestFinishPolicy([pool]) as policy:
        for n in range(40):
            (policy.submit if n < 5 else policy.enqueue)(task, n)
        release.set()
    assert order[:5] == list(range(5))


@pytest.mark.parametrize("is_closed", [False, True])
def test_no_task_moves_to_a_pool_that_has_shut_down(is_closed):
    class Mover(ds.PolicyBase):
        is_moving = False

        def try_select_impl(self, request):
            return request.candidates[-1 if self.is_moving else 0]

        def plan_impl(self, graph):
            yield from list(graph.held(self.candidates[0]))

    release = threading.Event()
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b, Mover({"a": a, "b": b}) as policy:
        blocker = policy.submit(ds.Task("block", cpu=release.wait), 10)
        eventually(blocker.running)
        behind = policy.submit(ds.Task("zero", cpu=int))
        if is_closed:
            b.shutdown()
        policy.is_moving = True
        policy.submit(ds.Task("zero", cpu=int).options(on="a"))
        release.set()
    assert (behind.result(), behind.resource_name) == (0, "a" if is_closed else "b")


def test_a_back_end_that_runs_jobs_in_submit_gets_each_on_its_callers_thread():
    class Inline(ManualBackend):
        def submit(self, resource, job):
            job.finish(job.run())

    def count_strays(_):
        return sum(policy.submit_and_wait(where) != threading.get_ident() for _ in range(100))

    where = manual_task(lambda resource: threading.Event().wait(1e-4) or threading.get_ident())
    policy = ds.DynamicLoadPolicy(["a", "b"], backend=Inline(), capacity=1)
    with ThreadPoolExecutor(8) as callers:
        assert sum(callers.map(count_strays, range(8))) == 0
