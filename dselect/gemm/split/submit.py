"""One product over several devices, when a policy's model says that it will finish sooner."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

from dselect.core.submission import Submission
from dselect.core.task import Task
from dselect.gemm.call import cost
from dselect.gemm.call.arguments import Call
from dselect.gemm.call.execute import execute
from dselect.gemm.config import GemmConfig
from dselect.gemm.product import Product
from dselect.gemm.residency import Resident
from dselect.gemm.split.shares import Plan, replan
from dselect.gemm.task import device_refusal, gemm, shares_our_memory
from dselect.gemm.views import Array
from dselect.policies.earliest_finish import EarliestFinishPolicy
from dselect.timing.forecast import Forecast

# Below this, about half a millisecond on one core, a second hand-off eats what a second device saves.
LEAST_MULTIPLY_ADDS = 1 << 26
MAX_PLANS = 1024  # per policy

# By policy and key. Threads may race on a plan, which at worst stands a little longer.
_plans: WeakKeyDictionary[EarliestFinishPolicy, dict[Hashable, Plan]] = WeakKeyDictionary()


def may_split(policy: EarliestFinishPolicy, call: Call) -> bool:
    return (
        call.size * call.k >= LEAST_MULTIPLY_ADDS
        and len({candidate.silicon for candidate in policy.candidates}) > 1
    )


def run(policy: EarliestFinishPolicy, call: Call) -> tuple[Any, list[Any]]:
    """The result of the call, and the resources that worked on it."""
    resources: list[Any] = []
    result = execute(call, lambda product: resources.extend(_multiply(policy, call, product)))
    return result, resources


def _multiply(policy: EarliestFinishPolicy, call: Call, product: Product) -> list[Any]:
    """Submit the product whole or in panels, each as a task of its own, and wait for it."""
    plan = _plan(policy, call, product)
    panels = plan.panels(product)
    tasks = [_only_on(policy, silicon) for silicon in plan.shares] if len(panels) > 1 else [gemm]
    # Panels of columns interleave in memory, and OpenCL forbids buffers over overlapping host memory.
    in_place = panels[0].n == product.n and all(shares_our_memory(each.target) for each in policy.candidates)

    def submit(task: Task, panel: Product) -> Submission[Any]:
        args, kwargs = _arguments(panel, call.config)
        return policy.submit(task, *args, _unbatched(panel.out) if in_place else None, **kwargs)

    submissions: list[Submission[Any]] = []
    try:
        submissions.extend(map(submit, tasks, panels))
        for index, panel in enumerate(panels):
            if tasks[index] is not gemm and _met_fault(policy, submissions[index]):
                _plans[policy].clear()
                submissions[index] = submit(gemm, panel)
            result = submissions[index].result()
            if not in_place:
                panel.out[...] = result
    except BaseException as error:
        running = [submission for submission in submissions if not submission.cancel()]
        if isinstance(error, Exception):  # they still write to the caller's array
            for submission in running:
                submission.exception()  # waited for, and read, or the policy would log the same failure again
        raise
    return [submission.resource for submission in submissions]


def _plan(policy: EarliestFinishPolicy, call: Call, product: Product) -> Plan:
    """The standing plan while it lasts. Other work in flight calls for one that counts the backlogs."""
    forecast = partial(_forecast, policy, call.config)
    plans, key = _plans.setdefault(policy, {}), cost.key(call)
    if any(candidate.in_flight for candidate in policy.candidates):
        return replan(forecast, product, None)
    plan = plans.get(key)
    if plan is None or plan.calls <= 0:
        plan = replan(forecast, product, plan)
    if len(plans) > MAX_PLANS:
        plans.clear()
    plans[key] = plan._replace(calls=plan.calls - 1)
    return plan


def _only_on(policy: EarliestFinishPolicy, silicon: int) -> Task:
    """`gemm` for one processor. Left to choose, a policy with one stale timing puts two panels on another."""
    targets = [each.target for each in policy.candidates if each.silicon == silicon]

    def accepts(target: Any, /, *args: Any, **kwargs: Any) -> str | None:
        if any(target is each for each in targets):
            return device_refusal(target, *args, **kwargs)
        return "has a panel of its own"

    task = copy.copy(gemm)
    task.accepts, task.retries = accepts, 0
    return task


def _met_fault(policy: EarliestFinishPolicy, submission: Submission[Any]) -> bool:
    error = submission.exception()
    return error is not None and any(
        each.backend.is_fault(error) for each in policy.candidates if each.resource is submission.resource
    )


def _forecast(policy: EarliestFinishPolicy, config: GemmConfig | None, product: Product) -> list[Forecast]:
    """The best forecast for each processor, soonest first. Resources that share one cannot share work."""
    best: dict[int, Forecast] = {}
    forecasts = policy._forecast(gemm, *_arguments(product, config))
    for each in sorted(forecasts, key=attrgetter("finish_seconds")):
        best.setdefault(each.candidate.silicon, each)
    return list(best.values())


def _arguments(panel: Product, config: GemmConfig | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call of `gemm` for the panel, with the same key as a user's own call of that shape."""
    b = panel.b if panel.b.strides[0] else panel.b[:1]
    operands = _operand(panel.a, panel.a_resident), _operand(b, panel.b_resident)
    if config is None and panel.is_plain:
        return operands, {}
    return operands, {
        "alpha": panel.alpha,
        "beta": panel.beta,
        "c": None if panel.c is None else _unbatched(panel.c),
        "epilogue": panel.epilogue and panel.epilogue.map_arrays(_unbatched),
        "out_mask": panel.out_mask,
        "a_mask": panel.a_mask,
        "mask_block": panel.mask_block,
        "config": config,
    }


def _operand(view: Array, owner: Resident | None) -> Array | Resident:
    return _unbatched(view) if owner is None else owner.part(_unbatched(view))


def _unbatched(array: Array) -> Array:
    return array[0] if len(array) == 1 else array
