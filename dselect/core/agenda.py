"""What a change of state leaves to be done once the policy's lock is released."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable


class Agenda(deque[Callable[["Agenda"], object]]):
    """Steps for one thread. A step adds what follows from it, so a chain of any length needs no recursion."""

    may_hand_over = True
    """False while this thread holds a lock that a back end's `submit` needs."""
    callbacks: deque[Callable[[Agenda], object]] | None = None

    def append_last(self, step: Callable[[Agenda], object]) -> None:
        """Add a step that may block, such as a done-callback. It runs when there is nothing else left."""
        if self.callbacks is None:
            self.callbacks = deque()
        self.callbacks.append(step)

    def run(self) -> None:
        """Take every step, even after an interrupted one: a task's end may hang on each."""
        interrupts: list[BaseException] = []
        while steps := self or self.callbacks:
            try:
                steps.popleft()(self)
            except BaseException as interrupt:
                interrupts.append(interrupt)
        if interrupts:
            raise interrupts.pop(0)
