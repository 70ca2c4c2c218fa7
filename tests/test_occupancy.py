import csv
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dselect.gemm import calculate_occupancy, hardware, optimize_workgroup_size
from dselect.opencl.limits import KNOWN

GPUS = [name for name, known in KNOWN.items() if known.family != "cpu"]


def test_agrees_with_nvidias_calculator_on_every_row(shared_data):
    with (shared_data / "nvidia_occupancy.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 2688
    for row in rows:
        usage = (int(row[column]) for column in ("threads", "local_bytes", "registers"))
        assert calculate_occupancy(hardware(row["arch"]), *usage).groups == int(row["groups"]), row


@pytest.mark.parametrize(
    ("name", "threads", "local_bytes", "registers", "groups", "ratio", "limiter"),
    [
        ("sm_90", 256, 0, 32, 8, 1, "threads"),
        ("sm_90", 32, 0, 16, 32, 0.5, "groups"),
        ("sm_90", 256, 0, 33, 6, 0.75, "registers"),  # Rounded up to 40.
        ("sm_90", 33, 48 * 1024, 32, 4, 0.125, "local memory"),  # Two warps, and 1 KiB reserved.
        ("sm_86", 128, 20 * 1024, 32, 4, 1 / 3, "local memory"),
        ("gfx942", 256, 0, 128, 4, 0.5, "registers"),
        ("gfx942", 256, 0, 129, 3, 0.375, "registers"),
        ("gfx942", 256, 0, 512, 1, 0.125, "registers"),
        ("gfx90a", 64, 0, 32, 32, 1, "threads"),  # Single waves are not held to 16 groups.
        ("gfx90a", 256, 32 * 1024, 32, 2, 0.25, "local memory"),
        ("gfx1100", 256, 0, 96, 8, 1, "threads"),
        ("gfx1100", 256, 0, 97, 6, 0.75, "registers"),  # Rounded up to 120.
        ("gfx1100", 256, 64 * 1024, 32, 2, 0.25, "local memory"),
        ("qualcomm", 256, 0, 256, 4, 0.5, "registers"),
        ("samsung", 512, 0, 64, 3, 1, "threads"),
        ("generic", 64, 4096, 32, 4, 0.25, "local memory"),
        ("avx2", 64, 1024, 16, 1, 1, "threads"),
    ],
)
def test_worked_examples(name, threads, local_bytes, registers, groups, ratio, limiter):
    result = calculate_occupancy(hardware(name), threads, local_bytes, registers)
    assert (result.groups, result.ratio, result.limiter) == (groups, pytest.approx(ratio), limiter)


@pytest.mark.parametrize(
    ("name", "threads", "local_bytes", "registers", "limiter"),
    [
        ("sm_90", 1025, 0, 32, "threads"),
        ("sm_90", 128, 48 * 1024 + 1, 32, "local memory"),
        ("sm_90", 128, 0, 256, "registers"),
        ("sm_90", 1024, 0, 65, "registers"),
        ("gfx942", 512, 0, 32, "threads"),
        ("gfx1100", 64, 64 * 1024 + 1, 32, "local memory"),
        ("gfx1100", 64, 0, 257, "registers"),
    ],
)
def test_a_kernel_past_a_limit_cannot_launch(name, threads, local_bytes, registers, limiter):
    result = calculate_occupancy(name, threads, local_bytes, registers)
    assert (result.groups, result.ratio, result.limiter) == (0, 0, limiter)


@pytest.mark.parametrize(
    ("usage", "error", "message"),
    [
        ((0, 0, 32), ValueError, "threads must be at least 1"),
        ((32, -1, 32), ValueError, "local_bytes must be at least 0"),
        ((32, 0, -1), ValueError, "registers must be at least 0"),
        ((32.5, 0, 32), TypeError, "threads must be a whole number"),
    ],
)
def test_nonsense_is_refused_by_name(usage, error, message):
    with pytest.raises(error, match=message):
        calculate_occupancy("sm_90", *usage)


@pytest.mark.parametrize("dimensions", [1, 2])
@given(name=st.sampled_from(GPUS), local_bytes=st.integers(0, 16384), registers=st.integers(0, 63))
def test_no_legal_work_group_beats_the_optimum(dimensions, name, local_bytes, registers):
    gpu = hardware(name)
    shape = optimize_workgroup_size(gpu, local_bytes, registers, dimensions=dimensions)
    threads = math.prod(shape)

    assert threads % gpu.warp_size == 0
    assert all(size <= limit for size, limit in zip(shape, gpu.max_threads_per_axis, strict=True))
    sizes = range(gpu.warp_size, gpu.max_threads + 1, gpu.warp_size)
    best = max(calculate_occupancy(gpu, size, local_bytes, registers).ratio for size in sizes)
    assert calculate_occupancy(gpu, threads, local_bytes, registers).ratio == best > 0


def test_work_groups_are_a_row_or_a_square():
    assert optimize_workgroup_size("sm_90", 0, 32) == (256, 1, 1)
    assert optimize_workgroup_size("sm_90", 0, 32, dimensions=2) == (16, 16, 1)


def test_a_short_first_axis_spills_into_the_second():
    narrow = replace(hardware("qualcomm"), max_threads_per_axis=(256, 256, 64))
    assert optimize_workgroup_size(narrow, 32 * 1024, 32) == (256, 4, 1)


def test_optimising_a_kernel_that_cannot_launch_names_the_limit():
    with pytest.raises(ValueError, match=r"local memory.*49152 bytes"):
        optimize_workgroup_size("sm_90", 100_000, 32)
