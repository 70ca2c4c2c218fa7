"""How much of a product each device should get, so that all of them finish together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from dselect.gemm.product import Product
from dselect.timing.forecast import Forecast
from dselect.timing.series import OUTLIERS_FOR_A_CHANGE

# A split must promise to take at most this share of the time of the whole on the best device.
WORTHWHILE = 0.9
# New shares must promise to take at most this share of the time, or they would chase noise.
WORTH_REBALANCING = 0.93
# Panels are timed only when they run, so a few unlucky timings could end all splitting. It is tried again,
# ever more rarely, if that should take at most this many times as long as the whole.
WORTH_ANOTHER_TRY = 2.0
# Shares stand long enough for their timings to replace stale ones.
LEAST_CALLS = OUTLIERS_FOR_A_CHANGE + 1
MOST_CALLS = 256
# Shares come in this many steps per device, so that panels' shapes recur and their timings apply.
STEPS_PER_DEVICE = 6
# Cuts fall on multiples of this, as the kernels' tiles do, where the axis is long enough.
ALIGNMENT = 16
# Each panel of rows reads all of b, which fewer rows than this do not pay for.
LEAST_ROWS = 128

# Gives the best forecast for each processor, soonest first.
Forecaster = Callable[[Product], list[Forecast]]


class Division(NamedTuple):
    """Of the products of one kind among the devices."""

    shares: dict[int, int]  # by processor, as `Candidate.silicon` numbers them
    calls: int  # how many it stands for
    whole_calls: int = LEAST_CALLS  # how many the next decision against splitting will stand for

    def panels(self, product: Product) -> list[Product]:
        return cut(product, list(self.shares.values())) if len(self.shares) > 1 else [product]


class Part(NamedTuple):
    """A panel, and how it would do on one device."""

    panel: Product
    forecast: Forecast


def divide(forecast: Forecaster, product: Product, last: Division | None) -> Division:
    whole = forecast(product)
    equal = Division({each.candidate.silicon: 1 for each in whole}, calls=1)
    if len(whole) < 2:
        return equal
    equal_panel = equal.panels(product)[0]
    equal_parts = [Part(equal_panel, each) for each in forecast(equal_panel)]
    if not equal_parts or not all(part.forecast.is_timed for part in equal_parts):
        return equal  # each device needs a timing anyway, and a panel is a cheaper way to it than the whole

    # The panels that have just run have the freshest timings.
    latest = _parts(forecast, product, last) if last else {}
    shares, seconds = _balance(
        product, [latest.get(part.forecast.candidate.silicon, part) for part in equal_parts]
    )
    if (
        last
        and len(latest) == len(last.shares)
        and seconds >= WORTH_REBALANCING * (last_seconds := _end_seconds(*latest.values()))
    ):
        shares, seconds = last.shares, last_seconds

    whole_seconds, whole_calls = whole[0].finish_seconds, last.whole_calls if last else LEAST_CALLS
    if len(shares) > 1 and seconds < WORTHWHILE * whole_seconds:
        return Division(shares, LEAST_CALLS, whole_calls)
    if last and len(last.shares) == 1 and _end_seconds(*equal_parts) <= WORTH_ANOTHER_TRY * whole_seconds:
        return Division(equal.shares, LEAST_CALLS, whole_calls)
    return Division({whole[0].candidate.silicon: 1}, whole_calls, min(2 * whole_calls, MOST_CALLS))


def _parts(forecast: Forecaster, product: Product, division: Division) -> dict[int, Part]:
    return {
        silicon: Part(panel, each)
        for silicon, panel in zip(division.shares, division.panels(product), strict=False)
        for each in forecast(panel)
        if each.candidate.silicon == silicon
    }


def _end_seconds(*parts: Part) -> float:
    return max(part.forecast.finish_seconds for part in parts)


def _balance(product: Product, parts: list[Part]) -> tuple[dict[int, int], float]:
    """The shares that end soonest, and when, if each device keeps the speed that it has on its part."""
    total_steps = STEPS_PER_DEVICE * len(parts)
    steps = [0] * len(parts)

    def end_seconds(index: int, steps: int) -> float:
        panel, forecast = parts[index]
        share = steps / total_steps
        return forecast.wait_seconds + forecast.seconds * share * product.out.size / panel.out.size

    for _ in range(total_steps):
        steps[min(range(len(parts)), key=lambda index: end_seconds(index, steps[index] + 1))] += 1
    used = [index for index in range(len(parts)) if steps[index]]
    shares = {parts[index].forecast.candidate.silicon: steps[index] for index in used}
    return shares, max(end_seconds(index, steps[index]) for index in used)


def cut(product: Product, weights: Sequence[int]) -> list[Product]:
    """Panels in these proportions, along whichever axis repeats the least work."""
    parts = len(weights)
    if product.batch >= STEPS_PER_DEVICE * parts or product.batch % parts == 0:
        return [product.panel(batches=each) for each in _slices(product.batch, weights, 1)]
    needs_rows = product.epilogue is not None and product.epilogue.reduces
    by_rows = needs_rows or product.m >= min(product.n_out, LEAST_ROWS * parts)
    length = product.m if by_rows else product.n_out
    unit = ALIGNMENT if length >= ALIGNMENT * STEPS_PER_DEVICE * parts else 1
    cuts = _slices(length, weights, product.mask_block if product.masked else unit)
    return [product.panel(rows=each) if by_rows else product.panel(columns=each) for each in cuts]


def _slices(length: int, weights: Sequence[int], unit: int) -> list[slice]:
    ends = [round(length * total / sum(weights) / unit) * unit for total in accumulate(weights[:-1])]
    edges = sorted({0, length, *(end for end in ends if end < length)})
    return [slice(start, stop) for start, stop in pairwise(edges)]
