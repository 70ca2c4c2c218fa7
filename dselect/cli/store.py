"""Show or clear the tuning store: the timings that policies saved, and the winners of `dselect tune`."""

import argparse
import dataclasses
import json
from collections import defaultdict
from pathlib import Path

from dselect.cli import output
from dselect.store import file as store_file
from dselect.store import rows as store_rows
from dselect.store.rows import MOVES, SECOND_LOOK, Timing, TunedConfig
from dselect.store.store import resolve_path


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    show = actions.add_parser("show", help="print what has been learned")
    show.add_argument("--all", action="store_true", help="list every timing, not a line per task and device")
    clear = actions.add_parser("clear", help="forget all of it")
    for action in (show, clear):
        action.add_argument("path", nargs="?", type=Path, help="the store (default: the user's own)")
        output.add_json_option(action)


def run(args: argparse.Namespace) -> int:
    path = resolve_path(args.path or True)
    if args.path:
        _check_named(path)
    if args.action == "show":
        _show(path, as_json=args.json, every_timing=args.all)
    else:
        _clear(path, as_json=args.json)
    return 0


def _check_named(path: Path) -> None:
    """A mistyped path must not get somebody's file renamed as a damaged store."""
    if not path.exists():
        raise FileNotFoundError(f"there is no tuning store at {str(path)!r}")
    if path.is_file() and path != resolve_path(True):
        with path.open("rb") as file:
            if not b"SQLite format 3".startswith(file.read(15)):
                raise ValueError(f"{str(path)!r} is not a tuning store, or is damaged; it was left as it is")


def _show(path: Path, *, as_json: bool, every_timing: bool) -> None:
    try:
        with store_file.transaction(path, verify=True) as db:
            timings, configs = store_rows.select_timings(db), store_rows.select_configs(db)
    except store_file.DamagedStoreError as error:
        raise OSError(f"{error}; `dselect store clear` sets it aside") from error
    timings = [each for each in timings if each.key != SECOND_LOOK]
    timings.sort(key=lambda timing: (timing.task, timing.version, timing.device, timing.work, timing.key))

    if as_json:
        output.print_json(
            {
                "path": str(path),
                "timings": [dataclasses.asdict(timing) for timing in timings],
                "configs": [
                    dataclasses.asdict(each) | {"config": json.loads(each.config)} for each in configs
                ],
            }
        )
        return
    output.say(f"Tuning store: {path}")
    if not timings and not configs:
        output.say("It is empty. Pass store=True to a learning policy, or run `dselect tune`.")
    if runs := [each for each in timings if each.task != MOVES]:
        output.say()
        (_list_timings if every_timing else _summarise_timings)(runs)
    if moves := [each for each in timings if each.task == MOVES and each.work]:
        output.say()
        _list_moves(moves)
    if configs:
        output.say()
        _list_configs(configs)


def _summarise_timings(timings: list[Timing]) -> None:
    groups: defaultdict[tuple[str, ...], list[Timing]] = defaultdict(list)
    for timing in timings:
        groups[timing.task, timing.version, timing.device].append(timing)
    columns = ("task", "version", "device", "keys", "runs", "fastest", "slowest")
    rows = (
        (
            *subject,
            len(group),
            sum(timing.runs for timing in group),
            output.duration(min(timing.seconds for timing in group)),
            output.duration(max(timing.seconds for timing in group)),
        )
        for subject, group in groups.items()
    )
    output.table(columns, rows, title="Timings (--all lists every key)", right=columns[3:])


def _list_timings(timings: list[Timing]) -> None:
    columns = ("task", "version", "device", "key", "runs", "time")
    rows = ((*timing.subject, timing.runs, output.duration(timing.seconds)) for timing in timings)
    output.table(columns, rows, title="Timings", right=columns[4:])


def _list_moves(moves: list[Timing]) -> None:
    rows = (
        (each.version, each.device, f"{each.work[0]:,.0f}", output.duration(each.seconds)) for each in moves
    )
    output.table(("from", "to", "bytes", "time"), rows, title="Moves", right=("bytes", "time"))


def _list_configs(configs: list[TunedConfig]) -> None:
    rows = ((each.device, each.problem, output.duration(each.seconds)) for each in configs)
    title = "Tuned kernel configurations (--json gives their parameters)"
    output.table(("device", "problem", "time"), rows, title=title, right=("time",))


def _clear(path: Path, *, as_json: bool) -> None:
    timings = configs = 0
    kept = None
    try:
        # Emptying the tables, unlike deleting the file, is safe beside processes that are writing to it.
        with store_file.transaction(path, write=path.exists(), verify=True) as db:
            timings, configs = store_rows.delete_all(db)
    except store_file.DamagedStoreError:
        kept = store_file.set_aside(path)

    if as_json:
        output.print_json(
            {"path": str(path), "timings": timings, "configs": configs, "set_aside": kept and str(kept)}
        )
    elif kept:
        output.say(f"The store was damaged, and is kept as {kept}")
    else:
        output.say(f"Cleared {path} (timings: {timings}, tuned configurations: {configs})")
