// The cache blocking of one unit of work, in the forms that have a register tile.
//
//   pass      block_k of k           a is packed here, unless it can be read in place
//    panel    panel_n columns of b   packed here, to stay in the L2 cache
//     strip   TILE_M rows            stored here, with the epilogue, on the last pass
//      tile   TILE_N columns         in registers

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
    const bool storing = !REDUCES && pass.end == unit->depth.end && !plan->stores_last;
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
    if (!DOT && a_mask.flags)  // a live stretch is too short to prefetch a line behind
        tile.look_ahead += NARROW_VECTORS * LINE(a_packed);

    // A strip never straddles two rows of a mask, so a dead block is not read and its NaNs go nowhere.
    Range band = {0, 0}, strip;
    ROLLED for (long top = unit->rows.begin; top < unit->rows.end; top = strip.end) {
        if (top >= band.end) {
            band = take_within_block(a_mask.flags ? a_mask : out_mask, top, size(unit->rows), unit->rows.end);
            const bool is_zero =
                plan->sums_are_result && !plan->stores_last && !any_live(a_mask, band, unit->depth);
            const bool dead = is_zero || !any_live(out_mask, band, columns);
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
                tile.prefetches_a = j + side == 0 && !out_mask.flags;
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
}
