"""`make check-gpu` leaves a report whatever happens. CI runs all of it on Rusticl."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[1] / "benchmarks" / "check_gpu.py"
run_part = runpy.run_path(str(SCRIPT))["run_part"]

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs process groups")


@pytest.mark.parametrize(
    ("row", "ending", "seconds", "status"),
    [
        ({"speed": 1}, "exit 0", 60, "passed"),
        ({"problem": "wrong"}, "exit 0", 60, "failed"),
        ({"speed": 1}, "kill -KILL $$", 60, "failed"),
        ({"speed": 1}, "sleep 600", 1, "out of time"),
    ],
)
def test_a_part_keeps_its_whole_rows_and_its_output_however_it_ends(row, ending, seconds, status):
    program = f"printf '{json.dumps(row)}\\n{{\"half' >$0; echo said; {ending}"
    part = run_part(["sh", "-c", program], seconds)
    assert (part["status"], part["rows"], part["output"]) == (status, [row], "said\n")


def test_without_the_device_the_report_says_so_and_nothing_is_measured(tmp_path):
    command = [sys.executable, SCRIPT, "--device", "gpu9", "--report", tmp_path / "report.json"]
    ran = subprocess.run(command, env={**os.environ, "DSELECT_DEVICES": "cpu"}, capture_output=True)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (ran.returncode, report["passed"]) == (1, False)
    assert "no OpenCL device 'gpu9'" in report["parts"].pop("devices")["rows"][-1]["problem"]
    assert {part["status"] for part in report["parts"].values()} == {"not run"}
