"""Keeps the compilers' disk caches from costing a device."""

import atexit
import contextlib
import os
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

import pyopencl as cl

_LOCK_WAIT_SECONDS = 0.1  # A running writer holds the lock for about a millisecond.


def keep_usable() -> None:
    """Without a cache that it can write, PoCL offers no device, and PyOpenCL fails at the first kernel."""
    if not sys.platform.startswith("linux"):
        return
    is_writable = all(_is_writable(_user_cache() / library) for library in ("pyopencl", "pytools"))
    if not is_writable or not all(map(_is_sound, _user_cache().glob("pytools/*pyopencl*.sqlite"))):
        cl._PYOPENCL_NO_CACHE = True  # PyOpenCL has read its variable already.
    if "POCL_CACHE_DIR" not in os.environ and not _is_writable(pocl_folder()):
        os.environ["POCL_CACHE_DIR"] = temporary_folder()


def pocl_folder() -> Path:
    return Path(os.environ.get("POCL_CACHE_DIR") or _user_cache() / "pocl")


def temporary_folder() -> str:
    """One that lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="dselect-pocl-")
    atexit.register(_remove_if_owner, folder, os.getpid())
    return folder


def _remove_if_owner(folder: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child runs its parent's exit handlers.
        shutil.rmtree(folder, ignore_errors=True)


def _user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def _is_writable(folder: Path) -> bool:
    """One run under `sudo` leaves a folder, or a file in it, that belongs to root."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return all(os.access(entry, os.W_OK) or not entry.exists() for entry in folder.iterdir())
    except OSError:
        return False


def _is_sound(database: Path) -> bool:
    """For every new kernel, PyOpenCL raises if this is damaged, and waits for as long as it is locked."""
    try:
        with contextlib.closing(sqlite3.connect(database, timeout=_LOCK_WAIT_SECONDS)) as db:
            db.execute("BEGIN EXCLUSIVE")
            return bool(db.execute("PRAGMA quick_check").fetchone() == ("ok",))
    except sqlite3.Error:
        return False
