"""Traces of simulated and real policies, as JSON and as a page in a real browser."""

import gc
import itertools
import json
import math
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
from dselect.testing import SimulatedDevice, Simulator
from dselect.tracing.layout import _bars
from dselect.tracing.trace import Record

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
        assert policy._watchers == []
    assert [(each["name"], each["args"]["shapes"]) for each in slices(trace, tmp_path)] == [
        ("inside", "2 x 3")
    ]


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
        Record(0, 0, str(number), (), submitted, submitted + seconds + delay, seconds, None, 0.0, None)
        for number, (submitted, seconds, delay) in enumerate(times)
    ]
    bars = _bars(sorted(records, key=lambda record: record.ended_at), 0.0, concurrency)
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


def test_a_browser_draws_the_bars_shows_a_tasks_times_and_zooms(hostile_page, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("Chromium is not installed")
    point_then_drag = """<script>
      const lane = document.querySelector(".lane canvas"), box = lane.getBoundingClientRect();
      lane.dispatchEvent(new MouseEvent("mousemove", { clientX: box.left + 5, clientY: box.top + 5 }));
      document.body.append(`pixel ${lane.getContext("2d").getImageData(2, 5, 1, 1).data}`);
      const at = (share) => ({ clientX: box.left + share * box.width, bubbles: true });
      lane.dispatchEvent(new MouseEvent("mousedown", at(0.5)));
      lane.dispatchEvent(new MouseEvent("mouseup", at(0.75)));
      document.body.append(`, zoomed to ${Math.round(view.start)} + ${Math.round(view.seconds)} s`);
    </script></body>"""
    markup = hostile_page.read_text(encoding="utf-8").replace("</body>", point_then_drag)
    hostile_page.write_text(markup, encoding="utf-8")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [browser, "--headless", "--no-sandbox", f"--user-data-dir={tmp_path / 'profile'}", *offline]
    shown = subprocess.run([*command, "--dump-dom", hostile_page.as_uri()], capture_output=True, timeout=90)
    page = Page(shown.stdout.decode())
    assert f"{HOSTILE}\nreal: 1 s\npredicted: none\nqueued: 0" in page.texts
    assert any(text.startswith("pixel 59,116,176,255, zoomed to 4 + 2 s") for text in page.texts)
    assert "img" not in page.tags
