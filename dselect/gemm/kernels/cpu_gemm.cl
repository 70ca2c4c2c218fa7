// The loops of the CPU kernel. One work-item runs on each core, and takes units of work from a counter.
//
//   unit       block_m x block_n of the result   its sums wait in the worker's scratch
//    pass      block_k of k                      a is packed here, unless it can be read in place
//     panel    panel_n columns of b              packed here, to stay in the L2 cache
//      strip   TILE_M rows                       stored here, with the epilogue, on the last pass
//       tile   TILE_N columns                    in registers
//
// Three forms share these loops; a fourth, in cpu_small.cl, has its own.
//   packed   the general one.
//   STREAM   for few rows, which would not repay packing b. It reads b in place.
//   DOT      for few columns. Its vectors run along k, through a in place and a transposed copy of b.
//
// device/cpu_source.py lists the files that come before this one.

// Units are numbered by batch, then block of rows, block of columns, and part of the block.
INLINE Unit find_unit(const Plan *plan, long number, __global real *shared, __global real *own)
{
    Unit unit = {0, {0, plan->m}, {0, plan->n}, {0, plan->k}, {0, plan->m}, own + plan->sums_at};
    if (plan->split_k > 1) {
        unit.sums = shared + LINE(real) + number * plan->unit_reals;
        unit.depth = take(number % plan->split_k * plan->unit_k, plan->unit_k, plan->k);
        number /= plan->split_k;
    }
    if (plan->blocks_m * plan->blocks_n * plan->split_m > 1) {  // a batch of small products would feel this
        const long skipped_rows = number % plan->split_m * plan->unit_m;
        number /= plan->split_m;
        unit.columns = take(number % plan->blocks_n * plan->block_n, plan->block_n, plan->n);
        number /= plan->blocks_n;
        unit.block_rows = take(number % plan->blocks_m * plan->block_m, plan->block_m, plan->m);
        unit.rows = take(unit.block_rows.begin + skipped_rows, plan->unit_m, unit.block_rows.end);
        number /= plan->blocks_m;
    }
    unit.batch = number;
    return unit;
}

// Up to TILE_M rows. Two middle tiles are faster than a whole one and a low one, which waits for its loads.
INLINE Range take_strip(long top, long end)
{
    const bool in_two = !DOT && end - top > TILE_M && end - top <= 2 * MIDDLE_TILE;
    return take(top, in_two ? MIDDLE_TILE : TILE_M, end);
}

// Multiplies one pass of a by one panel of b.
INLINE void multiply_panel(const Plan *plan, const Operands *operands, const Result *result, const Unit *unit,
                           Piece piece, Rows a, Panel b EPILOGUE_PARAMS)
{
    const Range pass = piece.pass, columns = piece.columns;
    const Prefetch prefetch = plan_prefetch(plan, operands, unit, piece);
    const Mask a_mask = operands->a_mask, out_mask = operands->out_mask;
    const bool first = pass.begin == unit->depth.begin;
    const bool storing = pass.end == unit->depth.end && plan->split_k == 1 && !plan->transposed;
    // Whole tiles that need no store go straight to `out`. The rest wait for it in a buffer that stays in L1.
    const long direct = storing && plan->sums_are_result ? size(columns) / TILE_N * TILE_N : 0;
    __global real *strip_sums = operands->scratch + plan->strip_at;

    Tile tile = {
        .a = a,
        .b_stride = b.stride,
        .depth = size(pass),
        .look_ahead = DOT && size(pass) > 1024 ? 128 : TILE_M * a.row,
        .first_block_depth = size(take_within_block(a_mask, pass.begin, size(pass), pass.end)),
        .mask_block = plan->mask_block,
        .earlier_row = plan->sums_row,
        .destination_row_bytes = storing ? plan->out.row * sizeof(out_stored) : plan->sums_row * sizeof(real),
    };

    // A strip never straddles two rows of a mask, so a dead block is not read and its NaNs go nowhere.
    Range band = {0, 0}, strip;
    ROLLED for (long top = unit->rows.begin; top < unit->rows.end; top = strip.end) {
        if (top >= band.end) {
            band = take_within_block(a_mask.flags ? a_mask : out_mask, top, size(unit->rows), unit->rows.end);
            const bool dead = !any_live(out_mask, band, columns);
            if (dead && storing)
                store_zeros(plan, result, unit->batch, band, columns);
            if (dead || !(first || storing || any_live(a_mask, band, pass))) {
                strip = band;
                continue;
            }
            if (a_mask.flags)
                tile.live = flag_at(a_mask, top, pass.begin);
        }
        strip = take_strip(top, band.end);
        const long row = top - unit->rows.begin;
        __global real *sums = unit->sums + row * plan->sums_row + columns.begin - unit->columns.begin;
        __global out_stored *out = row_of_out(plan, result, unit->batch, top) + columns.begin;
        tile.a.first = a.first + row * a.row;
        tile.rows = size(strip);
#if STREAM  // the strips share the fetching of a later tile, a cache line of each row apiece
        tile.look_ahead = 2 * TILE_N + row / TILE_M * LINE(b_stored) % TILE_N;
        if (columns.begin + 2 * TILE_N >= unit->columns.end)  // that tile starts the next pass
            tile.look_ahead += size(pass) * b.stride - (size(unit->columns) + TILE_N - 1) / TILE_N * TILE_N;
#endif

        ROLLED for (long j = 0; j < size(columns); j += TILE_N) {
            const Range tile_columns = take(columns.begin + j, TILE_N, columns.end);
            if (!any_live(out_mask, strip, tile_columns))
                continue;
            tile.columns = size(tile_columns);
            tile.sums_row = j < direct ? plan->out.row : plan->sums_row;
            ROLLED for (int side = 0; side < SIDES; side++) {
                const long at = side * plan->block_n + j;
                tile.b = b.first + side * b.side + j / TILE_N * b.tile;
                tile.earlier = first ? 0 : sums + at;
                tile.sums = j < direct ? (__global real *)out + j : storing ? strip_sums + at : sums + at;
                tile.destination = storing ? (__global uchar *)(out + j) : (__global uchar *)tile.sums;
                tile.next_b = share_of(prefetch, unit->block_rows.end - strip.end, side, j / TILE_N);
                multiply_tile(&tile);
            }
        }
        if (storing)
            store_masked(plan, result, out_mask, strip_sums + direct, unit->batch, strip,
                         (Range){columns.begin + direct, columns.end} EPILOGUE_ARGS);
    }
}

INLINE void multiply_unit(const Plan *plan, Operands *operands, const Result *result,
                          const Unit *unit EPILOGUE_PARAMS)
{
    ROLLED for (long k = unit->depth.begin; k < unit->depth.end; k += plan->block_k) {
        const Range pass = take(k, plan->block_k, unit->depth.end);
        const Rows a = prepare_a(plan, operands, unit, pass);
        ROLLED for (long left = unit->columns.begin; left < unit->columns.end; left += plan->panel_n) {
            const Piece piece = {pass, take(left, plan->panel_n, unit->columns.end)};
            const Panel b = prepare_b(plan, operands, unit, piece);
            multiply_panel(plan, operands, result, unit, piece, a, b EPILOGUE_ARGS);
        }
    }
    if (plan->transposed && plan->split_k == 1)
        store_transposed(plan, result, unit->sums, unit->batch, unit->rows, unit->columns EPILOGUE_ARGS);
}

OUTLINE void multiply_units(const Plan *plan, Operands *operands, const Result *result, __global real *shared,
                            Range numbers EPILOGUE_PARAMS)
{
    ROLLED for (long number = numbers.begin; number < numbers.end; number++) {
        const Unit unit = find_unit(plan, number, shared, operands->scratch);
        if (size(unit.rows) > 0)  // the last block of rows may be short
            multiply_unit(plan, operands, result, &unit EPILOGUE_ARGS);
    }
}

KERNEL void multiply(Plan plan, __global real *scratch, const __global a_stored *a, const __global b_stored *b,
                     const __global uchar *a_mask, __global out_stored *out, const __global stored *c,
                     const __global uchar *out_mask, real alpha, real beta EPILOGUE_PARAMS)
{
    const Result result = {out, c, alpha, beta};
    Operands operands = {
        .a = a,
        .b = b,
        .a_mask = {a_mask, plan.a_mask_columns, plan.mask_block},
        .out_mask = {out_mask, plan.out_mask_columns, plan.mask_block},
        .scratch = own_scratch(&plan, scratch),
        .packed_piece = -1,
    };
    Range numbers;
    for (uint emptied = 0; draw_units(&plan, scratch, &emptied, &numbers);)
        multiply_units(&plan, &operands, &result, scratch, numbers EPILOGUE_ARGS);
}

// After `multiply` with a split k: each work-item adds up the parts of one block, always in the same order.
KERNEL void add_parts(Plan plan, __global real *scratch, __global out_stored *out, const __global stored *c,
                      const __global uchar *out_mask, real alpha, real beta EPILOGUE_PARAMS)
{
    const Unit unit = find_unit(&plan, get_global_id(0) * plan.split_k, scratch, scratch);
    ROLLED for (long at = 0; at < size(unit.rows) * plan.sums_row; at += WIDTH) {
        vec total = 0;
        ROLLED for (long part = 0; part < plan.split_k; part++)
            total += load_all(unit.sums + part * plan.unit_reals + at);
        store_all(total, unit.sums + at);
    }

    const Result result = {out, c, alpha, beta};
    if (plan.transposed) {
        store_transposed(&plan, &result, unit.sums, unit.batch, unit.rows, unit.columns EPILOGUE_ARGS);
        return;
    }
    const Mask mask = {out_mask, plan.out_mask_columns, plan.mask_block};
    Range band;
    ROLLED for (long top = unit.rows.begin; top < unit.rows.end; top = band.end) {
        band = take_within_block(mask, top, size(unit.rows), unit.rows.end);
        store_masked(&plan, &result, mask, unit.sums + (top - unit.rows.begin) * plan.sums_row, unit.batch,
                     band, unit.columns EPILOGUE_ARGS);
    }
}
