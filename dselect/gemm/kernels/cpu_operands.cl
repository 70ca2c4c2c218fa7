// Getting a piece of each operand ready for the register tile: in place where that is as fast, else packed.

// A piece of b: some columns, for one pass.
typedef struct {
    Range pass, columns;
} Piece;

// Rows of a, each contiguous along k.
typedef struct {
    const __global a_packed *first;
    long row;
} Rows;

// Tiles of b.
typedef struct {
    const __global b_packed *first;
    long stride, tile, side;  // distances between rows (in the dot form, columns), tiles, and a gate's halves
} Panel;

INLINE Rows prepare_a(const Plan *plan, const Operands *operands, const Unit *unit, Range pass)
{
    const Strides a = plan->a;
    if (!plan->pack_a) {
        const long first = offset_of(a, unit->batch, unit->rows.begin, 0) + pass.begin;
        return (Rows){(const __global a_packed *)operands->a + first, a.row};
    }

    __global a_packed *copy = (__global a_packed *)(operands->scratch + plan->packed_a_at);
    if (PROLOGUE)  // which has left whole rows there
        return (Rows){copy + pass.begin, plan->packed_row};
    Range band, run;
    ROLLED for (long top = unit->rows.begin; top < unit->rows.end; top = band.end) {
        band = take_within_block(operands->a_mask, top, size(unit->rows), unit->rows.end);
        ROLLED for (long left = pass.begin; left < pass.end; left = run.end) {
            run = take_within_block(operands->a_mask, left, size(pass), pass.end);
            if (!any_live(operands->a_mask, band, run))
                continue;
            const Source from = {operands->a, offset_of(a, unit->batch, top, left), a.row, a.column};
            __global a_packed *to = copy + (top - unit->rows.begin) * plan->packed_row + left - pass.begin;
            pack_a(from, size(band), size(run), (Packed){to, plan->packed_row, TILE_COLUMNS});
        }
    }
    return (Rows){copy, plan->packed_row};
}

#if STREAM

// Here a panel is one tile.
INLINE Panel prepare_b(const Plan *plan, Operands *operands, const Unit *unit, Piece piece)
{
    const Strides b = plan->b;
    const Range pass = piece.pass, columns = piece.columns;
    const __global b_stored *source = operands->b + offset_of(b, unit->batch, pass.begin, columns.begin);
    // A tile may hang over the right edge of b while later rows keep it inside the buffer.
    if (b.column == 1 && (size(columns) == TILE_N || (plan->k - pass.end) * b.row >= TILE_N))
        return (Panel){source, b.row, 0, plan->n};

    __global b_stored *copy = (__global b_stored *)operands->scratch, *to = copy;
    ROLLED for (int side = 0; side < SIDES; side++) {
        const __global b_stored *from = source + side * plan->n * b.column;
        ROLLED for (long k = 0; k < size(pass); k++, from += b.row, to += TILE_N)
            ROLLED for (long j = 0; j < size(columns); j += WIDTH)
                store_all(load_some(from + j * b.column, b.column, size(columns) - j), to + j);
    }
    return (Panel){copy, TILE_N, 0, TILE_N * size(pass)};
}

#else

// Packs the tiles of a panel that the masks leave in use, neighbours together.
INLINE void pack_panel(const Plan *plan, const Operands *operands, const Unit *unit, Piece piece, Panel panel)
{
    const Range rows = unit->block_rows, pass = piece.pass, columns = piece.columns;
    if (!any_live(operands->a_mask, rows, pass))
        return;
    const Strides b = plan->b;
    ROLLED for (long left = columns.begin; left < columns.end; left += TILE_N) {
        Range run = {left, left};
        while (left < columns.end && any_live(operands->out_mask, rows, take(left, TILE_N, columns.end)))
            left += TILE_N;
        run.end = min(left, columns.end);
        ROLLED for (int side = 0; side < SIDES && size(run); side++) {
            const long first = offset_of(b, unit->batch, pass.begin, side * plan->n + run.begin);
            __global b_packed *to = (__global b_packed *)panel.first + side * panel.side;
            to += (run.begin - columns.begin) / TILE_N * panel.tile;
#if DOT
            const Source from = {operands->b, first, b.column, b.row};
            pack_b(from, size(run), size(pass), (Packed){to, panel.stride, TILE_COLUMNS});
#else
            const Source from = {operands->b, first, b.row, b.column};
            pack_b(from, size(pass), size(run), (Packed){to, panel.stride, panel.tile});
#endif
        }
    }
}

// A piece of a b that is already packed.
INLINE Panel resident_panel(const Plan *plan, const Operands *operands, const Unit *unit, Piece piece)
{
    const long first = offset_of(plan->b, unit->batch, piece.pass.begin, 0);
    const __global b_packed *tiles = (const __global b_packed *)operands->b + first;
    const long side = (plan->n + TILE_N - 1) / TILE_N * plan->b_tile;
    return (Panel){tiles + piece.columns.begin / TILE_N * plan->b_tile, TILE_N, plan->b_tile, side};
}

INLINE Panel prepare_b(const Plan *plan, Operands *operands, const Unit *unit, Piece piece)
{
    const Strides b = plan->b;
    const __global b_packed *copy = (const __global b_packed *)operands->scratch;
#if DOT
    if (b.row == 1) {
        const long first = offset_of(b, unit->batch, piece.pass.begin, piece.columns.begin);
        return (Panel){operands->b + first, b.column, TILE_N * b.column, plan->n * b.column};
    }
    const Panel panel = {copy, plan->packed_row, TILE_N * plan->packed_row, plan->panel_n * plan->packed_row};
#else
    if (plan->b_tile)
        return resident_panel(plan, operands, unit, piece);
    const long depth = size(piece.pass) + size(piece.pass) % STEP_K;
    const Panel panel = {copy, TILE_N, TILE_N * depth, plan->panel_n * depth};
#endif
    // The last unit may have packed this very piece. Under a mask, that was only for its own block's rows.
    const long4 wanted = (long4)(unit->batch * b.batch, piece.pass.begin, piece.columns.begin,
                                 plan->mask_block ? unit->block_rows.begin : 0);
    if (any(wanted != operands->packed_piece))
        pack_panel(plan, operands, unit, piece, panel);
    operands->packed_piece = wanted;
    return panel;
}

#endif
