import importlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import dselect as ds
from dselect import cli
from dselect.cli import demo, demo_work, devices, output


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main([command, "--help"])
    assert stop.value.code == 0
    assert (
        importlib.import_module(f"dselect.cli.{command}").__doc__.splitlines()[0] in capsys.readouterr().out
    )


def test_no_command_lists_the_commands(capsys):
    assert cli.main([]) == 0
    printed = capsys.readouterr().out
    assert all(command in printed for command in cli.COMMANDS)


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (ValueError("bad \x1b[2J name"), 2, "dselect: error: bad \\x1b[2J name\n"),
        (MemoryError(), 2, "dselect: error: MemoryError\n"),
        (ds.DeviceError("lost"), 2, "dselect: error: lost\n"),
        (KeyboardInterrupt(), 130, "dselect: interrupted\n"),
    ],
)
def test_an_error_is_one_line_and_an_exit_status(error, status, line, monkeypatch, capsys):
    def fail():
        raise error

    monkeypatch.setattr(devices, "survey", fail)
    assert cli.main(["devices"]) == status
    assert capsys.readouterr() == ("", line)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_closed_pipe_ends_the_command_in_silence(options):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "dselect", "devices", *options]
    child = subprocess.run(
        command, stdout=writer, stderr=subprocess.PIPE, env={**os.environ, "DSELECT_DEVICES": "cpu"}
    )
    os.close(writer)
    assert (child.returncode, child.stderr) == (141, b"")


def test_names_are_printed_as_text(capsys):
    output.table(["Name"], [["[red]a[/b] :smile: \x1b]0;title\x07\n\u202e\udc80"]])
    assert r"[red]a[/b] :smile: \x1b]0;title\x07\n\u202e\udc80" in capsys.readouterr().out


def test_json_has_no_nan(capsys):
    output.print_json({"errors": [float("nan"), np.float64("inf"), 1.5]})
    assert json.loads(capsys.readouterr().out) == {"errors": [None, None, 1.5]}


def test_devices_lists_what_discovery_offers(cl_device, capsys):
    assert cli.main(["devices", "--json"]) == 0
    assert [device["name"] for device in json.loads(capsys.readouterr().out)["devices"]] == list(
        ds.discover()
    )
    assert cli.main(["devices"]) == 0
    assert cl_device.name.strip() in capsys.readouterr().out


@pytest.fixture
def short_demo(monkeypatch):
    monkeypatch.setattr(demo_work, "SHAPES", ((64, 64, 64), (65, 70, 90)))
    monkeypatch.setattr(demo_work, "WIDTH", 64)
    monkeypatch.setattr(demo_work, "BATCH_ROWS", (64, 64))
    monkeypatch.setattr(demo, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(demo, "POLICY_SECONDS", 600)


def test_the_demo_puts_work_on_every_device_and_traces_it(cl_device, short_demo, tmp_path, capsys):
    trace = tmp_path / "trace.json"
    assert cli.main(["demo", "--json", "--trace", str(trace)]) == 0
    report = json.loads(capsys.readouterr().out)
    runs = {run["policy"]: run for run in report["policies"]}
    assert list(runs) == list(demo.POLICIES)
    assert all(run["total"]["tasks"] == 2 * demo_work.REPEATS for run in runs.values())
    assert list(runs["Round robin"]["devices"]) == list(ds.discover())
    assert all(
        device["tasks"] and device["worst_error"] < 1e-5 for device in runs["Round robin"]["devices"].values()
    )
    events = json.loads(trace.read_text())["traceEvents"]
    assert sum(event["ph"] == "X" and event["name"] == "gemm" for event in events) == 5 * 2 * (
        demo_work.REPEATS + demo_work.LAYERS
    )


@pytest.mark.parametrize(
    "wrong",
    [lambda a, b: a[:, 1:] @ b[1:], lambda a, b: a @ b * np.nan, lambda a, b: a[0], lambda a, b: 1 / 0],
)
def test_the_demo_fails_on_a_wrong_result(wrong, short_demo, monkeypatch, capsys):
    monkeypatch.setenv("DSELECT_DEVICES", "cpu")
    monkeypatch.setattr(demo, "gemm", ds.Task("gemm", cpu=wrong))
    assert cli.main(["demo"]) == 1
    assert "WRONG: cpu" in capsys.readouterr().out


def test_without_opencl_the_demo_runs_and_says_how_to_get_it(short_demo, monkeypatch, capsys):
    monkeypatch.setattr("dselect.backends.discovery._inventory.get", lambda terms: ([], None))
    assert cli.main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "results match NumPy" in printed
    assert "pocl-opencl-icd" in printed
    assert "A simulation of the same work on made-up devices" in printed


@pytest.mark.parametrize("name", ["trace.txt", "no/such/folder/trace.html"])
def test_a_bad_trace_path_is_refused_before_any_work(name, tmp_path, capsys):
    assert cli.main(["demo", "--trace", str(tmp_path / name)]) == 2
    printed = capsys.readouterr()
    assert not printed.out
    assert printed.err.startswith("dselect: error: ")
