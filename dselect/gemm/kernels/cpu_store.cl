// The store: turns finished sums into the result, while they are still in cache.

typedef struct {
    __global out_stored *out;
    const __global stored *c;  // null when beta is 0
    real alpha, beta;
} Result;

// One row of the result and of what goes into it. Each pointer is to column 0, even where only a later
// part of the row exists.
typedef struct {
    long batch, row;
    __global out_stored *out;
    const __global real *sums;
    const __global stored *c;
    long c_column;
    long sums_side, c_side;  // from one half of a gated product to the other
    real alpha, beta;
} Row;

INLINE void store_vector(Row row, long column, int count EPILOGUE_PARAMS)
{
    vec z[SIDES];
    UNROLLED for (int side = 0; side < SIDES; side++) {
        // Rows of sums are padded, so this may read past `count`.
        z[side] = row.alpha * load_all(row.sums + side * row.sums_side + column);
        if (row.c) {
            const __global stored *c = row.c + side * row.c_side + column * row.c_column;
            z[side] += row.beta * load_some(c, row.c_column, count);
        }
    }
    const vec value = epilogue(z[0], z[GATED], row.batch, row.row, column, count EPILOGUE_ARGS);
    store_some(value, row.out + column, count);
}

INLINE __global out_stored *row_of_out(const Plan *plan, const Result *result, long batch, long row)
{
    return result->out + offset_of(plan->out, batch, row, 0);
}

// `sums` is the corner of these rows and columns.
INLINE void store_rows(const Plan *plan, const Result *result, const __global real *sums, long batch,
                       Range rows, Range columns EPILOGUE_PARAMS)
{
    const Strides c = plan->c;
    const long out_row = plan->out.row, sums_row = plan->sums_row;
    Row row = {
        .batch = batch,
        .row = rows.begin,
        .out = row_of_out(plan, result, batch, rows.begin),
        .sums = sums - columns.begin,
        .c = result->c ? result->c + offset_of(c, batch, rows.begin, 0) : 0,
        .c_column = c.column,
        .sums_side = plan->block_n,
        .c_side = plan->n * c.column,
        .alpha = result->alpha,
        .beta = result->beta,
    };
    ROLLED for (; row.row < rows.end; row.row++, row.out += out_row, row.sums += sums_row) {
        long column = columns.begin;
        // The usual case has a loop of its own, from which the compiler drops every test.
        if (!row.c && EPILOGUE_CONTIGUOUS)
            ROLLED for (; column + WIDTH <= columns.end; column += WIDTH)
                store_vector(row, column, WIDTH EPILOGUE_ARGS);
        ROLLED for (; column < columns.end; column += WIDTH)
            store_vector(row, column, min(columns.end - column, (long)WIDTH) EPILOGUE_ARGS);
        if (row.c)
            row.c += c.row;
    }
}

OUTLINE void store(const Plan *plan, const Result *result, const __global real *sums, long batch, Range rows,
                   Range columns EPILOGUE_PARAMS)
{
    store_rows(plan, result, sums, batch, rows, columns EPILOGUE_ARGS);
}

// Whole cache lines of zeros go straight to memory. An ordinary store would first read each one.
OUTLINE void store_zeros(const Plan *plan, const Result *result, long batch, Range rows, Range columns)
{
    ROLLED for (long row = rows.begin; row < rows.end; row++) {
        __global out_stored *out = row_of_out(plan, result, batch, row) + columns.begin;
        const long before_line = -(size_t)out % LINE_BYTES / sizeof(out_stored);
        long j = 0;
        ROLLED for (; j < min(before_line, size(columns)); j += WIDTH)
            store_some((vec)0, out + j, min(before_line, size(columns)) - j);
        ROLLED for (j = before_line; j + LINE(out_stored) <= size(columns); j += LINE(out_stored))
            __builtin_nontemporal_store((uint16)0, (__global uint16 *)(out + j));
        ROLLED for (; j < size(columns); j += WIDTH)
            store_some((vec)0, out + j, size(columns) - j);
    }
}

// As store(), for rows within one row of out_mask. The sums of a dead block are never looked at.
INLINE void store_masked(const Plan *plan, const Result *result, Mask mask, const __global real *sums,
                         long batch, Range rows, Range columns EPILOGUE_PARAMS)
{
    Range run;
    ROLLED for (long left = columns.begin; left < columns.end; left = run.end) {
        run = take_within_block(mask, left, size(columns), columns.end);
        if (any_live(mask, rows, run))
            store(plan, result, sums + left - columns.begin, batch, rows, run EPILOGUE_ARGS);
        else
            store_zeros(plan, result, batch, rows, run);
    }
}

// Stores the sums of a transposed product, turning them round in place, a square at a time.
INLINE void store_transposed(const Plan *plan, const Result *result, __global real *sums, long batch,
                              Range rows, Range columns EPILOGUE_PARAMS)
{
    const long sums_row = plan->sums_row;
    ROLLED for (long j = 0; j < size(columns); j += WIDTH) {
        ROLLED for (long i = 0; i < size(rows); i += WIDTH) {
            __global real *corner = sums + i * sums_row + j;
            vec square[WIDTH];
            UNROLLED for (int line = 0; line < WIDTH; line++)
                square[line] = load_all(corner + line * sums_row);
            transpose(square);
            UNROLLED for (int line = 0; line < WIDTH; line++)
                store_all(square[line], corner + line * sums_row);
            store(plan, result, corner, batch, take(columns.begin + j, WIDTH, columns.end),
                  take(rows.begin + i, WIDTH, rows.end) EPILOGUE_ARGS);
        }
    }
}

// Stores a unit whose sums have all waited in scratch.
OUTLINE void store_unit(const Plan *plan, const Result *result, Mask mask, const Unit *unit EPILOGUE_PARAMS)
{
    if (plan->transposed) {
        store_transposed(plan, result, unit->sums, unit->batch, unit->rows, unit->columns EPILOGUE_ARGS);
        return;
    }
    Range band;
    ROLLED for (long top = unit->rows.begin; top < unit->rows.end; top = band.end) {
        band = take_within_block(mask, top, size(unit->rows), unit->rows.end);
        store_masked(plan, result, mask, unit->sums + (top - unit->rows.begin) * plan->sums_row, unit->batch,
                     band, unit->columns EPILOGUE_ARGS);
    }
}
