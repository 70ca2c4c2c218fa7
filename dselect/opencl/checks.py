"""Runs each new program on a problem with a known answer, before it serves a user.

Compilers have bugs, and a miscompiled kernel reports no error.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pyopencl as cl

from dselect.core.context import Scope
from dselect.opencl.arrays import Array
from dselect.opencl.programs import BuildError
from dselect.opencl.workspace import workspace

MOST_VERDICTS = 4096  # Per device. Beyond it, checks run again.
_UNCHECKED = "unchecked"


class WrongAnswerError(BuildError):
    """A program built, and then failed its known-answer check."""


def require(queue: cl.CommandQueue, key: Hashable, check: Callable[..., None], *args: object) -> None:
    """Raise `WrongAnswerError` unless `check(queue, *args)` passes on the queue's device.

    `key` stands for all the programs that the check runs: their sources will do. Its verdict is kept, so a
    later call costs one look-up. Any other error from `check` is no verdict, and passes through.
    """
    space = workspace(queue)
    failure = space.verdicts.get(key, _UNCHECKED)
    if failure == _UNCHECKED:  # Two threads may both run the check. Only its builds are slow, and they wait.
        try:
            Scope(None).call(check, queue, *args)  # Its notes and transfers are no part of the user's task.
            failure = None
        except WrongAnswerError as error:
            failure = f"{space.device.name!r} compiles it wrongly: {error}"
        if len(space.verdicts) >= MOST_VERDICTS:
            space.verdicts.clear()
        space.verdicts[key] = failure
    if failure:
        raise WrongAnswerError(failure)


def expect(result: Array, answer: Array, tolerance: Array | float = 0) -> None:
    """Raise `WrongAnswerError` unless `result` is within the absolute `tolerance` of `answer`."""
    with np.errstate(all="ignore"):
        right = (result == answer) | (abs(result - answer) <= tolerance) | np.isnan(result) & np.isnan(answer)
    expect_no(~right)


def expect_no(mismatches: Array) -> None:
    if wrong := np.count_nonzero(mismatches):
        raise WrongAnswerError(f"{wrong} of {mismatches.size} results of a known-answer check are wrong")


def small_integers(shape: tuple[int, ...], dtype: np.dtype[Any], seed: int) -> Array:
    """Operands whose sums of products are exact in any order. None is zero, so every term counts."""
    return np.random.default_rng(seed).choice(np.array([-2, -1, 1, 2], dtype), shape)
