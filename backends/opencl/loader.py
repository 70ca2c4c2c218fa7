"""Which driver libraries the OpenCL loader will open, and the settings that make it open others."""

import contextlib
import ctypes
import os
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import pyopencl as cl


def any_loaded() -> bool:
    """Whether a driver is in this process already."""
    for library in registered_libraries():
        with contextlib.suppress(OSError):
            ctypes.CDLL(library, os.RTLD_NOLOAD)
            return True
    return False


def registered_libraries() -> list[str]:
    """The driver libraries that the loader will try, by the rules of ocl-icd (PyOpenCL's loader)."""
    chosen = os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH")
    usual = [Path("/etc/OpenCL/vendors")]
    if Path(sys.prefix, "conda-meta").is_dir():
        usual.append(Path(sys.prefix, "etc/OpenCL/vendors"))
    libraries = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    icd_files = sorted(Path(cl.__file__).with_name(".libs").glob("*.icd"))
    if not chosen or os.path.isdir(chosen):
        icd_files += [
            icd for folder in ([Path(chosen)] if chosen else usual) for icd in sorted(folder.glob("*.icd"))
        ]
    elif chosen.endswith(".icd"):
        icd_files.append(usual[0] / chosen)
    else:
        libraries.append(chosen)
    for icd in icd_files:
        with contextlib.suppress(OSError):
            library = icd.read_text(errors="replace").replace("\0", "").strip()
            beside = icd.parent / library  # The PoCL wheel names its library without a folder.
            libraries.append(str(beside) if os.path.isfile(beside) else library)
    return list(dict.fromkeys(filter(None, libraries)))


def intel_from_pypi() -> list[str]:
    """Intel's runtime, if pip has installed it. No loader finds it: its .icd file holds a wrong path."""
    places = (os.path.join(prefix, "lib", "libintelocl.so") for prefix in (sys.prefix, site.getuserbase()))
    return [path for path in places if os.path.isfile(path)][:1]


@contextlib.contextmanager
def limited_to(libraries: list[str]) -> Iterator[dict[str, str]]:
    """Loader settings that show these drivers and no others."""
    with tempfile.TemporaryDirectory(prefix="dselect-drivers-") as folder:
        for position, library in enumerate(libraries):
            Path(folder, f"{position}.icd").write_text(library + "\n")
        yield {"OCL_ICD_VENDORS": folder, "OCL_ICD_FILENAMES": "", "PYOPENCL_HOME": folder}


@contextlib.contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name, "") for name in settings}
    set_environment(settings)
    try:
        yield
    finally:
        set_environment(before)


def set_environment(settings: Mapping[str, str]) -> None:
    """Sets these variables, and removes those whose value is empty."""
    for name, value in settings.items():
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)
