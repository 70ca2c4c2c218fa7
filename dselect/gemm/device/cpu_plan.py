"""Fits a configuration to one product: the kernel's units of work, and where things lie in its scratch."""

import struct
from dataclasses import dataclass, replace
from typing import NamedTuple

from dselect.gemm.arch.cpu_forms import LINE_BYTES, shares_panels
from dselect.gemm.config import GemmConfig
from dselect.opencl.integers import ceil_div, round_up

MOST_PACKED_A_BYTES = 2**28  # Over all workers, and a sixteenth of it for one.
# Drawing a ticket moves a cache line between cores, so small units are drawn several at a time.
LEAST_TICKET_MULTIPLY_ADDS = 2**19
# Where units can be cut at no cost, they last some 30 us, which is all that one core then waits for another.
SHORT_UNIT_MULTIPLY_ADDS = 2**21


class PlanInputs(NamedTuple):
    """What a plan depends on. Sizes are those that the kernel computes, so after any transposition."""

    batch: int
    m: int
    n: int  # With a gated epilogue, of one half.
    k: int
    real_bytes: int
    workers: int
    gated: bool = False
    transposed: bool = False
    pack_a: bool = True
    b_tile: int = 0  # For a `b` that is already packed, the distance between its tiles.
    mask_block: int = 0
    sums_are_result: bool = False
    has_prologue: bool = False
    reduces: bool = False


class Fields(NamedTuple):
    """All of Plan in kernels/cpu_plan.cl that follows the strides. That file says what each means."""

    m: int
    n: int
    k: int
    transposed: int
    block_m: int
    block_n: int
    unit_m: int
    unit_k: int
    block_k: int
    panel_n: int
    blocks_m: int
    blocks_n: int
    split_m: int
    split_k: int
    units: int
    grain: int
    sums_are_result: int
    stores_last: int
    pack_a: int
    b_tile: int
    mask_block: int
    out_mask_columns: int
    a_mask_columns: int
    shared_reals: int
    worker_reals: int
    unit_reals: int
    strip_at: int
    packed_a_at: int
    sums_at: int
    packed_row: int
    sums_row: int


@dataclass(frozen=True)
class Plan:
    fields: bytes
    workers: int
    split_blocks: int  # Blocks whose parts of k are to be added up afterwards.
    scratch_bytes: int


def make_plan(inputs: PlanInputs, config: GemmConfig) -> Plan:
    batch, m, n, k = inputs[:4]
    sides = 1 + inputs.gated
    line = max(LINE_BYTES // inputs.real_bytes, config.vector_width)

    if config.kernel == "cpu_small":  # It takes all of b at once.
        config = replace(config, block_n=sides * n, block_k=k, split_k=1, panel_n=0)

    block_n = round_up(min(ceil_div(config.block_n, sides), n), config.tile_n)
    panel_n = min(round_up(ceil_div(config.panel_n, sides), config.tile_n) or block_n, block_n)
    if config.kernel == "cpu_stream":
        panel_n = config.tile_n
    unit_k = min(round_up(ceil_div(k, config.split_k), line), k)
    block_k = min(round_up(config.block_k, 2), unit_k)  # No pair of bfloat16 rows straddles two passes.
    block_m = min(config.block_m, m)
    if inputs.pack_a:  # Which the configuration may not have foreseen, as it does not know the strides.
        rows_that_fit = MOST_PACKED_A_BYTES // max(inputs.workers, 16) // (block_k * inputs.real_bytes)
        block_m = min(block_m, round_up(rows_that_fit + 1, config.tile_m))
    unit_m = block_m
    if not inputs.reduces and shares_panels(config.kernel, k <= block_k, inputs.pack_a, inputs.transposed):
        block_n = panel_n
        rows = ceil_div(SHORT_UNIT_MULTIPLY_ADDS, sides * panel_n * k)
        unit_m = min(round_up(rows, 2 * inputs.mask_block or 4 * config.tile_m), block_m)
    blocks_m, blocks_n = ceil_div(m, block_m), ceil_div(n, block_n)
    split_m, split_k = ceil_div(block_m, unit_m), ceil_div(k, unit_k)
    units = batch * blocks_m * blocks_n * split_m * split_k
    grain = ceil_div(LEAST_TICKET_MULTIPLY_ADDS, unit_m * block_n * unit_k)
    grain = min(grain, ceil_div(units, inputs.workers))
    workers = min(inputs.workers, ceil_div(units, grain))

    # The extra line takes whole-vector reads and writes that run past a row's end, and keeps rows whose
    # length is a power of two out of each other's cache sets.
    packed_row = round_up(k if inputs.has_prologue else block_k, line) + line
    sums_row = round_up(sides * block_n, line) + line
    unit_reals = round_up(block_m, config.vector_width if inputs.transposed else 1) * sums_row
    stores_last = split_k > 1 or inputs.transposed or inputs.reduces or config.kernel == "cpu_axpy"
    sums_wait = split_k == 1 and (k > block_k or stores_last)
    strip_at = (
        0
        if inputs.b_tile or config.kernel == "cpu_axpy"
        else sides * panel_n * (round_up(block_k, line) + line)
    )
    packed_a_at = strip_at + config.tile_m * sums_row
    sums_at = packed_a_at + (block_m * packed_row if inputs.pack_a else 0)
    worker_reals = sums_at + (unit_reals if sums_wait else 0)
    shared_reals = line + (units * unit_reals if split_k > 1 else 0)

    mask_block = min(inputs.mask_block, max(m, n, k))
    fields = Fields(
        m=m,
        n=n,
        k=k,
        transposed=inputs.transposed,
        block_m=block_m,
        block_n=block_n,
        unit_m=unit_m,
        unit_k=unit_k,
        block_k=block_k,
        panel_n=panel_n,
        blocks_m=blocks_m,
        blocks_n=blocks_n,
        split_m=split_m,
        split_k=split_k,
        units=units,
        grain=grain,
        sums_are_result=inputs.sums_are_result,
        stores_last=stores_last,
        pack_a=inputs.pack_a,
        b_tile=inputs.b_tile,
        mask_block=mask_block,
        out_mask_columns=mask_block and ceil_div(n, mask_block),
        a_mask_columns=mask_block and ceil_div(k, mask_block),
        shared_reals=shared_reals,
        worker_reals=worker_reals,
        packed_a_at=packed_a_at,
        unit_reals=unit_reals,
        strip_at=strip_at,
        sums_at=sums_at,
        packed_row=packed_row,
        sums_row=sums_row,
    )
    return Plan(
        fields=struct.pack(f"{len(fields)}q", *fields),
        workers=workers,
        split_blocks=units // split_k if split_k > 1 else 0,
        scratch_bytes=(shared_reals + workers * worker_reals) * inputs.real_bytes,
    )
