"""The tuning store's SQLite file: its format, transactions on it, and what can be wrong with it.

A connection lasts for one transaction, so there is none to go stale when the file is replaced, and none
to be carried across a fork. The journal is SQLite's default one: write-ahead logging works neither in a
read-only folder nor on a network file system, and home folders are often one or the other.
"""

import itertools
import os
import sqlite3
import stat
import struct
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

# A change that old releases could not ignore needs a new version, and code that still reads this one.
FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"dsel", "big")

# Writers hold the lock for milliseconds, so a wait this long means that its holder is stuck.
LOCK_WAIT_SECONDS = 2.0

_SCHEMA = (
    """CREATE TABLE timings (
        id INTEGER PRIMARY KEY,
        task TEXT NOT NULL,
        version TEXT NOT NULL,
        device TEXT NOT NULL,
        key TEXT NOT NULL,
        work TEXT NOT NULL,
        seconds REAL NOT NULL,
        runs INTEGER NOT NULL,
        saved_at REAL NOT NULL,
        UNIQUE (task, version, device, key))""",
    """CREATE TABLE configs (
        id INTEGER PRIMARY KEY,
        device TEXT NOT NULL,
        problem TEXT NOT NULL,
        config TEXT NOT NULL,
        seconds REAL NOT NULL,
        saved_at REAL NOT NULL,
        UNIQUE (device, problem))""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

# From https://www.sqlite.org/fileformat.html: the magic text, user_version at 60, application_id at 68.
_PAYLOAD_FRACTIONS = bytes([64, 32, 32])  # The same in every SQLite file.
_HEADER = struct.Struct(">16s44xi4xi")
_MAGIC = b"SQLite format 3\0"

# Our statements never change, so a plain SQLITE_ERROR means that a table or a column has gone.
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_REASONS = {
    sqlite3.SQLITE_BUSY: "is locked by another program",
    sqlite3.SQLITE_READONLY: "is read-only",
    sqlite3.SQLITE_FULL: "is on a full disk",
}

# One transaction at a time in this process. Closing any descriptor of a file drops all the process's
# POSIX locks on it, so reading the header must not overlap a transaction, and neither may a fork.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class StoreError(OSError):
    """The file cannot be used as asked, and has been left as it was."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"the tuning store {str(path)!r} {reason}")


class DamagedStoreError(StoreError):
    """The file's contents are not what SQLite wrote."""


@contextmanager
def transaction(
    path: Path, *, write: bool = False, verify: bool = False, wait_seconds: float = LOCK_WAIT_SECONDS
) -> Iterator[sqlite3.Connection]:
    """One transaction, whose every failure is a `StoreError`.

    A writer creates a missing store; to a reader it looks empty. `verify` checks every page first.
    """
    with lock, _translated_errors(path):
        has_contents = _check_header(path)
        if write:
            _check_writable(path)
        if write or has_contents:
            # Readers too ask for write access, where they can have it, to undo a killed writer's work.
            uri = f"{path.as_uri()}?mode={'rwc' if write else 'rw'}"
            with closing(sqlite3.connect(uri, timeout=wait_seconds, isolation_level=None, uri=True)) as db:
                db.text_factory = _decode
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                if write and _is_blank(db):
                    _create_tables(db)
                if not _is_blank(db):
                    # The header was read without SQLite's lock, so it may have changed since.
                    _check_marks(path, _pragma(db, "application_id"), _pragma(db, "user_version"))
                    if verify:
                        _verify(path, db)
                    yield db
                    db.execute("COMMIT")
                    return
        with closing(sqlite3.connect(":memory:")) as empty:
            _create_tables(empty)
            yield empty


def set_aside(path: Path) -> Path | None:
    """Rename a damaged store, overwriting nothing. None if another process has dealt with it already."""
    with lock, _translated_errors(path), _folder_lock(path.parent):
        with suppress(DamagedStoreError), transaction(path, verify=True):
            return None
        _check_writable(path)
        names = (path.with_name(f"{path.name}.damaged-{number}") for number in itertools.count(1))
        kept = next(name for name in names if not os.path.lexists(name))
        # Left behind, the journal would be taken for the new file's.
        with suppress(FileNotFoundError):
            os.rename(f"{path}-journal", f"{kept}-journal")
        return path.rename(kept)


def _check_header(path: Path) -> bool:
    """Refuse what is not ours before SQLite, which may recover a file as it opens it, gets to see it."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise StoreError(path, "is not a file (give the path of one, such as 'tuning.sqlite3')")
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
    except FileNotFoundError:
        return False
    if not header:
        return False
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise DamagedStoreError(path, "is damaged (it is not an SQLite file)")
    if header[21:24] != _PAYLOAD_FRACTIONS:  # Then its marks below mean nothing either.
        raise DamagedStoreError(path, "is damaged (its header is garbled)")
    _, version, application_id = _HEADER.unpack(header)
    _check_marks(path, application_id, version)
    return True


def _check_marks(path: Path, application_id: int, version: int) -> None:
    if application_id != APPLICATION_ID:
        raise StoreError(path, "is another program's database (choose a different path)")
    if version > FORMAT_VERSION:
        raise StoreError(
            path, f"has format {version}, newer than this release's {FORMAT_VERSION} (upgrade dselect)"
        )
    if version < 1:
        raise DamagedStoreError(path, f"is damaged (there is no format {version})")


def _check_writable(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # The mode says what its owner wants, even where we run as root and could write anyway.
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise StoreError(path, "is read-only")
    if not os.access(path.parent, os.W_OK):
        raise StoreError(path, "is in a read-only folder")


def _create_tables(db: sqlite3.Connection) -> None:
    for statement in _SCHEMA:
        db.execute(statement)


def _is_blank(db: sqlite3.Connection) -> bool:
    return _pragma(db, "application_id") == 0 and not db.execute("SELECT 1 FROM sqlite_master").fetchall()


def _verify(path: Path, db: sqlite3.Connection) -> None:
    db.execute("SELECT id, task, version, device, key, work, seconds, runs, saved_at FROM timings LIMIT 0")
    db.execute("SELECT id, device, problem, config, seconds, saved_at FROM configs LIMIT 0")
    if _pragma(db, "integrity_check(1)") != "ok":
        raise DamagedStoreError(path, "is damaged (it fails SQLite's integrity check)")


def _pragma(db: sqlite3.Connection, name: str) -> Any:
    return db.execute(f"PRAGMA {name}").fetchall()[0][0]


def _decode(text: bytes) -> str:
    """Bad UTF-8 becomes lone surrogates, which spoil one row and not the whole query."""
    return text.decode(errors="surrogateescape")


@contextmanager
def _translated_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except OSError as error:
        raise StoreError(path, f"cannot be used ({error.strerror})") from error
    except UnicodeDecodeError as error:  # SQLite's message quoted a garbled schema.
        raise DamagedStoreError(path, "is damaged (its schema is not text)") from error
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in _DAMAGE_CODES:
            raise DamagedStoreError(path, f"is damaged ({str(error)!r})") from error
        raise StoreError(path, _REASONS.get(code, f"cannot be used ({error})")) from error


@contextmanager
def _folder_lock(folder: Path) -> Iterator[None]:
    """Keeps a second process that saw the same damage from renaming the first one's fresh store."""
    if os.name != "posix":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems cannot lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
