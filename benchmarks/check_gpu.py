"""Tests and measures dselect on this machine's GPU, within eight minutes, and writes one JSON report.

Each part runs in a process of its own, so one that crashes or hangs costs only what it had left to measure.
The exit status is 1 unless every part passed. docs/testing.md describes the report.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PARTS_SCRIPT = Path(__file__).with_name("gpu_parts.py")
TOTAL_SECONDS = 450
# The most that each part may take, as a share of the total. The last has whatever is left.
SHARES = {
    "devices": 0.1,
    "links": 0.07,
    "gemm": 0.2,
    "attention": 0.15,
    "policies": 0.2,
    "torch_tests": 0.15,
    "tests": 1.0,
}
OUTPUT_CHARACTERS = 20_000


def run_part(command: list[str], seconds: float) -> dict:
    """Runs `command` with one more argument: a file to which it adds rows, each a line of JSON."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="dselect-check-") as folder:
        rows_file, log = Path(folder, "rows"), Path(folder, "log")
        rows_file.touch()
        with log.open("w") as output:
            child = subprocess.Popen(
                [*command, str(rows_file)], stdout=output, stderr=output, start_new_session=True
            )
        try:
            status = "failed" if child.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
        except KeyboardInterrupt:
            status = "interrupted"
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(2)  # One that is stuck in the GPU's driver may never end.
        *lines, _unfinished = rows_file.read_text().split("\n")
        text = log.read_text(errors="replace")[-OUTPUT_CHARACTERS:]
    rows = [json.loads(line) for line in lines]
    if status == "passed" and any("problem" in row for row in rows):
        status = "failed"
    return {
        "status": status,
        "seconds": round(time.monotonic() - started, 1),
        "exit_code": child.returncode,
        "rows": rows,
        "output": text,
    }


def show(name: str, part: dict) -> None:
    print(f"\n{name}: {part['status']}, {part['seconds']:.0f} s")
    for row in part["rows"]:
        if "test" not in row or "problem" in row:
            print("  " + ", ".join(f"{key}: {_brief(value)}" for key, value in row.items()))
    if part["status"] != "passed" or name.endswith("tests"):
        print(*(f"  {line}\n" for line in part["output"].splitlines()[-1:]), end="")
    sys.stdout.flush()


def _brief(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value).partition("\n")[0]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(SHARES)} (default: all)")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.json"), metavar="FILE")
    parser.add_argument("--device", metavar="NAME", help="one of `dselect devices` (default: the first GPU)")
    parser.add_argument("--torch-device", metavar="NAME", help="such as cuda:1 (default: the same card)")
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="the time for all parts")
    args = parser.parse_args()
    if unknown := set(args.parts) - SHARES.keys():
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(SHARES)}")
    if args.report.is_dir() or not os.access(args.report.absolute().parent, os.W_OK):
        parser.error(f"cannot write {args.report}; name a file in a folder that you may write to")
    return args


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The running part must end too.
    deadline = time.monotonic() + args.seconds
    names = [name for name in SHARES if name == "devices" or name in (args.parts or SHARES)]
    parts = {name: {"status": "not run"} for name in names}
    setup = {"device": args.device, "torch_device": args.torch_device, "small": True}

    def save() -> bool:
        passed = all(part["status"] in ("passed", "not needed") for part in parts.values())
        report = {"format": 1, "passed": passed, "setup": setup, "parts": parts}
        args.report.write_text(json.dumps(report, indent=1) + "\n")
        return passed

    for name in names:
        save()
        if name == "torch_tests" and setup["torch_device"] is None:
            parts[name]["status"] = "not needed"
            continue
        seconds = min(SHARES[name] * args.seconds, deadline - time.monotonic())
        part = parts[name] = run_part([sys.executable, str(PARTS_SCRIPT), name, json.dumps(setup)], seconds)
        show(name, part)
        if name == "devices":
            setup |= {key: row[key] for row in part["rows"] for key in setup if key in row}
            if not any("vendor_library" in row for row in part["rows"]):
                break  # No GPU was chosen.
        if part["status"] == "interrupted":
            break

    passed = save()
    print(f"\n{'All parts passed' if passed else 'NOT all parts passed'}. The report is in {args.report}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
