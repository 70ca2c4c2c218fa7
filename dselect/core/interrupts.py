"""Holds Ctrl-C back for the microseconds in which the books, or an executor's own locks, are half updated.

`ThreadPoolExecutor.submit` takes locks in Python code: a `KeyboardInterrupt` in the wrong place leaves one
held, and the worker blocked for ever. Waits, launchers, tasks and callbacks are never shielded.
"""

# `signal.signal` converts to and from enums, which takes longer than all that is shielded.
from _signal import SIGINT, default_int_handler, getsignal, signal  # type: ignore[import-not-found]
from collections.abc import Callable
from threading import get_ident, main_thread
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_held: list[int] = []
main_ident = main_thread().ident


def shielded(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    # Only the main thread is interrupted. Any other handler is the program's own, or an outer shield.
    if get_ident() != main_ident or getsignal(SIGINT) is not default_int_handler:
        return function(*args, **kwargs)
    try:
        signal(SIGINT, _hold)
        return function(*args, **kwargs)
    finally:
        signal(SIGINT, default_int_handler)
        if _held:
            _held.clear()
            raise KeyboardInterrupt


def exposed(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Lift the shield, if one is up, around code of the user's that may take long."""
    if get_ident() != main_ident or getsignal(SIGINT) is not _hold:
        return function(*args, **kwargs)
    try:
        signal(SIGINT, default_int_handler)
        return function(*args, **kwargs)
    finally:
        signal(SIGINT, _hold)


def adopt_this_thread() -> None:
    """In a forked child, the thread that forked is the main one."""
    global main_ident
    main_ident = get_ident()


def _hold(number: int, frame: object) -> None:
    _held.append(number)
    if len(_held) > 1:  # A hook is blocking, and the user insists.
        raise KeyboardInterrupt
