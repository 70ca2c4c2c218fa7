import pytest
from hypothesis import given
from hypothesis import strategies as st

from dselect.timing.curve import MAX_ANCHORS, Curve, cell_of
from dselect.timing.fit import fit_line
from dselect.timing.series import Series
from dselect.timing.transfers import TransferCurve

amounts = st.floats(1e-3, 1e12)


def series_of(first, *timings):
    series = Series(first)
    for seconds in timings:
        series.add(seconds)
    return series


def test_a_series_skips_two_outliers_and_believes_three():
    steady = [9.0, 1.0, 1.0, 1.0]
    assert series_of(*steady, 50.0, 50.0, 1.0, 0.01, 50.0).seconds == 1.0
    assert series_of(*steady, 5.0, 50.0, 6.0).seconds == 6.0


def test_a_series_averages_timings_that_always_scatter():
    assert series_of(*[1.0, 1.0, 1.0, 13.0, 0.1, 2.0] * 200).seconds == pytest.approx(3.0, rel=0.25)


def test_the_fit_recovers_overhead_and_rates():
    works = [(1e6, 1e5), (1e9, 1e6), (1e8, 1e8), (1e11, 1e8)]
    line = fit_line([(work, 1e-5 + work[0] * 1e-12 + work[1] * 1e-10) for work in works])
    assert (line.overhead_seconds, *line.rates) == pytest.approx((1e-5, 1e-12, 1e-10), rel=1e-4, abs=0)


@given(st.lists(st.tuples(st.tuples(amounts, amounts), st.floats(1e-9, 1e3)), min_size=1, max_size=8))
def test_the_fit_is_never_negative(points):
    line = fit_line(points)
    assert min(line.overhead_seconds, *line.rates) >= 0
    assert all(line(work) > 0 for work, _ in points)


def test_a_curve_is_bounded_and_keeps_its_busiest_sizes():
    curve = Curve()
    curve.add((1.0,), cell_of((1.0,)), 1.0, runs=50)
    works = [(2.0**power,) for power in range(1, 2 * MAX_ANCHORS)]
    for work in works:
        curve.add(work, cell_of(work), work[0])
    assert sum(curve.anchor_in(cell_of(work)) is not None for work in works) == MAX_ANCHORS - 1
    assert curve.anchor_in(cell_of((1.0,))) is not None


def test_a_link_learns_latency_and_bandwidth_and_forgets_the_first_connection():
    link = TransferCurve()
    link.record(5000, 3.0)
    for nbytes in (100, 10**6, 10**8):
        link.record(nbytes, 0.01 + nbytes * 1e-9)
    assert [link.predict(nbytes) for nbytes in (5000, 10**7)] == pytest.approx([0.01, 0.02], rel=0.01)
