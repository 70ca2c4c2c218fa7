"""Show the resources that dselect.discover() finds here, and what it leaves out and why.

DSELECT_DEVICES restricts them, for example to cpu,gpu1 or to opencl.
"""

import argparse
import platform
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import threadpool_info

from dselect.backends.discovery import HOST_NAME, Survey, survey
from dselect.cli import output

if TYPE_CHECKING:
    from dselect.backends.opencl.inventory import Entry


def configure(parser: argparse.ArgumentParser) -> None:
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    found = survey()
    devices = describe_devices(found)
    left_out = [
        {"name": e.name, "model": e.model, "driver": e.driver, "reason": e.reason, "remedy": e.remedy}
        for e in found.entries
        if e.reason is not None
    ]
    advice = opencl_advice(found)
    if args.json:
        output.print_json({"devices": devices, "left_out": left_out, "advice": advice})
        return 0

    show_devices(devices)
    for entry in left_out:
        output.say()
        subject = ", ".join(filter(None, (entry["name"], entry["model"], entry["driver"])))
        output.say(f"Left out: {output.printable(subject)}", style="bold")
        output.say(f"  why:    {output.printable(entry['reason'])}")
        if entry["remedy"]:
            output.say(f"  remedy: {entry['remedy']}")
    if advice:
        output.say(f"\n{advice}")
    return 0


def describe_devices(found: Survey) -> list[dict[str, Any]]:
    offered = [_describe_opencl(entry) for entry in found.entries if entry.reason is None]
    return [_describe_host(), *offered] if found.host else offered


def show_devices(devices: list[dict[str, Any]]) -> None:
    rows = [
        [device[field] or "" for field in ("name", "model", "driver", "compute_units")] for device in devices
    ]
    output.table(["Name", "Model", "Driver", "Units"], rows, right={"Units"})


def opencl_advice(found: Survey) -> str | None:
    """What to do about having no OpenCL device, or None if there is one."""
    if any(entry.reason is None for entry in found.entries):
        return None
    if found.failure:
        return f"OpenCL is {found.failure}."
    if any(entry.name for entry in found.entries):
        return "DSELECT_DEVICES leaves out every OpenCL device."
    lines = ["No working OpenCL device was found. To get one, install a driver:"]
    lines.append("  for a GPU:    its vendor's driver")
    lines.append("  for the CPU:  sudo apt install pocl-opencl-icd, or conda install -c conda-forge pocl-cpu")
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        lines.append("  without root: pip install intel-opencl-rt intel-cmplr-lib-rt (the [intel] extra)")
    return "\n".join(lines)


def _describe_host() -> dict[str, Any]:
    blas: dict[str, Any] = next((pool for pool in threadpool_info() if pool["user_api"] == "blas"), {})
    library = f" ({blas['internal_api']}, {blas.get('architecture') or blas['version']})" if blas else ""
    return {
        "name": HOST_NAME,
        "kind": "cpu",
        "model": f"host processor ({platform.machine()})",
        "driver": f"NumPy {np.__version__}{library}",
        "compute_units": blas.get("num_threads"),
    }


def _describe_opencl(entry: "Entry") -> dict[str, Any]:
    device = entry.device
    assert device is not None
    return {
        "name": entry.name,
        "kind": "opencl",
        "model": entry.model,
        "driver": entry.driver,
        "driver_version": device.driver_version,
        "compute_units": device.max_compute_units,
        "memory_bytes": device.global_mem_size,
        "largest_allocation_bytes": device.max_mem_alloc_size,
        "local_bytes": device.local_mem_size,
        "float64": "cl_khr_fp64" in device.extensions,
    }
