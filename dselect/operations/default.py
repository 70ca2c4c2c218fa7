"""Runs a call that has no policy the way that has been fastest, and starts no driver before that can pay."""

from __future__ import annotations

import logging
import math
import os
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

from dselect.backends.discovery import discover, offers_host
from dselect.core import lifecycle
from dselect.core.backend import HOST_PROCESSOR
from dselect.core.errors import DeviceError
from dselect.opencl import builds
from dselect.operations import threads
from dselect.operations.task import SMALL_COST, TINY_COST, CallT, Operation, Prospect, is_queue
from dselect.operations.turns import Schedule, Turns, Way
from dselect.policies.earliest_finish import EarliestFinishPolicy

if TYPE_CHECKING:
    import pyopencl as cl

# The seconds that a class of calls must have taken before each way is considered. A build may take a
# second, which a call that is made once should not wait for.
FIRST_TURNS = {
    Prospect.EVEN: {Way.NUMPY: 0.0, Way.POLICY: 0.001, Way.KERNEL: 0.25},
    Prospect.LIKELY: {Way.NUMPY: 0.0, Way.KERNEL: 0.001, Way.POLICY: 0.001},
    Prospect.CERTAIN: {Way.KERNEL: 0.0, Way.POLICY: 0.0, Way.NUMPY: 2.0},
}
# BLAS's own jobs are slow to earn back discovery's half a second, and slower still a kernel's build.
BEFORE_DISCOVERY_SECONDS = 5.0  # Of all calls.
BEFORE_BUILD_SECONDS = 30.0  # Of one class.
LAUNCH_SECONDS = 100e-6  # About the least that a call takes in a kernel, however small.
MOST_CLASSES = 4096

_log = logging.getLogger("dselect")


@dataclass(frozen=True)
class Devices:
    policy: EarliestFinishPolicy  # Over all of them.
    host_queue: cl.CommandQueue | None
    has_other_processor: bool
    queues_by_limit: dict[int | None, cl.CommandQueue] = field(default_factory=dict)  # On the host.

    @classmethod
    def of(cls, resources: dict[str, Any]) -> Devices:
        policy = EarliestFinishPolicy(resources)
        hosts = (each for each in policy.candidates if each.backend.silicon(each.target) == HOST_PROCESSOR)
        host = next((each.silicon for each in hosts), None)
        on_host = [each.resource for each in policy.candidates if each.silicon == host]
        return cls(
            policy=policy,
            host_queue=next(filter(is_queue, on_host), None),
            has_other_processor=len(on_host) < len(policy.candidates),
        )

    def has_host_kernel(self, operation: Operation[CallT], call: CallT) -> bool:
        return self.host_queue is not None and operation.device_refusal(self.host_queue.device, call) is None


_schedule = Schedule()
_classes: dict[Hashable, tuple[Prospect, Turns | None]] = {}
_devices: Devices | None = None
_discovering = threading.Lock()
_forked = False  # A driver's threads do not survive a fork.


def run(operation: Operation[CallT], call: CallT) -> Any:
    if call.cost < TINY_COST and operation.prospect(call) is Prospect.NONE:
        return operation.run_on_host(call)
    name = operation, operation.call_class(call)
    prospect, turns = _classes.get(name) or _add_class(name, operation.prospect(call), call.cost)
    if turns is None:
        is_required = prospect is Prospect.REQUIRED
        return _run_on_device(operation, call) if is_required else operation.run_on_host(call)

    way = turns.way or turns.begin(partial(_is_offered, operation, call, prospect, turns))
    built, started = builds.count, perf_counter()
    try:
        result = _WAYS[way](operation, call)
    except DeviceError as error:
        if way is Way.NUMPY:
            raise
        _log.warning("%s runs in NumPy for now, after this fault: %s", operation.name, error)
        turns.record_fault(way)
        return operation.run_on_host(call)
    turns.record(way, perf_counter() - started, call.cost, builds.count != built)
    return result


def _add_class(name: Hashable, prospect: Prospect, cost: int) -> tuple[Prospect, Turns | None]:
    if len(_classes) >= MOST_CLASSES:
        _classes.clear()
        _schedule.classes.clear()
    if _forked:
        prospect = Prospect.NONE
    if prospect not in FIRST_TURNS:
        return _classes.setdefault(name, (prospect, None))
    first_turns = FIRST_TURNS[prospect]
    if cost >= SMALL_COST and not offers_host():
        prospect, first_turns = Prospect.CERTAIN, {**FIRST_TURNS[Prospect.CERTAIN], Way.NUMPY: math.inf}
    return _classes.setdefault(name, (prospect, Turns(_schedule, first_turns)))


def _run_on_device(operation: Operation[CallT], call: CallT) -> Any:
    """With one processor there is nothing to choose. A policy also says why no device will do."""
    devices = _devices or _discovered()
    if devices and not devices.has_other_processor and devices.has_host_kernel(operation, call):
        return _run_in_kernel(operation, call)
    return _run_through_policy(operation, call)


def _run_in_numpy(operation: Operation[CallT], call: CallT) -> Any:
    return operation.run_on_host(call)


def _run_in_kernel(operation: Operation[CallT], call: CallT) -> Any:
    assert _devices is not None and _devices.host_queue is not None
    queues, limit = _devices.queues_by_limit, threads.limit()
    queue = queues.get(limit) or queues.setdefault(limit, threads.narrowed(_devices.host_queue, limit))
    try:
        return operation.run_on_queue(queue, call)
    except DeviceError:
        from dselect.opencl.queues import repair

        queues[limit] = repair(queue)
        raise


def _run_through_policy(operation: Operation[CallT], call: CallT) -> Any:
    try:
        if _devices is not None and not lifecycle.exiting:
            return operation.run_through(_devices.policy, call)
    except RuntimeError:
        if not lifecycle.exiting:  # Once the main thread has ended, no executor takes work.
            raise
    return operation.run_on_host(call)


_WAYS = {Way.NUMPY: _run_in_numpy, Way.KERNEL: _run_in_kernel, Way.POLICY: _run_through_policy}


def _is_offered(operation: Operation[CallT], call: CallT, prospect: Prospect, turns: Turns, way: Way) -> bool:
    if way is Way.NUMPY:
        return True
    if not _is_worth_trying(call.cost, prospect, turns, way):
        return False
    devices = _devices if call.cost < SMALL_COST else _discovered()
    if devices is None:
        return False
    return devices.has_other_processor if way is Way.POLICY else devices.has_host_kernel(operation, call)


def _is_worth_trying(cost: int, prospect: Prospect, turns: Turns, way: Way) -> bool:
    if way is Way.KERNEL and turns.is_beside_kernels():
        return True
    if cost < SMALL_COST:
        return way is Way.KERNEL and turns.unit_time(Way.NUMPY) * cost > LAUNCH_SECONDS
    if prospect is not Prospect.EVEN:
        return True
    if way is Way.KERNEL:
        return turns.spent_seconds >= BEFORE_BUILD_SECONDS
    return _schedule.now >= BEFORE_DISCOVERY_SECONDS


def _discovered() -> Devices | None:
    """None if the interpreter began to exit first."""
    global _devices
    with _discovering:
        if _devices is None and not lifecycle.exiting:
            try:
                _devices = Devices.of(discover())
            except RuntimeError:
                if not lifecycle.exiting:
                    raise
    return _devices


def _after_fork() -> None:
    global _forked
    _forked = True
    _classes.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
