"""Traces of simulated and real policies, as JSON and as a page in a real browser."""

import gc
import itertools
import json
import math
import os
import shutil
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dselect as ds
from dselect.testing import SimulatedDevice, SimulatedMemory, Simulator
from dselect.tracing.bars import place_runs
from dselect.tracing.records import TaskRecord

HOSTILE = "</script><img src=x onerror=\"document.title='owned'\"><!-- $data \\ '\u2028"


def simulated(name="work"):
    return ds.Task(name).extend(simulated=lambda device, *args: None)


def run_simulation(trace, devices, tasks, policy_type=ds.RoundRobinPolicy, name=None):
    simulator = Simulator(devices)
    with policy_type(simulator.resources, backend=simulator) as policy, simulator:
        trace.add(policy, name)
        for task in tasks:
            simulator.place(policy, task)


def chrome(trace, folder):
    trace.save(folder / "trace.json")
    return json.loads((folder / "trace.json").read_text(), parse_constant=pytest.fail)


def slices(trace, folder):
    return [event for event in chrome(trace, folder)["traceEvents"] if event["ph"] == "X"]


def names(trace, folder, kind):
    return [event["args"]["name"] for event in chrome(trace, folder)["traceEvents"] if event["name"] == kind]


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += [name for name, _ in attributes]

    def handle_data(self, text):
        self.texts.append(text)


def test_each_task_is_a_slice_at_its_time_on_its_devices_thread(tmp_path):
    with ds.Trace() as trace:
        run_simulation(trace, [SimulatedDevice("fast", 1.0), SimulatedDevice("slow", 3.0)], [simulated()] * 4)
    assert names(trace, tmp_path, "thread_name") == ["fast", "slow"]
    found = [
        (
            each["args"]["resource"],
            each["ts"] / 1e6,
            round(each["dur"] / 1e6, 6),
            each["args"]["queued_seconds"],
        )
        for each in slices(trace, tmp_path)
    ]
    assert found == [("fast", 0, 1, 0), ("fast", 1, 1, 1), ("slow", 0, 3, 0), ("slow", 3, 3, 3)]


def test_a_learning_policys_predictions_stand_beside_the_real_times(tmp_path):
    with ds.Trace() as trace:
        devices = [SimulatedDevice("a", 1.0), SimulatedDevice("b", 1.0)]
        run_simulation(trace, devices, [simulated()] * 20, ds.EarliestFinishPolicy)
    first, *_, last = slices(trace, tmp_path)
    assert "predicted_seconds" not in first["args"]
    assert last["args"]["predicted_seconds"] == pytest.approx(last["args"]["seconds"])


def test_several_policies_get_a_process_each_and_concurrent_tasks_a_thread_each(tmp_path):
    with ds.Trace() as trace:
        run_simulation(trace, [SimulatedDevice("pool", 1.0, concurrency=2)], [simulated()] * 4, name="first")
        run_simulation(trace, [SimulatedDevice("idle", 1.0)], [])
    assert names(trace, tmp_path, "process_name") == ["first", "RoundRobinPolicy"]
    assert names(trace, tmp_path, "thread_name") == ["pool", "pool #2", "idle"]
    assert len({(each["tid"], each["ts"]) for each in slices(trace, tmp_path)}) == 4


def test_leaving_the_block_waits_for_its_tasks_then_stops_watching(tmp_path):
    gate = threading.Event()
    with ThreadPoolExecutor(1) as pool, ds.RoundRobinPolicy([pool]) as policy:
        policy.submit_and_wait(ds.Task("before", cpu=int))
        with ds.Trace(policy, policy) as trace:
            policy.submit(ds.Task("inside", cpu=lambda array: gate.wait()), np.zeros((2, 3)))
            threading.Timer(0.02, gate.set).start()
        policy.submit_and_wait(ds.Task("after", cpu=int))
    assert [(each["name"], each["args"]["shapes"]) for each in slices(trace, tmp_path)] == [
        ("inside", "2 x 3")
    ]


def test_leaving_the_block_waits_for_tasks_that_have_no_place_yet(tmp_path):
    with (
        ThreadPoolExecutor(2) as pool,
        ds.RoundRobinPolicy([pool]) as one,
        ds.RoundRobinPolicy([pool]) as other,
    ):
        gate = threading.Event()
        with ds.Trace(one) as trace:
            one.enqueue(ds.Task("later", cpu=int), other.submit(ds.Task("gate", cpu=gate.wait)))
            threading.Timer(0.02, gate.set).start()
    assert [each["name"] for each in slices(trace, tmp_path)] == ["later"]


def test_leaving_the_block_does_not_wait_for_a_callback_alone(pool):
    gate, has_left, seen = threading.Event(), threading.Event(), []
    with ds.RoundRobinPolicy([pool]) as policy:
        with ds.Trace(policy):
            submission = policy.submit(ds.Task("gate", cpu=gate.wait))
            submission.add_done_callback(lambda _: seen.append(has_left.wait(10)))
            gate.set()
            submission.wait()
        has_left.set()
    assert seen == [True]


def test_failures_retries_and_cancellations_show_and_keep_no_argument_alive(tmp_path):
    def fail(argument):
        raise KeyError

    gate, argument = threading.Event(), np.zeros(1)
    alive = weakref.ref(argument)
    with ThreadPoolExecutor(1) as pool, ds.RoundRobinPolicy([pool]) as policy, ds.Trace(policy) as trace:
        policy.submit(ds.Task("fail", cpu=fail, retries=1), argument).exception()
        policy.submit(ds.Task("block", cpu=gate.wait))
        policy.submit(ds.Task("cancel", cpu=int)).cancel()
        gate.set()
    del argument
    gc.collect()
    assert alive() is None
    outcomes = sorted(each["args"]["outcome"] for each in slices(trace, tmp_path))
    assert outcomes == ["cancelled", "completed", "failed: KeyError", "failed: KeyError"]


def test_past_the_limit_the_oldest_tasks_are_dropped_and_counted(tmp_path):
    with ds.Trace(limit=3) as trace:
        run_simulation(trace, [SimulatedDevice("a", 1.0)], [simulated(name) for name in "abcde"])
    assert [each["name"] for each in slices(trace, tmp_path)] == ["c", "d", "e"]
    assert chrome(trace, tmp_path)["otherData"] == {"dropped_tasks": 2}
    trace.save(tmp_path / "trace.html")
    assert "The 2 oldest tasks were dropped" in (tmp_path / "trace.html").read_text()


@pytest.mark.parametrize("seconds", [0.0, -1.0, math.nan])
def test_broken_timers_and_odd_names_still_give_valid_files(tmp_path, seconds):
    with ds.Trace() as trace:
        run_simulation(trace, [SimulatedDevice("\udc80", seconds)], [simulated("\udc80")] * 2)
    trace.save(tmp_path / "trace.html")
    assert [(each["name"], each["dur"]) for each in slices(trace, tmp_path)] == [("\udc80", 0)] * 2


def test_an_empty_trace_can_be_saved(tmp_path):
    with ds.RoundRobinPolicy(ds.DEFERRED) as policy, ds.Trace(policy) as trace:
        trace.save(tmp_path / "trace.HTML")
    assert "0 tasks" in (tmp_path / "trace.HTML").read_text()
    assert slices(trace, tmp_path) == []


@given(st.lists(st.tuples(*[st.floats(0, 10)] * 3), max_size=20), st.integers(1, 3))
def test_bars_keep_their_length_follow_their_submission_and_never_overlap(times, concurrency):
    records = [
        TaskRecord(0, 0, str(number), (), submitted, submitted + seconds + delay, seconds, None, 0.0, None)
        for number, (submitted, seconds, delay) in enumerate(times)
    ]
    bars = place_runs(
        sorted(records, key=lambda record: record.ended_at), 0.0, concurrency, itertools.count()
    )
    assert len(bars) == len(records)
    for bar in bars:
        record = records[int(bar.task)]
        assert bar.seconds == pytest.approx(record.seconds, abs=1e-6)
        assert record.submitted_at - 1e-6 <= bar.start_seconds <= record.ended_at - bar.seconds + 1e-6
    for first, second in itertools.combinations([bar for bar in bars if bar.seconds > 1e-6], 2):
        assert first.row != second.row or first.start_seconds + first.seconds <= second.start_seconds + 1e-6


def test_misuse_says_what_to_do(tmp_path):
    with pytest.raises(TypeError, match="follows policies"):
        ds.Trace("trace.json")
    with pytest.raises(ValueError, match="limit"):
        ds.Trace(limit=0)
    with ds.Trace() as trace:
        with pytest.raises(ValueError, match=r"\.json.*\.html"):
            trace.save(tmp_path / "trace.png")
        with pytest.raises(FileNotFoundError, match="no folder"):
            trace.save(tmp_path / "missing" / "trace.json")
    with pytest.raises(RuntimeError, match="has ended"):
        trace.add(ds.RoundRobinPolicy(ds.DEFERRED))


def trace_graph(name="join", limit=100, **memory):
    """Two branches, one of which has to cross from one device to the other. Each move takes a second."""
    devices = [SimulatedDevice(each, 2.0, memory=SimulatedMemory(1000, **memory)) for each in ("a", "b")]
    simulator = Simulator(devices)

    def task(name, on):
        return (
            ds.Task(name, staged=True)
            .extend(simulated=lambda device, *arrays: arrays[0].copy())
            .options(on=on)
        )

    policy = ds.RoundRobinPolicy(simulator.resources, backend=simulator)
    with policy, simulator, ds.Trace(policy, limit=limit) as trace:
        near = policy.enqueue(task("near", "a"), np.zeros(1000, "u1"))
        far = policy.enqueue(task("far", "b"), np.zeros(1000, "u1"))
        policy.enqueue(task(name, "a"), near, far)
        simulator.drain()
    return trace


def test_each_move_is_a_slice_on_a_thread_of_its_link(tmp_path):
    trace = trace_graph()
    assert names(trace, tmp_path, "thread_name") == [
        "a",
        "b",
        "host \u2192 a",
        "host \u2192 b",
        "b \u2192 host",
    ]
    moves = [
        (each["ts"] / 1e6, *(each["args"][key] for key in ("seconds", "source", "target", "bytes", "task")))
        for each in slices(trace, tmp_path)
        if each["cat"] == "move"
    ]
    assert sorted(moves) == [
        (0, 1, "host", "a", 1000, "near"),
        (0, 1, "host", "b", 1000, "far"),
        (3, 1, "b", "host", 1000, "join"),
        (4, 1, "host", "a", 1000, "join"),
    ]


def test_a_task_lists_the_inputs_and_moves_that_it_waited_for_and_has_an_arrow_from_each(tmp_path):
    events = chrome(trace_graph(), tmp_path)["traceEvents"]
    by_id = {each["args"]["id"]: each for each in events if each["ph"] == "X"}
    (join,) = [each for each in by_id.values() if each["name"] == "join"]
    assert (join["ts"], join["args"]["shapes"]) == (5e6, "1000, 1000")
    assert [by_id[each]["name"] for each in join["args"]["inputs"]] == ["near", "far"]
    assert sorted(by_id[each]["ts"] for each in join["args"]["moves"]) == [3e6, 4e6]
    heads = [each for each in events if each["ph"] == "f" and each["tid"] == join["tid"] and each["ts"] > 5e6]
    assert len(heads) == 4


def test_an_input_may_be_another_policys_task_that_was_retried(tmp_path):
    attempts = iter([KeyError, None])

    def flaky():
        if error := next(attempts):
            raise error

    with (
        ThreadPoolExecutor(1) as pool,
        ds.RoundRobinPolicy([pool]) as first,
        ds.RoundRobinPolicy([pool]) as second,
        ds.Trace(first, second) as trace,
    ):
        second.enqueue(ds.Task("use", cpu=str), first.enqueue(ds.Task("make", cpu=flaky, retries=1))).result()
    by_id = {each["args"]["id"]: each["args"] for each in slices(trace, tmp_path)}
    (use,) = [each for each in by_id.values() if "inputs" in each]
    assert [by_id[each]["outcome"] for each in use["inputs"]] == ["completed"]


def test_evictions_are_told_from_other_moves(tmp_path):
    simulator = Simulator([SimulatedDevice("a", 1.0, memory=SimulatedMemory(1000, capacity_bytes=2500))])
    copy = ds.Task("copy", staged=True).extend(simulated=lambda device, array: array.copy())
    with (
        ds.RoundRobinPolicy(simulator.resources, backend=simulator) as policy,
        simulator,
        ds.Trace(policy) as trace,
    ):
        kept = [policy.enqueue(copy, np.zeros(1000, "u1")) for _ in range(4)]
        simulator.drain()
    assert all(each.done() for each in kept)
    moves = {
        (each["name"], each["args"]["target"]) for each in slices(trace, tmp_path) if each["cat"] == "move"
    }
    assert moves == {("move", "a"), ("eviction", "host")}


def test_what_the_limit_dropped_is_left_out_of_the_waits(tmp_path):
    trace = trace_graph(limit=1)
    assert chrome(trace, tmp_path)["otherData"] == {"dropped_tasks": 2, "dropped_moves": 3}
    join, move = slices(trace, tmp_path)
    assert ("inputs" in join["args"], join["args"]["moves"]) == (False, [move["args"]["id"]])


@pytest.fixture
def hostile_page(tmp_path):
    with ds.Trace() as trace:
        devices = [SimulatedDevice(HOSTILE, 1.0), SimulatedDevice("slow", 4.0)]
        run_simulation(trace, devices, [simulated(HOSTILE)] * 4, name=HOSTILE)
    trace.save(tmp_path / "trace.html")
    return tmp_path / "trace.html"


def test_the_page_shows_utilisation_loads_nothing_and_keeps_names_as_text(hostile_page):
    page = Page(hostile_page.read_text(encoding="utf-8"))
    assert {"2 tasks, 25% utilisation", "2 tasks, 100% utilisation", HOSTILE} <= set(page.texts)
    assert page.tags.count("script") == 2
    assert not {"src", "href", "onerror"} & set(page.attributes)


def in_browser(page, script):
    """The page as Chromium has it after `script`."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        missing = pytest.fail if os.environ.get("DSELECT_REQUIRE_BROWSER") else pytest.skip
        missing("Chromium is not installed")
    markup = page.read_text(encoding="utf-8").replace("</body>", f"<script>{{{script}}}</script></body>")
    page.write_text(markup, encoding="utf-8")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [browser, "--headless", "--no-sandbox", f"--user-data-dir={page.parent / 'profile'}", *offline]
    shown = subprocess.run([*command, "--dump-dom", page.as_uri()], capture_output=True, timeout=90)
    return Page(shown.stdout.decode())


def test_a_browser_draws_the_bars_shows_a_tasks_times_and_zooms(hostile_page):
    point_then_drag = """
      const lane = document.querySelector(".lane canvas"), box = lane.getBoundingClientRect();
      lane.dispatchEvent(new MouseEvent("mousemove", { clientX: box.left + 5, clientY: box.top + 5 }));
      document.body.append(`pixel ${lane.getContext("2d").getImageData(2, 5, 1, 1).data}`);
      const at = (share) => ({ clientX: box.left + share * box.width, bubbles: true });
      lane.dispatchEvent(new MouseEvent("mousedown", at(0.5)));
      lane.dispatchEvent(new MouseEvent("mouseup", at(0.75)));
      document.body.append(`, zoomed to ${Math.round(view.start)} + ${Math.round(view.seconds)} s`);
    """
    page = in_browser(hostile_page, point_then_drag)
    assert f"{HOSTILE}\nreal: 1 s\npredicted: none\nqueued: 0" in page.texts
    assert any(text.startswith("pixel 59,116,176,255, zoomed to 4 + 2 s") for text in page.texts)
    assert "img" not in page.tags


def test_a_browser_draws_the_moves_and_lists_what_the_clicked_task_waited_for(tmp_path):
    trace_graph(HOSTILE).save(tmp_path / "trace.html")
    click_the_last_task = """
      const [lane, , link] = document.querySelectorAll(".lane canvas"), box = lane.getBoundingClientRect();
      const log = (text) => (document.body.appendChild(document.createElement("p")).textContent = text);
      const pixel = () => link.getContext("2d").getImageData(2, 5, 1, 1).data;
      log(`move ${pixel()}`);
      const at = { clientX: box.right - 10, clientY: box.top + 10, bubbles: true };
      for (const kind of ["mousedown", "mouseup"]) lane.dispatchEvent(new MouseEvent(kind, at));
      log(`${document.querySelector("#arrows path").getAttribute("d").split("C").length - 1} arrows`);
      log(`unrelated move ${pixel()[3] < 128 ? "dimmed" : "plain"}`);
      for (const entry of document.querySelector("#details").children) log(entry.textContent);
      document.querySelector("#details button").click();
    """
    page = in_browser(tmp_path / "trace.html", click_the_last_task)
    texts = [text.replace("\u2068", "").replace("\u2069", "") for text in page.texts]
    assert texts[texts.index("move 102,112,127,255") + 1 :][:7] == [
        "4 arrows",
        "unrelated move dimmed",
        f"{HOSTILE} on a waited for",
        "data: move of 1 kB (host \u2192 a), ended as it started",
        "data: move of 1 kB (b \u2192 host), ended 1 s before it started",
        "input: near on a, ended 2 s before it started",
        "input: far on b, ended 2 s before it started",
    ]
    heading = texts.index(f"move of 1 kB (host \u2192 a) for {HOSTILE} came after")
    assert texts[heading + 1] == "data: move of 1 kB (b \u2192 host), ended as it started"
    assert "img" not in page.tags


def test_a_move_outside_any_task_is_shown_once_as_the_programs(tmp_path):
    device = SimulatedDevice("a", 1.0, memory=SimulatedMemory(1000))
    simulator = Simulator([device])
    make = ds.Task("make", staged=True).extend(simulated=lambda device: np.zeros(1000, "u1"))
    first, second = (ds.RoundRobinPolicy(simulator.resources, backend=simulator) for _ in range(2))
    with first, second, simulator, ds.Trace(first, second) as trace:
        inside, after = first.enqueue(make), first.enqueue(make)
        simulator.drain()
        inside.result().get()
    after.result().get()
    moves = [each["args"] for each in slices(trace, tmp_path) if each["cat"] == "move"]
    assert [(each["source"], each["bytes"], each["task"]) for each in moves] == [("a", 1000, "the program")]


@pytest.mark.parametrize("name", [0, ("rack", 1), b"card"])
def test_a_resource_whose_name_is_not_text_is_shown_as_text(tmp_path, name):
    simulator = Simulator([SimulatedDevice("a", 1.0, memory=SimulatedMemory(1000))])
    size = ds.Task("size", staged=True).extend(simulated=lambda device, array: array.size)
    policy = ds.RoundRobinPolicy({name: simulator.resources["a"]}, backend=simulator)
    with policy, ds.Trace(policy) as trace, simulator:
        policy.enqueue(size, np.zeros(8))
    trace.save(tmp_path / "trace.html")
    assert names(trace, tmp_path, "thread_name") == [str(name), f"host \u2192 {name}"]
