"""Runs each new program on a problem with a known answer, before it serves a user.

Compilers have bugs, and a miscompiled kernel reports no error.
"""

from collections.abc import Callable, Hashable

import numpy as np
import pyopencl as cl

from dselect.opencl.arrays import Array
from dselect.opencl.programs import BuildError
from dselect.opencl.workspace import workspace

MOST_VERDICTS = 4096  # Per device. The oldest is dropped, and reached again if it is needed.


class WrongAnswerError(BuildError):
    """A program built, and then failed its known-answer check."""


def require(queue: cl.CommandQueue, key: Hashable, check: Callable[..., None], *args: object) -> None:
    """Raise `WrongAnswerError` unless `check(queue, *args)` passes on the queue's device.

    `key` stands for all the programs that the check runs: their sources will do. Its verdict is kept, so a
    later call costs one look-up. Any other error from `check` is no verdict, and passes through.
    """
    space = workspace(queue)
    verdicts = space.verdicts
    if key not in verdicts:
        with space.build_lock:
            if key not in verdicts:
                if len(verdicts) >= MOST_VERDICTS:
                    del verdicts[next(iter(verdicts))]
                try:
                    check(queue, *args)
                except WrongAnswerError as error:
                    verdicts[key] = f"the compiler of {space.device.name!r} got it wrong: {error}"
                else:
                    verdicts[key] = None
    if failure := verdicts.get(key):
        raise WrongAnswerError(failure)


def expect(result: Array, answer: Array, tolerance: Array | float = 0) -> None:
    """Raise `WrongAnswerError` unless `result` is within the absolute `tolerance` of `answer`."""
    with np.errstate(all="ignore"):
        right = (result == answer) | (abs(result - answer) <= tolerance) | np.isnan(result) & np.isnan(answer)
    if wrong := right.size - np.count_nonzero(right):
        raise WrongAnswerError(f"{wrong} of {right.size} results of a known-answer check are wrong")


def small_integers(shape: tuple[int, ...], dtype: np.dtype[np.generic], seed: int) -> Array:
    """Operands whose sums of products are exact in any order. None is zero, so every term counts."""
    return np.random.default_rng(seed).choice(np.array([-2, -1, 1, 2], dtype), shape)
