"""Results in order, from submissions made only a bounded way ahead."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from dselect.core.submission import Submission


def results_in_order(submissions: Iterator[Submission[Any]], lookahead: int) -> Iterator[Any]:
    pending: deque[Submission[Any]] = deque()
    refusal: Exception | None = None
    try:
        while True:
            try:
                pending.append(next(submissions))
            except StopIteration:
                break
            except Exception as error:
                refusal = error  # As with `map`, the results before it come first.
                break
            while pending and (len(pending) >= lookahead or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
        if refusal is not None:
            raise refusal
    finally:
        for submission in reversed(pending):
            submission.cancel()
