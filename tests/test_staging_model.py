"""Any order of calls, prefetches, moves, faults and reads: values stay right, room is kept, nothing hangs."""

from collections import deque

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from spaces import CardArray, CardMemory, block

import dselect as ds
from dselect.core import staging

NBYTES = 80
CAPACITY_BYTES = 4 * NBYTES
TASK = ds.Task("model", cpu=id, staged=True)

picks = st.integers(0, 99)


class SteppedMemory(CardMemory):
    """Its moves happen when the test says so."""

    def __init__(self, steps, is_direct):
        super().__init__(CAPACITY_BYTES)
        self.steps, self.is_direct = steps, is_direct

    def schedule(self, run, nbytes):
        self.steps.append(run)

    def can_fetch(self, source):
        return self.is_direct


class Call:
    def __init__(self, residents, values):
        self.arrays = staging.call_arrays(TASK, residents, {})
        self.values = values
        self.memory = None
        self.state = "ready"

    def arrived(self, error):
        assert self.state == "bringing"
        assert error is None or isinstance(error, ds.DeviceError)
        self.state = "running" if error is None else "ready"
        if error is not None:
            self.arrays.release()


def pick(items, index):
    return items[index % len(items)]


class Staging(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.steps = deque()
        self.spaces = [SteppedMemory(self.steps, is_direct) for is_direct in (False, True)]
        self.memories = [None, *(staging.memory_of(space, space) for space in self.spaces)]
        self.made = 0
        self.residents = {}
        self.calls = []
        for _ in range(6):
            self.make_resident()

    def in_state(self, state):
        return [call for call in self.calls if call.state == state]

    def new_block(self):
        self.made += 1
        return block(self.made, NBYTES)

    def make_resident(self):
        array = self.new_block()
        self.residents[self.made] = ds.resident(array)

    def hand_over(self, call, memory):
        call.memory, call.state = memory, "bringing"
        if call.arrays.bring(memory, None, call.arrived):
            call.arrived(None)

    def finish(self, call):
        space = call.memory and call.memory.space
        assert all(space.holds(each) if space else type(each) is np.ndarray for each in call.arrays.args)
        assert [getattr(each, "values", each)[0] for each in call.arrays.args] == call.values
        result = self.new_block()
        self.residents[self.made] = call.arrays.keep(CardArray(space, result) if space else result, "card")
        call.arrays.release()
        self.calls.remove(call)

    @rule(inputs=st.lists(picks, min_size=1, max_size=3), where=picks, is_prefetch=st.booleans())
    def place(self, inputs, where, is_prefetch):
        values = [pick(list(self.residents)[::-1], index) for index in inputs]
        self.calls.append(Call(tuple(self.residents[value] for value in values), values))
        if is_prefetch:
            self.calls[-1].arrays.prefetch(pick(self.memories, where))
        else:
            self.hand_over(self.calls[-1], pick(self.memories, where))

    @precondition(lambda self: self.in_state("ready"))
    @rule(which=picks, where=picks)
    def start(self, which, where):
        self.hand_over(pick(self.in_state("ready"), which), pick(self.memories, where))

    @precondition(lambda self: self.steps)
    @rule(which=picks, count=st.integers(1, 4))
    def move(self, which, count):
        for _ in range(count):
            if self.steps:
                self.steps.rotate(which)
                self.steps.popleft()()

    @precondition(lambda self: self.in_state("running"))
    @rule(which=picks)
    def end(self, which):
        self.finish(pick(self.in_state("running"), which))

    @precondition(lambda self: self.calls)
    @rule(which=picks)
    def take_back(self, which):
        call = pick(self.calls, which)
        call.arrays.release()
        call.state = "ready"

    @precondition(lambda self: self.steps)
    @rule(where=picks, direction=st.sampled_from(["upload_error", "download_error"]))
    def fail_a_move(self, where, direction):
        space = pick(self.spaces, where)
        setattr(space, direction, OSError)
        self.steps.popleft()()
        setattr(space, direction, None)

    @rule(which=picks)
    def read(self, which):
        value = pick(list(self.residents)[::-1], which)
        assert self.residents[value].get()[0] == value

    @precondition(lambda self: len(self.residents) > 3)
    @rule(which=picks)
    def drop(self, which):
        del self.residents[pick(list(self.residents), which)]

    @invariant()
    def stays_within_capacity(self):
        assert all(memory.free_bytes >= 0 for memory in self.memories[1:])

    @invariant()
    def whoever_waits_has_something_to_wait_for(self):
        assert not self.in_state("bringing") or self.steps or self.in_state("running")

    def teardown(self):
        while self.calls or self.steps:
            if self.steps:
                self.steps.popleft()()
            elif self.in_state("running"):
                self.end(0)
            else:
                assert not self.in_state("bringing")
                self.hand_over(self.calls[0], self.memories[1])
        assert all(each.get()[0] == value for value, each in self.residents.items())
        self.residents.clear()
        assert [memory.used_bytes for memory in self.memories[1:]] == [0, 0]


TestStaging = Staging.TestCase
TestStaging.settings = settings(max_examples=60, stateful_step_count=60)
