// Getting a piece of each operand ready for the register tile: in place where that is as fast, else packed.

typedef struct {
    const __global stored *a, *b;
    Mask a_mask, out_mask;
    __global real *scratch;                // this worker's share
    const __global stored *packed_source;  // what the packed panel is a copy of, if it may be wanted again
} Operands;

// Rows of a, each contiguous along k.
typedef struct {
    const __global packed *first;
    long row;
} Rows;

// The forms that read b in place take it as it is stored.
#if STREAM || DOT
typedef stored b_element;
#define load_b load_all
#else
typedef real b_element;
#define load_b load_all
#endif

// Tiles of b.
typedef struct {
    const __global b_element *first;
    long stride, tile, side;  // distances between rows (in the dot form, columns), tiles, and a gate's halves
} Panel;

INLINE Rows prepare_a(const Plan *plan, const Operands *operands, const Unit *unit, Range pass)
{
    const Strides a = plan->a;
    const long origin = a.offset + unit->batch * a.batch;
    if (!plan->pack_a) {
        const __global packed *matrix = (const __global packed *)operands->a + origin;
        return (Rows){matrix + unit->rows.begin * a.row + pass.begin, a.row};
    }

    __global packed *copy = (__global packed *)(operands->scratch + plan->packed_a_at);
    Range band, run;
    ROLLED for (long top = unit->rows.begin; top < unit->rows.end; top = band.end) {
        band = take_within_block(operands->a_mask, top, size(unit->rows), unit->rows.end);
        ROLLED for (long left = pass.begin; left < pass.end; left = run.end) {
            run = take_within_block(operands->a_mask, left, size(pass), pass.end);
            if (!any_live(operands->a_mask, band, run))
                continue;
            __global packed *to = copy + (top - unit->rows.begin) * plan->packed_row + left - pass.begin;
            pack(operands->a + origin + top * a.row + left * a.column, a.row, a.column, size(band), size(run),
                 to, plan->packed_row, TILE_COLUMNS);
        }
    }
    return (Rows){copy, plan->packed_row};
}

INLINE long offset_in_b(const Plan *plan, const Unit *unit, long row, long column)
{
    return plan->b.offset + unit->batch * plan->b.batch + row * plan->b.row + column * plan->b.column;
}

#if STREAM

// Here a panel is one tile.
INLINE Panel prepare_b(const Plan *plan, Operands *operands, const Unit *unit, Range pass, Range columns)
{
    const Strides b = plan->b;
    const __global stored *source = operands->b + offset_in_b(plan, unit, pass.begin, columns.begin);
    // A tile may hang over the right edge of b while later rows keep it inside the buffer.
    if (b.column == 1 && (size(columns) == TILE_N || (plan->k - pass.end) * b.row >= TILE_N))
        return (Panel){source, b.row, 0, plan->n};

    __global stored *copy = (__global stored *)operands->scratch, *to = copy;
    ROLLED for (int side = 0; side < SIDES; side++) {
        const __global stored *from = source + side * plan->n * b.column;
        ROLLED for (long k = 0; k < size(pass); k++, from += b.row, to += TILE_N)
            ROLLED for (long j = 0; j < size(columns); j += WIDTH)
                store_all(load_some(from + j * b.column, b.column, size(columns) - j), to + j);
    }
    return (Panel){copy, TILE_N, 0, TILE_N * size(pass)};
}

#else

// Packs the tiles of a panel that the masks leave in use, neighbours together.
INLINE void pack_panel(const Plan *plan, const Operands *operands, const Unit *unit, Range pass,
                       Range columns, Panel panel)
{
    if (!any_live(operands->a_mask, unit->rows, pass))
        return;
    const Strides b = plan->b;
    const Mask out_mask = operands->out_mask;
    ROLLED for (long left = columns.begin; left < columns.end; left += TILE_N) {
        Range run = {left, left};
        while (left < columns.end && any_live(out_mask, unit->rows, take(left, TILE_N, columns.end)))
            left += TILE_N;
        run.end = min(left, columns.end);
        ROLLED for (int side = 0; side < SIDES && size(run); side++) {
            const long column = side * plan->n + run.begin;
            const __global stored *from = operands->b + offset_in_b(plan, unit, pass.begin, column);
            __global packed *to = (__global packed *)panel.first + side * panel.side;
            to += (run.begin - columns.begin) / TILE_N * panel.tile;
#if DOT
            pack(from, b.column, b.row, size(run), size(pass), to, panel.stride, TILE_COLUMNS);
#else
            pack(from, b.row, b.column, size(pass), size(run), to, panel.stride, panel.tile);
#endif
        }
    }
}

INLINE Panel prepare_b(const Plan *plan, Operands *operands, const Unit *unit, Range pass, Range columns)
{
    const __global stored *source = operands->b + offset_in_b(plan, unit, pass.begin, columns.begin);
    const __global packed *copy = (const __global packed *)operands->scratch;
#if DOT
    if (plan->b.row == 1)
        return (Panel){source, plan->b.column, TILE_N * plan->b.column, plan->n * plan->b.column};
    const Panel panel = {copy, plan->packed_row, TILE_N * plan->packed_row, plan->panel_n * plan->packed_row};
#else
    if (plan->b_tile) {
        const long first = offset_in_b(plan, unit, pass.begin, 0) + columns.begin / TILE_N * plan->b_tile;
        const long side = (plan->n + TILE_N - 1) / TILE_N * plan->b_tile;
        return (Panel){(const __global real *)operands->b + first, TILE_N, plan->b_tile, side};
    }
    const Panel panel = {copy, TILE_N, TILE_N * size(pass), plan->panel_n * size(pass)};
#endif
    if (source != operands->packed_source) {
        pack_panel(plan, operands, unit, pass, columns, panel);
        // When the panel is the whole of b, the next unit will want it too.
        if (size(pass) == plan->k && size(columns) == plan->n && !plan->mask_block)
            operands->packed_source = source;
    }
    return panel;
}

#endif
