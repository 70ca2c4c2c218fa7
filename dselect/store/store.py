"""The tuning store: timings and kernel configurations that outlive the process.

It only ever saves time, so nothing that is wrong with its file may stop the work: the user gets one
warning, and what could not be written waits in memory for the next attempt.
"""

import logging
import os
import sqlite3
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Literal, TypeVar

import platformdirs

from dselect.core.errors import DselectWarning, warn
from dselect.store import file, rows
from dselect.store.file import DamagedStoreError, StoreError
from dselect.store.rows import Timing, TunedConfig

__all__ = ["Store", "Timing", "default_path", "read_configs", "resolve_path"]

# The most that `kill -9` can lose.
AUTOSAVE_SECONDS = 2.0
# The wait for the lock where a delay would be felt: in a first `matmul`, or with a store known to be stuck.
BRIEF_WAIT_SECONDS = 0.1

_log = logging.getLogger("dselect.store")
_Result = TypeVar("_Result")


def default_path() -> Path:
    """Where `store=True` and `dselect tune` keep what they learn."""
    try:
        folder = os.environ.get("DSELECT_CACHE_DIR") or platformdirs.user_cache_dir(
            "dselect", appauthor=False
        )
    except RuntimeError:  # A user without a home folder: act as containers do, which give them the root.
        folder = os.path.join(os.sep, ".cache", "dselect")
    return Path(folder, "tuning.sqlite3")


def resolve_path(store: str | os.PathLike[str] | Literal[True]) -> Path:
    """The file that `store` means, wherever the working folder moves to later."""
    if store is True:
        store = default_path()
    if not isinstance(store, str | os.PathLike):
        raise TypeError(f"store must be a path, or True for the user's cache folder, not {store!r}")
    return Path(os.path.realpath(os.path.expanduser(store)))


def read_configs() -> dict[tuple[str, str], str]:
    """The default store's kernel configurations. It creates nothing, repairs nothing and never warns."""
    try:
        with file.transaction(resolve_path(True), wait_seconds=BRIEF_WAIT_SECONDS) as db:
            return _configs_by_problem(db)
    except StoreError as error:
        _log.info("going without tuned configurations: %s", error)
        return {}


class Store:
    """One user's handle on a store that other threads and processes may be using too."""

    def __init__(self, store: str | os.PathLike[str] | Literal[True]) -> None:
        self.path = resolve_path(store)
        self._process_id = os.getpid()
        self._unsaved: dict[tuple[str, ...], Timing] = {}
        self._has_warned = False
        self._is_verified = False
        self._wait_seconds = file.LOCK_WAIT_SECONDS
        self._collect: Callable[[], Iterable[Timing]] | None = None
        self._saver: threading.Thread | None = None
        self._stop: SimpleQueue[bool] = SimpleQueue()  # Unlike an event, a finaliser may use it safely.
        # Find trouble now: on the caller's thread, and before a write could alter a damaged file.
        self._attempt(lambda db: None, write=True)

    def timings(self) -> list[Timing]:
        """Every stored timing, those written longest ago first."""
        return self._attempt(rows.select_timings) or []

    def configs(self) -> dict[tuple[str, str], str]:
        """Each stored configuration's JSON text, by device identity and problem."""
        return self._attempt(_configs_by_problem) or {}

    def save(self, timings: Iterable[Timing]) -> None:
        """Write timings over the stored ones of the same subject."""
        sensible = [timing for timing in timings if timing.makes_sense()]
        with file.lock:
            for timing in sensible:
                self._unsaved.pop(timing.subject, None)
                self._unsaved[timing.subject] = timing
            if len(self._unsaved) > rows.MAX_TIMINGS:
                self._unsaved = dict(list(self._unsaved.items())[-rows.MAX_TIMINGS :])
            if self._unsaved and self._write(lambda db: rows.write_timings(db, self._unsaved.values())):
                self._unsaved.clear()

    def save_config(self, device: str, problem: str, json_text: str, seconds: float) -> bool:
        """Write a kernel configuration over the stored one, and say whether it reached the file."""
        config = TunedConfig(device, problem, json_text, seconds)
        return config.makes_sense() and self._write(lambda db: rows.write_config(db, config))

    def autosave(self, collect: Callable[[], Iterable[Timing]]) -> None:
        """Save what `collect()` returns every few seconds, from a thread, and once more at `close`."""
        self._collect = collect
        self._saver = threading.Thread(target=self._keep_saving, name="dselect-store", daemon=True)
        self._saver.start()

    def stop_autosave(self) -> None:
        """Have the thread save once more and end, without waiting for it."""
        self._stop.put(True)

    def close(self) -> None:
        """Stop saving, after one last time. A forked child leaves that to its parent."""
        if os.getpid() != self._process_id:
            return
        collect, self._collect = self._collect, None
        self.stop_autosave()
        if self._saver is not None and self._saver is not threading.current_thread():
            self._saver.join()
        self.save(collect() if collect else ())

    def _keep_saving(self) -> None:
        is_last = False
        while not is_last:
            with suppress(Empty):
                is_last = self._stop.get(timeout=AUTOSAVE_SECONDS)
            try:
                if collect := self._collect:  # Or else `close` is about to.
                    self.save(collect())
            except DselectWarning as warning:  # Under `-W error` there is no caller here to raise it to.
                _log.warning("%s", warning)

    def _write(self, change: Callable[[sqlite3.Connection], None]) -> bool:
        def change_and_confirm(db: sqlite3.Connection) -> bool:
            change(db)
            return True

        return bool(self._attempt(change_and_confirm, write=True))

    def _attempt(
        self, action: Callable[[sqlite3.Connection], _Result], *, write: bool = False
    ) -> _Result | None:
        """Run `action` in a transaction, on a fresh file if this one is damaged. None on failure."""

        verify = write and not self._is_verified

        def run() -> _Result:
            with file.transaction(
                self.path, write=write, verify=verify, wait_seconds=self._wait_seconds
            ) as db:
                return action(db)

        try:
            try:
                result = run()
            except DamagedStoreError as damage:
                if kept := file.set_aside(self.path):
                    self._warn_once(f"{damage}; it is kept as {kept.name!r}, and a new one is started")
                result = run()
        except StoreError as error:
            self._wait_seconds = BRIEF_WAIT_SECONDS
            self._warn_once(f"{error}; it is left untouched, and what is learned stays in memory")
            return None
        self._is_verified |= write
        return result

    def _warn_once(self, message: str) -> None:
        if self._has_warned:
            _log.debug("%s", message)
        else:
            self._has_warned = True
            warn(message)


def _configs_by_problem(db: sqlite3.Connection) -> dict[tuple[str, str], str]:
    return {(each.device, each.problem): each.config for each in rows.select_configs(db)}
