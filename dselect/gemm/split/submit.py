"""Submits a product whole or in panels, each as a task of its own, and waits for it."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from operator import attrgetter
from typing import Any, cast
from weakref import WeakKeyDictionary

from dselect.backends import shares_our_memory
from dselect.core.policy import PolicyBase
from dselect.core.submission import Submission
from dselect.core.task import Task
from dselect.data import Resident
from dselect.fusion.views import Array
from dselect.gemm.call import cost
from dselect.gemm.call.arguments import GemmCall
from dselect.gemm.call.execute import execute, resolve_prologue
from dselect.gemm.config import GemmConfig
from dselect.gemm.product import Product
from dselect.gemm.split.shares import Division, divide
from dselect.timing.forecast import Forecast, Forecasting

# Below this, about half a millisecond on one core, a second hand-off eats what a second device saves.
LEAST_MULTIPLY_ADDS = 1 << 26
MOST_DIVISIONS = 1024  # per policy

# By policy and key. Threads may race on a division, which at worst stands a little longer.
_divisions: WeakKeyDictionary[PolicyBase, dict[Hashable, Division]] = WeakKeyDictionary()


def may_split(policy: PolicyBase, call: GemmCall) -> bool:
    """Panels are cut and joined on the host, so what lies on a device, or is to stay there, is left whole."""
    return (
        len(policy.candidates) > 1
        and call.sizes.size * call.sizes.k >= LEAST_MULTIPLY_ADDS
        and not call.keep
        and len({candidate.silicon for candidate in policy.candidates}) > 1
        and isinstance(policy, Forecasting)
        and not any(isinstance(operand, Resident) and operand.host is None for operand in call.operands)
    )


def run(gemm: Task, policy: PolicyBase, call: GemmCall) -> Any:
    return execute(resolve_prologue(call), partial(_multiply, gemm, policy, call))


def _multiply(gemm: Task, policy: PolicyBase, call: GemmCall, product: Product) -> None:
    division = _division(gemm, policy, call, product)
    panels = division.panels(product)
    tasks = [_only_on(gemm, policy, silicon) for silicon in division.shares] if len(panels) > 1 else [gemm]
    # Panels of columns interleave in memory, and OpenCL forbids buffers over overlapping host memory.
    in_place = panels[0].n == product.n and all(shares_our_memory(each.target) for each in policy.candidates)

    def submit(task: Task, panel: Product) -> Submission[Any]:
        args, kwargs = _arguments(panel, call.config)
        return policy.submit(task, *args, _result(panel) if in_place else None, **kwargs)

    submissions: list[Submission[Any]] = []
    try:
        submissions.extend(map(submit, tasks, panels))
        for index, panel in enumerate(panels):
            if tasks[index] is not gemm and _met_fault(policy, submissions[index]):
                _divisions[policy].clear()
                submissions[index] = submit(gemm, panel)
            result = submissions[index].result()
            if not in_place:
                _result(panel)[...] = result
    except BaseException as error:
        running = [submission for submission in submissions if not submission.cancel()]
        if isinstance(error, Exception):  # they still write to the caller's array
            for submission in running:
                submission.exception()  # waited for, and read, or the policy would log the same failure again
        raise


def _division(gemm: Task, policy: PolicyBase, call: GemmCall, product: Product) -> Division:
    """The standing one while it lasts. Other work in flight calls for one that counts the backlogs."""
    forecast = partial(_forecast, gemm, cast(Forecasting, policy), call.config)
    divisions, key = _divisions.setdefault(policy, {}), cost.key(call)
    if any(candidate.in_flight for candidate in policy.candidates):
        return divide(forecast, product, None)
    division = divisions.get(key)
    if division is None or division.calls <= 0:
        division = divide(forecast, product, division)
    if len(divisions) > MOST_DIVISIONS:
        divisions.clear()
    divisions[key] = division._replace(calls=division.calls - 1)
    return division


def _only_on(gemm: Task, policy: PolicyBase, silicon: int) -> Task:
    """`gemm` for one processor. Left to choose, a policy with one stale timing puts two panels on another."""
    task = gemm.options(on=[each.name for each in policy.candidates if each.silicon == silicon])
    task.retries = 0
    return task


def _met_fault(policy: PolicyBase, submission: Submission[Any]) -> bool:
    error = submission.exception()
    return error is not None and any(
        each.backend.is_fault(error) for each in policy.candidates if each.resource is submission.resource
    )


def _forecast(gemm: Task, policy: Forecasting, config: GemmConfig | None, product: Product) -> list[Forecast]:
    """The best forecast for each processor, soonest first. Resources that share one cannot share work."""
    best: dict[int, Forecast] = {}
    args, kwargs = _arguments(product, config)
    for each in sorted(policy.forecast(gemm, *args, **kwargs), key=attrgetter("finish_seconds")):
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
        "prologue": panel.prologue and panel.prologue.map_arrays(_unbatched),
        "epilogue": panel.epilogue,
        "out_mask": panel.out_mask,
        "a_mask": panel.a_mask,
        "mask_block": panel.mask_block,
        "config": config,
    }


def _result(panel: Product) -> Array:
    """The panel's `out` in the shape that its call gives, which a reduction may leave without columns."""
    out = _unbatched(panel.out)
    return out if panel.epilogue is None or panel.epilogue.structure.keepdims else out[..., 0]


def _operand(view: Array, owner: Resident | None) -> Array | Resident:
    return _unbatched(view) if owner is None else owner.part(_unbatched(view))


def _unbatched(array: Array) -> Array:
    return array[0] if len(array) == 1 else array
