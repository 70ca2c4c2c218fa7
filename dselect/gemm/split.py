"""One product over several devices, when a policy's model says that it will finish sooner."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from dselect.gemm.call import Call
from dselect.gemm.config import GemmConfig
from dselect.gemm.execute import execute
from dselect.gemm.product import Product
from dselect.gemm.residency import Resident
from dselect.gemm.task import gemm, shares_our_memory
from dselect.gemm.views import Array
from dselect.policies.earliest_finish import EarliestFinishPolicy
from dselect.submission import Submission
from dselect.timing.forecast import Forecast

# Below this, about half a millisecond on one core, a second hand-off eats what a second device saves.
LEAST_MULTIPLY_ADDS = 1 << 26
# A split must promise to take at most this share of the time of the whole on the best device.
WORTHWHILE = 0.9
# New shares must promise to take at most this share of the time, or they would chase noise.
WORTH_REBALANCING = 0.93
# Shares come in this many steps per device, so that panels' shapes recur and their timings apply.
STEPS_PER_DEVICE = 6
# Cuts fall on multiples of this, as the kernels' tiles do, where the axis is long enough.
ALIGNMENT = 16
# Each panel of rows reads all of b, which fewer rows than this do not pay for.
LEAST_ROWS = 128

Forecaster = Callable[[Product], list[Forecast]]


class Part(NamedTuple):
    """A panel, and how it would do on the device that it is meant for."""

    panel: Product
    forecast: Forecast


def may_split(policy: EarliestFinishPolicy, call: Call) -> bool:
    return (
        call.size * call.k >= LEAST_MULTIPLY_ADDS
        and len({candidate.silicon for candidate in policy.candidates}) > 1
    )


def run(policy: EarliestFinishPolicy, call: Call) -> tuple[Any, list[Any]]:
    """The result of the call, and the resources that worked on it."""
    resources: list[Any] = []
    result = execute(call, lambda product: resources.extend(_multiply(policy, product, call.config)))
    return result, resources


def _multiply(policy: EarliestFinishPolicy, product: Product, config: GemmConfig | None) -> list[Any]:
    """Submit the product whole or in panels, as ordinary tasks that the policy places, and wait for it."""
    forecast = partial(_forecast, policy, config)
    whole = forecast(product)
    panels = _plan(forecast, product, whole)
    # Panels of columns interleave in memory, and OpenCL forbids buffers over overlapping host memory.
    in_place = panels[0].n == product.n and all(shares_our_memory(each.candidate.target) for each in whole)
    submissions: list[Submission[Any]] = []
    try:
        for panel in panels:
            args, kwargs = _arguments(panel, config)
            submissions.append(
                policy.submit(gemm, *args, _unbatched(panel.out) if in_place else None, **kwargs)
            )
        for panel, submission in zip(panels, submissions, strict=True):
            result = submission.result()
            if not in_place:
                panel.out[...] = result
    except BaseException as error:
        running = [submission for submission in submissions if not submission.cancel()]
        if isinstance(error, Exception):  # they still write to the caller's array
            for submission in running:
                submission.exception()  # waited for, and read, or the policy would log the same failure again
        raise
    return [submission.resource for submission in submissions]


def _plan(forecast: Forecaster, product: Product, whole: list[Forecast]) -> list[Product]:
    """The panels to submit, largest first, so that the policy gives that one to the fastest device."""
    if len(whole) < 2:
        return [product]
    panels = _cut(product, [1] * len(whole))
    forecasts = forecast(panels[0])
    if not forecasts or not all(each.is_timed for each in forecasts):
        return panels  # each device needs a timing anyway, and a panel is a cheaper way to it than the whole
    parts = [Part(panels[0], each) for each in forecasts]

    # Equal panels stop being timed once unequal ones run. So the first round only finds the panels that
    # have been running, and the second goes by their timings.
    for _ in range(2):
        shares = _balance(product, parts)
        if shares is None:
            break
        panels = _cut(product, [steps for steps, _ in shares])
        parts = [
            Part(panel, next((each for each in forecast(panel) if each.candidate is was.candidate), was))
            for panel, (_, was) in zip(panels, shares, strict=False)
        ]
    seconds = max(part.forecast.finish_seconds for part in parts)
    return panels if seconds < WORTHWHILE * whole[0].finish_seconds else [product]


def _balance(product: Product, parts: list[Part]) -> list[tuple[int, Forecast]] | None:
    """Shares in steps, largest first, if they would end clearly sooner than these parts do."""
    total_steps = STEPS_PER_DEVICE * len(parts)
    steps = [0] * len(parts)

    def end_seconds(index: int, steps: int) -> float:
        panel, forecast = parts[index]
        share = steps / total_steps
        return forecast.wait_seconds + forecast.seconds * share * product.out.size / panel.out.size

    for _ in range(total_steps):
        steps[min(range(len(parts)), key=lambda index: end_seconds(index, steps[index] + 1))] += 1
    used = sorted((index for index in range(len(parts)) if steps[index]), key=lambda index: -steps[index])
    seconds = max(end_seconds(index, steps[index]) for index in used)
    if seconds >= WORTH_REBALANCING * max(part.forecast.finish_seconds for part in parts):
        return None
    return [(steps[index], parts[index].forecast) for index in used]


def _forecast(policy: EarliestFinishPolicy, config: GemmConfig | None, product: Product) -> list[Forecast]:
    """The best forecast for each processor, soonest first. Resources that share one cannot share work."""
    best: dict[int, Forecast] = {}
    forecasts = policy._forecast(gemm, *_arguments(product, config))
    for each in sorted(forecasts, key=attrgetter("finish_seconds")):
        best.setdefault(each.candidate.silicon, each)
    return list(best.values())


def _cut(product: Product, weights: Sequence[int]) -> list[Product]:
    """Panels in these proportions, along whichever axis repeats the least work."""
    parts = len(weights)
    if product.batch >= STEPS_PER_DEVICE * parts or product.batch % parts == 0:
        return [product.panel(batches=cut) for cut in _slices(product.batch, weights, 1)]
    by_rows = product.m >= min(product.n_out, LEAST_ROWS * parts)
    length = product.m if by_rows else product.n_out
    unit = ALIGNMENT if length >= ALIGNMENT * STEPS_PER_DEVICE * parts else 1
    cuts = _slices(length, weights, product.mask_block if product.masked else unit)
    return [product.panel(rows=cut) if by_rows else product.panel(columns=cut) for cut in cuts]


def _slices(length: int, weights: Sequence[int], unit: int) -> list[slice]:
    ends = [round(length * total / sum(weights) / unit) * unit for total in accumulate(weights[:-1])]
    edges = sorted({0, length, *(end for end in ends if end < length)})
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _arguments(panel: Product, config: GemmConfig | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call of `gemm` for the panel, with the same key as a user's own call of that shape."""
    b = panel.b if panel.b.strides[0] else panel.b[:1]
    operands = _operand(panel.a, panel.a_resident), _operand(b, panel.b_resident)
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
