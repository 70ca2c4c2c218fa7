"""Runs what users will copy: every example, and the README's code. Each checks its own results."""

import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from dselect.testing import SimulatedDevice, Simulator, check_backend, check_policy

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = ROOT / "examples"


def run(script, folder):
    child = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert "Traceback" not in child.stderr
    return child.stdout


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_the_example_runs_and_says_something(name, tmp_path):
    assert run(EXAMPLES / name, tmp_path).strip()


def test_the_readmes_code_runs_from_top_to_bottom(tmp_path):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^ *```python\n(.*?)^ *```", readme, re.DOTALL | re.MULTILINE)
    assert blocks
    script = tmp_path / "readme.py"
    script.write_text("\n".join(map(textwrap.dedent, blocks)), encoding="utf-8")
    run(script, tmp_path)


def load(name):
    return runpy.run_path(str(EXAMPLES / name))


def test_the_token_bucket_conforms_and_holds_its_rate():
    token_bucket = load("token_bucket_policy.py")["TokenBucketPolicy"]
    check_policy(token_bucket)
    simulator = Simulator([SimulatedDevice("device", 0.001)])
    with token_bucket(simulator.resources, backend=simulator, rate=10, burst=3) as policy, simulator:

        def accepted():
            return sum(policy.try_submit(lambda device: None) is not None for _ in range(10))

        assert accepted() == 3
        simulator.advance(0.25)
        assert accepted() == 2


def test_the_power_aware_policy_stays_within_its_budget():
    simulator = Simulator([SimulatedDevice(name, 1) for name in ("300 W", "70 W", "15 W")])
    make_policy = load("power_aware_policy.py")["make_policy"]
    with make_policy(simulator.resources, backend=simulator) as policy, simulator:
        jobs = [policy.try_submit(lambda device: None) for _ in range(3)]
    assert [job and job.resource.name for job in jobs] == ["15 W", "70 W", None]


def test_the_example_back_end_conforms():
    example = load("custom_backend.py")
    check_backend(example["StreamBackend"](), example["Stream"]())
