"""The tuning store's rows: what they hold, which of them make sense, and the SQL that moves them."""

import dataclasses
import json
import math
import sqlite3
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# At these limits a typical file is under 20 MB. The rows written longest ago go first.
MAX_TIMINGS = 50_000
MAX_CONFIGS = 10_000
# Keeps a task whose keys never repeat from pushing out what is known about all the others.
MAX_TIMINGS_PER_TASK_AND_DEVICE = 5_000
MAX_TEXT_LENGTH = 2_000
# A year. Anything longer is a flipped bit, not a measurement.
MAX_SECONDS = 365 * 24 * 3600

# The task of a move between memories. Its version is the source, and its device the target.
MOVES = ""
# The key of a row that is no timing: its `runs` are the calls left until the device is tried again.
SECOND_LOOK = "second look"


@dataclass(frozen=True, slots=True)
class Timing:
    """How long one kind of call of a named task takes on one model of device."""

    task: str
    version: str
    device: str
    key: str
    work: tuple[float, ...]
    seconds: float
    runs: int

    @property
    def subject(self) -> tuple[str, str, str, str]:
        """What was timed. The store keeps one row for each."""
        return self.task, self.version, self.device, self.key

    def makes_sense(self) -> bool:
        return (
            all(map(_is_text, self.subject))
            and all(isinstance(amount, int | float) and 0 <= amount < 1e300 for amount in self.work)
            and _is_duration(self.seconds)
            and isinstance(self.runs, int)
            and 0 <= self.runs < 2**63
        )


@dataclass(frozen=True, slots=True)
class TunedConfig:
    """The fastest kernel configuration, as JSON text, that was measured for one problem on one device."""

    device: str
    problem: str
    config: str
    seconds: float

    def makes_sense(self) -> bool:
        return (
            all(map(_is_text, (self.device, self.problem, self.config)))
            and isinstance(_parse_json(self.config), dict)
            and _is_duration(self.seconds)
        )


def select_timings(db: sqlite3.Connection) -> list[Timing]:
    """The timings that make sense, those written longest ago first."""
    rows = db.execute("SELECT task, version, device, key, work, seconds, runs FROM timings ORDER BY id")
    timings = (
        Timing(task, version, device, key, _parse_work(work), seconds, runs)
        for task, version, device, key, work, seconds, runs in rows
    )
    return [timing for timing in timings if timing.makes_sense()]


def select_configs(db: sqlite3.Connection) -> list[TunedConfig]:
    """The configurations that make sense, those written longest ago first."""
    rows = db.execute("SELECT device, problem, config, seconds FROM configs ORDER BY id")
    return [config for row in rows if (config := TunedConfig(*row)).makes_sense()]


def write_timings(db: sqlite3.Connection, timings: Iterable[Timing]) -> None:
    now = time.time()
    rows = [(*each.subject, json.dumps(each.work), each.seconds, each.runs, now) for each in timings]
    # REPLACE gives the row a new, highest id, so ids order the rows by age whatever the clocks say.
    db.executemany(
        "REPLACE INTO timings (task, version, device, key, work, seconds, runs, saved_at)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        rows,
    )
    db.executemany(
        "DELETE FROM timings WHERE id IN (SELECT id FROM timings"
        " WHERE task = ? AND version = ? AND device = ? ORDER BY id DESC LIMIT -1 OFFSET ?)",
        {(*row[:3], MAX_TIMINGS_PER_TASK_AND_DEVICE) for row in rows},
    )
    db.execute(
        "DELETE FROM timings WHERE id <= (SELECT id FROM timings ORDER BY id DESC LIMIT 1 OFFSET ?)",
        (MAX_TIMINGS,),
    )


def write_config(db: sqlite3.Connection, config: TunedConfig) -> None:
    db.execute(
        "REPLACE INTO configs (device, problem, config, seconds, saved_at) VALUES (?, ?, ?, ?, ?)",
        (*dataclasses.astuple(config), time.time()),
    )
    db.execute(
        "DELETE FROM configs WHERE id <= (SELECT id FROM configs ORDER BY id DESC LIMIT 1 OFFSET ?)",
        (MAX_CONFIGS,),
    )


def delete_all(db: sqlite3.Connection) -> tuple[int, int]:
    """Empty the store, and say how many timings and configurations it held."""
    db.execute("DELETE FROM timings WHERE key = ?", (SECOND_LOOK,))
    return db.execute("DELETE FROM timings").rowcount, db.execute("DELETE FROM configs").rowcount


def _is_text(value: object) -> bool:
    if not isinstance(value, str) or len(value) > MAX_TEXT_LENGTH:
        return False
    # SQLite holds UTF-8, which has no spelling for a lone surrogate.
    return value.isascii() or not any("\ud800" <= character <= "\udfff" for character in value)


def _is_duration(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value <= MAX_SECONDS


def _parse_work(text: object) -> tuple[float, ...]:
    amounts = _parse_json(text)
    return tuple(amounts) if isinstance(amounts, list) else (math.nan,)


def _parse_json(text: object) -> Any:
    try:
        return json.loads(text) if isinstance(text, str) else None
    except (ValueError, RecursionError):
        return None
