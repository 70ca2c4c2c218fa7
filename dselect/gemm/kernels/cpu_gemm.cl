// The loops of the CPU kernel. One work-item runs on each core, and takes units of work from a counter.
//
//   unit      block_m x block_n of the result          its sums wait in the worker's scratch
//    pass     block_k of k                             a is packed here, unless it can be read in place
//     panel   panel_n columns of b                     packed here, to stay in the L2 cache
//      strip  TILE_M rows                              stored here, with the epilogue, on the last pass
//       tile  TILE_N columns                           in registers
//
// Three forms share these loops:
//   packed   the general one.
//   STREAM   for few rows, which would not repay packing b. It reads b in place, a few rows to a pass.
//   DOT      for few columns. Its vectors run along k, through a in place and a transposed copy of b.

#define SIDES (1 + GATED)  // a gated epilogue needs the same columns from both halves of b

typedef struct {
    const __global stored *a, *b;
    const __global uchar *a_mask;
    Result result;
    __global real *scratch;               // this worker's share
    const __global stored *packed_source;  // what the packed panel is a copy of, which is often wanted again
} Worker;

typedef struct {
    long batch;
    Range rows, columns, depth;
    __global real *sums;
} Unit;

// A piece of an operand, as the register tile reads it.
typedef struct {
    const __global packed *first;
    long row;
} Rows;

typedef struct {
    const __global b_element *first;
    long stride, tile, side;  // distances between rows (in the dot form, columns), tiles and sides
} Panel;

INLINE long round_up(long size, long multiple) { return (size + multiple - 1) / multiple * multiple; }

// Units are numbered by batch, then block of columns, block of rows, and part of k.
INLINE Unit find_unit(const Plan *plan, long number, __global real *scratch, __global real *own_scratch)
{
    Unit unit = {number, {0, plan->m}, {0, plan->n}, {0, plan->k}, own_scratch + plan->sums_at};
    if (plan->split_k > 1) {
        unit.sums = scratch + LINE(real) + number * plan->block_m * plan->sums_row;
        unit.depth = take(unit.batch % plan->split_k * plan->unit_k, plan->unit_k, plan->k);
        unit.batch /= plan->split_k;
    }
    if (plan->blocks_m * plan->blocks_n > 1) {
        unit.rows = take(unit.batch % plan->blocks_m * plan->block_m, plan->block_m, plan->m);
        unit.batch /= plan->blocks_m;
        unit.columns = take(unit.batch % plan->blocks_n * plan->block_n, plan->block_n, plan->n);
        unit.batch /= plan->blocks_n;
    }
    return unit;
}

INLINE bool a_is_live(const Plan *plan, const Worker *worker, Range rows, Range depth)
{
    return any_live(worker->a_mask, plan->a_mask_columns, plan->mask_block, rows, depth);
}

INLINE bool out_is_live(const Plan *plan, const Worker *worker, Range rows, Range columns)
{
    return any_live(worker->result.out_mask, plan->out_mask_columns, plan->mask_block, rows, columns);
}

INLINE Rows prepare_a(const Plan *plan, const Worker *worker, const Unit *unit, Range pass)
{
    const Strides a = plan->a;
    const long origin = a.offset + unit->batch * a.batch;
    if (!plan->pack_a)
        return (Rows){(const __global packed *)worker->a + origin + unit->rows.begin * a.row + pass.begin, a.row};

    __global packed *copy = (__global packed *)(worker->scratch + plan->packed_a_at);
    const long block = worker->a_mask ? plan->mask_block : 0;
    Range band, run;
    ROLLED for (long top = unit->rows.begin; top < unit->rows.end; top = band.end) {
        band = take_within_block(top, 256, unit->rows.end, block);
        ROLLED for (long left = pass.begin; left < pass.end; left = run.end) {
            run = take_within_block(left, size(pass), pass.end, block);
            if (a_is_live(plan, worker, band, run))
                pack(worker->a + origin + top * a.row + left * a.column, a.row, a.column, size(band), size(run),
                     copy + (top - unit->rows.begin) * plan->packed_row + left - pass.begin, plan->packed_row,
                     TILE_COLUMNS);
        }
    }
    return (Rows){copy, plan->packed_row};
}

INLINE Panel prepare_b(const Plan *plan, Worker *worker, const Unit *unit, Range pass, Range columns)
{
    const Strides b = plan->b;
    const long origin = b.offset + unit->batch * b.batch + pass.begin * b.row;
    const __global stored *source = worker->b + origin + columns.begin * b.column;
    __global b_element *copy = (__global b_element *)(worker->scratch + plan->packed_b_at);

#if STREAM
    if (b.column == 1 && size(columns) % TILE_N == 0)
        return (Panel){source, b.row, TILE_N, plan->n};
    const Panel panel = {copy, plan->panel_n, TILE_N, plan->panel_n * size(pass)};
    ROLLED for (int side = 0; side < SIDES; side++)
        ROLLED for (long k = 0; k < size(pass); k++)
            ROLLED for (long j = 0; j < size(columns); j += WIDTH)
                store_all(load_some(source + k * b.row + (side * plan->n + j) * b.column, b.column, size(columns) - j),
                          copy + side * panel.side + k * panel.stride + j);
    return panel;
#else
#if DOT
    if (b.row == 1)
        return (Panel){source, b.column, TILE_N * b.column, plan->n * b.column};
    const Panel panel = {copy, plan->packed_row, TILE_N * plan->packed_row, plan->panel_n * plan->packed_row};
#else
    if (plan->b_tile) {
        const __global real *tiles = (const __global real *)worker->b + origin;
        return (Panel){tiles + columns.begin / TILE_N * plan->b_tile, TILE_N, plan->b_tile,
                       round_up(plan->n, TILE_N) / TILE_N * plan->b_tile};
    }
    const Panel panel = {copy, TILE_N, TILE_N * size(pass), plan->panel_n * size(pass)};
#endif
    if (source == worker->packed_source)
        return panel;
    // With a mask, only the tiles that will be read are packed, so the copy is of no use to another unit.
    const bool masked = worker->a_mask || worker->result.out_mask;
    worker->packed_source = masked || plan->k > plan->block_k || plan->n > plan->panel_n ? 0 : source;
    if (!a_is_live(plan, worker, unit->rows, pass))
        return panel;
    Range run;
    ROLLED for (long left = columns.begin; left < columns.end; left = run.end) {
        run = take(left, TILE_N, columns.end);
        if (!out_is_live(plan, worker, unit->rows, run))
            continue;
        while (run.end < columns.end && out_is_live(plan, worker, unit->rows, take(run.end, TILE_N, columns.end)))
            run.end = min(run.end + TILE_N, columns.end);
        ROLLED for (int side = 0; side < SIDES; side++) {
            const __global stored *from = source + (side * plan->n + left - columns.begin) * b.column;
            __global packed *to = copy + side * panel.side + (left - columns.begin) / TILE_N * panel.tile;
            if (DOT)
                pack(from, b.column, b.row, size(run), size(pass), to, panel.stride, TILE_COLUMNS);
            else
                pack(from, b.row, b.column, size(pass), size(run), to, panel.stride, panel.tile);
        }
    }
    return panel;
#endif
}

// Asks for the cache lines that a tile will end by touching, so that they arrive while it multiplies.
INLINE void prefetch_tile(const __global uchar *first, long row_bytes, long rows, const int bytes)
{
    ROLLED for (long i = 0; i < rows; i++, first += row_bytes)
        UNROLLED for (int j = 0; j < bytes; j += LINE_BYTES)
            prefetch_l2(first + j);
}

// Multiplies one pass of a by one panel of b.
INLINE void multiply_panel(const Plan *plan, const Worker *worker, const Unit *unit, Range pass, Range columns,
                           Rows a, Panel b EPILOGUE_PARAMS)
{
    const bool first = pass.begin == unit->depth.begin, last = pass.end == unit->depth.end;
    const bool storing = last && plan->split_k == 1 && !plan->transposed;
    const long block = worker->a_mask || worker->result.out_mask ? plan->mask_block : 0;
    __global real *strip_sums = worker->scratch + plan->strip_at;

    Tile tile = {.a_row = a.row, .b_stride = b.stride, .depth = size(pass), .look_ahead = plan->look_ahead,
                 .first_block_depth = size(pass), .mask_block = block, .sums_row = plan->sums_row};
    if (worker->a_mask)
        tile.first_block_depth = size(take_within_block(pass.begin, size(pass), pass.end, block));

    // A strip never straddles two rows of a mask, so a dead block is not read and its NaNs go nowhere.
    Range strip;
    ROLLED for (long top = unit->rows.begin; top < unit->rows.end; top = strip.end) {
        strip = take_within_block(top, TILE_M, unit->rows.end, block);
        if (!first && !storing && !a_is_live(plan, worker, strip, pass))
            continue;
        tile.a = a.first + (top - unit->rows.begin) * a.row;
        tile.rows = size(strip);
        if (worker->a_mask)
            tile.live = worker->a_mask + top / block * plan->a_mask_columns + pass.begin / block;
        __global real *sums = unit->sums + (top - unit->rows.begin) * plan->sums_row + columns.begin - unit->columns.begin;

        ROLLED for (long j = 0; j < size(columns); j += TILE_N) {
            Range tile_columns = take(columns.begin + j, TILE_N, columns.end);
            if (!out_is_live(plan, worker, strip, tile_columns))
                continue;
            tile.columns = size(tile_columns);
            if (storing && !DOT)
                prefetch_tile((const __global uchar *)(worker->result.out + plan->out.offset + unit->batch * plan->out.batch + top * plan->out.row + tile_columns.begin),
                              plan->out.row * sizeof(stored), tile.rows, TILE_N * sizeof(stored));
            ROLLED for (int side = 0; side < SIDES; side++) {
                long at = side * plan->block_n + j;
                tile.b = b.first + side * b.side + j / TILE_N * b.tile;
                tile.earlier = first ? 0 : sums + at;
                tile.sums = (storing ? strip_sums : sums) + at;
                if (!STREAM && !DOT && !(first && storing))
                    prefetch_tile((const __global uchar *)(sums + at), plan->sums_row * sizeof(real), tile.rows, TILE_N * sizeof(real));
                multiply_tile(&tile);
            }
        }
        if (storing) {
            Sums finished = {strip_sums, plan->sums_row, 1, plan->block_n};
            store(plan, &worker->result, &finished, unit->batch, strip, columns EPILOGUE_ARGS);
        }
    }
}

// For sums that could not be stored strip by strip.
INLINE void store_unit(const Plan *plan, const Result *result, const Unit *unit EPILOGUE_PARAMS)
{
    const bool turn = plan->transposed;
    Sums sums = {unit->sums, turn ? 1 : plan->sums_row, turn ? plan->sums_row : 1, plan->block_n};
    store(plan, result, &sums, unit->batch, turn ? unit->columns : unit->rows,
          turn ? unit->rows : unit->columns EPILOGUE_ARGS);
}

INLINE void multiply_unit(const Plan *plan, Worker *worker, const Unit *unit EPILOGUE_PARAMS)
{
    ROLLED for (long k = unit->depth.begin; k < unit->depth.end; k += plan->block_k) {
        Range pass = take(k, plan->block_k, unit->depth.end);
        Rows a = prepare_a(plan, worker, unit, pass);
        ROLLED for (long left = unit->columns.begin; left < unit->columns.end; left += plan->panel_n) {
            Range columns = take(left, plan->panel_n, unit->columns.end);
            Panel b = prepare_b(plan, worker, unit, pass, columns);
            multiply_panel(plan, worker, unit, pass, columns, a, b EPILOGUE_ARGS);
        }
    }
    if (plan->transposed && plan->split_k == 1)
        store_unit(plan, &worker->result, unit EPILOGUE_ARGS);
}

// The scratch buffer holds the counter, in a cache line of its own; with a split k, every unit's sums; and
// then each worker's share. The counter is zero before and after a launch.
__kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(vec))) FULL_WIDTH
void multiply(Plan plan, __global real *scratch, const __global stored *a, const __global stored *b,
              const __global uchar *a_mask, __global stored *out, const __global stored *c,
              const __global uchar *out_mask, real alpha, real beta EPILOGUE_PARAMS)
{
    Worker worker = {a, b, a_mask, {out, c, out_mask, alpha, beta},
                     scratch + plan.shared_reals + get_global_id(0) * plan.worker_reals, 0};
    volatile __global uint *counter = (volatile __global uint *)scratch;
    // Each worker draws one ticket too many, and whoever draws the very last winds the counter back.
    const uint tickets = round_up(plan.units, plan.grain) / plan.grain;
    uint ticket;
    while ((ticket = atomic_inc(counter)) < tickets) {
        Range numbers = take(ticket * plan.grain, plan.grain, plan.units);
        ROLLED for (long number = numbers.begin; number < numbers.end; number++) {
            Unit unit = find_unit(&plan, number, scratch, worker.scratch);
            multiply_unit(&plan, &worker, &unit EPILOGUE_ARGS);
        }
    }
    if (ticket == tickets + get_global_size(0) - 1)
        atomic_xchg(counter, 0);
}

// After `multiply` with a split k: each work-item adds up the parts of one block, always in the same order.
__kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(vec))) FULL_WIDTH
void add_parts(Plan plan, __global real *scratch, __global stored *out, const __global stored *c,
               const __global uchar *out_mask, real alpha, real beta EPILOGUE_PARAMS)
{
    Unit unit = find_unit(&plan, get_global_id(0) * plan.split_k, scratch, scratch);
    const long part_reals = plan.block_m * plan.sums_row;
    ROLLED for (long at = 0; at < size(unit.rows) * plan.sums_row; at += WIDTH) {
        vec total = 0;
        ROLLED for (long part = 0; part < plan.split_k; part++)
            total += load_reals(unit.sums + part * part_reals + at);
        store_reals(total, unit.sums + at);
    }
    Result result = {out, c, out_mask, alpha, beta};
    store_unit(&plan, &result, &unit EPILOGUE_ARGS);
}
