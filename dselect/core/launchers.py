"""The first mistakes that people make with launchers, put into words."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

from dselect.core.errors import warn
from dselect.core.failures import add_note
from dselect.core.keys import launcher_name, unwrap
from dselect.core.selection import Candidate

_RESOURCE_PARAMETER = re.compile(r"_|q|r|ex|dev|.*(resource|queue|executor|pool|device|stream|worker|gpu).*")
# None of their functions is meant as a launcher, whatever it raises.
_ARRAY_LIBRARIES = {"numpy", "scipy", "torch"}

# Fewer or shorter launches than this are no sign of a burst that could have been shared.
BLOCKING_LAUNCHES = 8
BLOCKING_SECONDS = 0.01


def explain_mistake(launcher: Callable[..., Any], resource: Any, error: Exception) -> None:
    """An ordinary function gets the resource in place of its first argument, and complains of that."""
    package = str(getattr(unwrap(launcher)[0], "__module__", "")).partition(".")[0]
    is_library = package in _ARRAY_LIBRARIES or package in sys.stdlib_module_names
    if not (is_library or isinstance(error, TypeError | AttributeError | IndexError)):
        return
    try:
        first = next(iter(inspect.signature(launcher).parameters), "")
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        first = ""
    if not _RESOURCE_PARAMETER.fullmatch(first):
        name = launcher_name(launcher)
        add_note(
            error,
            f"{name} is not a Task, so it was called as a launcher, with the resource (a "
            f"{type(resource).__name__}) as its first argument. To run it on its own arguments alone, "
            "submit dselect.task(function), or use policy.executor().",
        )


class BlockingLaunchers:
    """Warns, once, if every launcher so far has run to its end inside `submit`, and all on one resource."""

    def __init__(self) -> None:
        self.is_watching = True
        self._first: Candidate | None = None
        self._launches = 0
        self._seconds = 0.0

    def note(self, name: str, candidate: Candidate, has_ended: bool, seconds: float) -> None:
        self._launches += 1
        self._seconds += seconds
        self._first = self._first or candidate
        if not has_ended or candidate is not self._first:
            self.is_watching = False
        elif self._launches >= BLOCKING_LAUNCHES and self._seconds >= BLOCKING_SECONDS:
            self.is_watching = False
            warn(
                f"launcher {name!r} blocks until its work is done, so all {self._launches} calls went to "
                f"{candidate.name!r} while the other resources stood idle: submit a Task, which runs on its "
                "resource's own thread, or have the launcher only start the work and return"
            )
