// The store: turns finished sums into the result, while they are still in cache.

typedef struct {
    __global stored *out;
    const __global stored *c;  // null when beta is 0
    const __global uchar *out_mask;
    real alpha, beta;
} Result;

// Finished sums, seen the same way round as the result. A gated epilogue's second half is `other_half` on.
typedef struct {
    const __global real *first;
    long row, column, other_half;
} Sums;

INLINE vec load_sums(const __global real *from, long stride, int count)
{
    if (stride == 1)
        return load_reals(from);  // rows of sums are padded, so this may run past `count`
    Lanes lanes;
    UNROLLED for (int i = 0; i < WIDTH; i++)
        lanes.lane[i] = from[min(i, count - 1) * stride];
    return lanes.all;
}

INLINE void store_row(const Plan *plan, Result result, Sums sums, long batch, long row, long column,
                      long end EPILOGUE_PARAMS)
{
    __global stored *out = result.out + plan->out.offset + batch * plan->out.batch + row * plan->out.row;
    const long c_row = plan->c.offset + batch * plan->c.batch + row * plan->c.row, c_step = plan->c.column;
    ROLLED for (; column < end; column += WIDTH, sums.first += WIDTH * sums.column) {
        int count = min(end - column, (long)WIDTH);
        vec z[2];
        UNROLLED for (int side = 0; side <= GATED; side++) {
            z[side] = result.alpha * load_sums(sums.first + side * sums.other_half, sums.column, count);
            if (result.c)
                z[side] += result.beta * load_some(result.c + c_row + (column + side * plan->n) * c_step, c_step, count);
        }
        store_some(epilogue(z[0], z[GATED], batch, row, column, count EPILOGUE_ARGS), out + column, count);
    }
}

INLINE void store_zeros(const Plan *plan, Result result, long batch, long row, Range columns)
{
    __global stored *out = result.out + plan->out.offset + batch * plan->out.batch + row * plan->out.row;
    ROLLED for (long column = columns.begin; column < columns.end; column += WIDTH)
        store_some(0, out + column, columns.end - column);
}

// Stores these rows and columns of the result. The sums of a dead block of out_mask are never looked at.
OUTLINE void store(const Plan *plan, const Result *result, const Sums *sums, long batch, Range rows,
                   Range columns EPILOGUE_PARAMS)
{
    const long block = result->out_mask ? plan->mask_block : 0;
    Range band, run;
    ROLLED for (long top = rows.begin; top < rows.end; top = band.end) {
        band = take_within_block(top, size(rows), rows.end, block);
        ROLLED for (long left = columns.begin; left < columns.end; left = run.end) {
            run = take_within_block(left, size(columns), columns.end, block);
            bool live = any_live(result->out_mask, plan->out_mask_columns, block, band, run);
            ROLLED for (long row = band.begin; row < band.end; row++) {
                Sums here = *sums;
                here.first += (row - rows.begin) * here.row + (left - columns.begin) * here.column;
                if (live)
                    store_row(plan, *result, here, batch, row, left, run.end EPILOGUE_ARGS);
                else
                    store_zeros(plan, *result, batch, row, run);
            }
        }
    }
}
