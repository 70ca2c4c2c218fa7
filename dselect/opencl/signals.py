"""Undoes what loading a driver does to the program's signal handlers.

The LLVM inside PoCL and Intel's runtime takes over fifteen signals, for the sake of its temporary files:
PoCL's as it lists its devices, and Intel's at its first context.
`signal.signal` works on the main thread alone, and knows only Python's handlers, so this asks the C library.
"""

import contextlib
import ctypes
import os
import signal
from collections.abc import Collection, Iterator

_SIGACTION_BYTES = 512  # More than the structure takes on any system. It is never looked into.


@contextlib.contextmanager
def handlers_kept(*, but: Collection[int] = ()) -> Iterator[None]:
    if os.name != "posix":
        yield
        return
    sigaction = ctypes.CDLL(None).sigaction
    saved = {}
    for number in signal.valid_signals().difference(but):
        action = ctypes.create_string_buffer(_SIGACTION_BYTES)
        if sigaction(number, None, action) == 0:
            saved[number] = action, _python_handler(number)
    try:
        yield
    finally:
        for number, (action, handler) in saved.items():
            if _python_handler(number) == handler:  # Or else the main thread has set another meanwhile.
                sigaction(number, action, None)


def _python_handler(number: int) -> object:
    """All of Python's own handlers are one to the C library."""
    handler = signal.getsignal(number)
    return callable(handler) or handler
