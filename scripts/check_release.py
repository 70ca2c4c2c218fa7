"""Runs the programs of each release against this checkout, and opens a store that the release wrote."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# By commit: those of its test files that use only public names. The first runs its examples and README.
RELEASES = {
    "fd091da": "examples auto_tune gemm_masks health hooks process_life resources simple_policies task",
}

# Prints how often a policy used the slow device, which a warm one never needs to.
LEARN = """
import sys
import dselect as ds
from dselect.testing import SimulatedDevice, Simulator

task = ds.Task("step", work=lambda size: size).extend(simulated=lambda device, size: size)
devices = Simulator([SimulatedDevice("slow", float), SimulatedDevice("quick", lambda size: size / 9)])
with ds.AutoTunePolicy(devices.resources, backend=devices, store=sys.argv[1]) as policy:
    for size in [10, 100] * 10:
        devices.place(policy, task, size)
        devices.drain()
print(policy.stats()["slow"].submitted)
"""


def python(code_folder: Path, *arguments: object, cwd: Path) -> str:
    environment = {**os.environ, "PYTHONPATH": str(code_folder)}
    command = [sys.executable, *map(str, arguments)]
    ran = subprocess.run(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)
    if ran.returncode:
        sys.exit(ran.stdout)
    return ran.stdout


def check(commit: str, tests: str, scratch: Path) -> None:
    release, store = scratch / "release", scratch / "tuning.sqlite3"
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, release], check=True)
    subprocess.run(["git", "checkout", "--quiet", commit], cwd=release, check=True)

    cold = int(python(release, "-c", LEARN, store, cwd=scratch))
    show = ("-m", "dselect", "store", "show", store, "--json")
    then, now = (python(code, *show, cwd=scratch) for code in (release, ROOT))
    warm = int(python(ROOT, "-c", LEARN, store, cwd=scratch))
    if now != then or warm or not cold:
        sys.exit(f"the store of {commit} is read differently: {cold} trials, then {warm}\n{then}\n{now}")

    files = [release / "tests" / f"test_{name}.py" for name in tests.split()]
    print(python(ROOT, "-m", "pytest", "-q", *files, cwd=scratch))
    print(f"The programs and the store of {commit} work.")


if __name__ == "__main__":
    # A shell's background job ignores Ctrl-C, and the release's tests of it would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for commit, tests in RELEASES.items():
        with tempfile.TemporaryDirectory() as folder:
            check(commit, tests, Path(folder))
