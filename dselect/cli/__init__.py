"""The `dselect` command: parses the line, runs one command, and turns its errors into one line each.

A command is a module here with `configure(parser)`, `run(args) -> int`, and its help as its docstring.
"""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from dselect.core.errors import DeviceError, NoResourceError

# The summaries stand here so that `dselect --help` imports no command.
COMMANDS = {
    "demo": "run real matrix products through each policy, and check them",
    "devices": "show what was found, what was left out, and why",
    "plan": "show the kernel configuration chosen for a product, and why",
    "tune": "measure kernel configurations ahead of time, and store the best",
    "compare": "measure every way to run a product here",
    "store": "show or clear what has been learned",
}

EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130  # 128 + SIGINT, as shells report it
EXIT_PIPE_CLOSED = 141  # 128 + SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(sys.argv[1:] if argv is None else argv)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        print("dselect: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # Python flushes standard output once more at exit, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_PIPE_CLOSED
    except (ValueError, OSError, MemoryError, ImportError, DeviceError, NoResourceError) as error:
        _complain("error", str(error) or type(error).__name__)
        return EXIT_BAD_INPUT


def _run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="dselect", description="Decide at run time which device runs each piece of work."
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if name in argv[:1]:
            command = importlib.import_module(f"dselect.cli.{name}")
            subparser.description = command.__doc__
            command.configure(subparser)

    args, rest = parser.parse_known_args(argv)
    if hasattr(args, "shape") and not any(word.startswith("-") for word in rest):
        args.shape += rest  # Options may stand between the sizes.
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if args.version:
        from importlib.metadata import version

        print(f"dselect {version('dselect')}")
        return 0
    if not argv:
        parser.print_help()
        return 0
    if argv[0] not in COMMANDS:
        parser.error(f"give a command first: {', '.join(COMMANDS)}")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        return int(command.run(args))


def _show_warning(message: Warning | str, *_where: Any, **_options: Any) -> None:
    _complain("warning", str(message))


def _complain(level: str, message: str) -> None:
    from dselect.cli.output import printable

    print(f"dselect: {level}: {printable(message, keep_lines=True)}", file=sys.stderr)
