"""Makes a virtual environment with dselect and a working OpenCL driver in it. The Makefile runs this.

It needs no root, writes only inside the environment and the checkout, and skips what is done already.
"""

import argparse
import hashlib
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 - this runs before pip can check the version
    sys.exit(
        f"dselect needs Python 3.11 or newer, not {platform.python_version()}: try make PYTHON=python3.11"
    )

import tomllib

ROOT = Path(__file__).resolve().parents[1]
PYPROJECT = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
PROJECT = tomllib.loads(PYPROJECT)["project"]

# The extras that hold a CPU driver, in the order tried.
DRIVERS = {
    "pocl": "PoCL",
    "intel": "Intel's CPU runtime (about 800 MB, under Intel's licence)",
}


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.python = self.folder / "bin" / "python"

    def create(self) -> None:
        if (self.folder / "bin" / "pip").exists() and self.python.exists():
            return
        say(f"making a virtual environment in {self.folder}")
        venv = [sys.executable, "-m", "venv", self.folder]
        if succeeds(venv):
            return
        # Debian and Ubuntu leave venv's copy of pip to a package that only root can install.
        borrow_pip = [sys.executable, "-m", "pip", "--python", self.python, "install", "pip"]
        if not (succeeds([*venv, "--without-pip"]) and succeeds(borrow_pip)):
            sys.exit(f"{sys.executable} cannot make a virtual environment with pip: install python3-venv")

    def pip(self, *arguments: str) -> bool:
        command = [self.python, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
        # Newer pips pass on a banner that setuptools prints for any editable install of this layout.
        environment = {"PYTHONWARNINGS": "ignore:Editable installation", **os.environ}
        return subprocess.run(command, env=environment).returncode == 0

    def install_package(self, extras: list[str], pins: list[str]) -> None:
        """Installs the checkout, unless these extras were installed from this same pyproject.toml."""
        state = hashlib.sha256(f"{ROOT}{PYPROJECT}{pins}".encode()).hexdigest()[:16]
        stamps = [self.folder / ".installed" / f"{part}-{state}" for part in ["dselect", *extras]]
        if all(stamp.exists() for stamp in stamps):
            return
        suffix = f"[{','.join(extras)}]" if extras else ""
        say(f"installing dselect{suffix}", *pins)
        if not self.pip("install", "--editable", f"{ROOT}{suffix}", *pins):
            sys.exit("pip could not install dselect; its messages are above")
        for stamp in stamps:
            stamp.parent.mkdir(exist_ok=True)
            stamp.touch()

    def has_opencl(self) -> bool:
        command = [self.python, "-m", "dselect", "devices", "--json"]
        unrestricted = {**os.environ, "DSELECT_DEVICES": ""}
        found = json.loads(subprocess.check_output(command, env=unrestricted))
        return any(device["kind"] == "opencl" for device in found["devices"])

    def ensure_driver(self) -> None:
        """Tries each CPU driver until one works. One that does not is removed, and not fetched again."""
        if self.has_opencl():
            return
        on_offer = DRIVERS if (sys.platform, platform.machine()) == ("linux", "x86_64") else {}
        for extra, description in on_offer.items():
            failed = self.folder / ".installed" / f"{extra}-does-not-work"
            if failed.exists():
                continue
            say(f"no working OpenCL driver: installing {description} into {self.folder}")
            requirements = PROJECT["optional-dependencies"][extra]
            if not self.pip("install", *requirements):
                continue
            if self.has_opencl():
                self.register_intel()
                return
            say("that driver does not work on this machine: removing it")
            self.pip("uninstall", "--yes", *(re.split(r"[^\w-]", line)[0] for line in requirements))
            failed.touch()
        say("going on without OpenCL; docs/drivers.md says how to get a driver")

    def register_intel(self) -> None:
        """dselect finds Intel's runtime by itself. This shows it to plain PyOpenCL programs too."""
        library = self.folder / "lib" / "libintelocl.so"
        if library.exists():
            for drivers in self.folder.glob("lib/*/site-packages/pyopencl/.libs"):
                (drivers / "intel.icd").write_text(f"{library}\n")


def lower_bounds() -> list[str]:
    """Each run-time requirement, pinned to the oldest release that it allows."""
    requirements = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dask"]
    return [requirement.replace(">=", "==") for requirement in requirements]


def succeeds(command: list[str | Path]) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0


def say(*words: str) -> None:
    print("set-up:", *words, file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--extra", action="append", default=[], choices=PROJECT["optional-dependencies"])
    parser.add_argument("--pin", action="append", default=[], metavar="NAME==VERSION")
    parser.add_argument("--oldest", action="store_true", help="pin the dependencies to their lower bounds")
    parser.add_argument("--no-driver", action="store_true", help="install no OpenCL driver")
    args = parser.parse_args()

    environment = Environment(args.folder)
    environment.create()
    environment.install_package(args.extra, args.pin + (lower_bounds() if args.oldest else []))
    if not args.no_driver:
        environment.ensure_driver()


if __name__ == "__main__":
    main()
