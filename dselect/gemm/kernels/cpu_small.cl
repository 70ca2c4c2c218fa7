// The form for a small b, as in a batch of small products, where blocking would cost more than it saves.
// It reads a in place whatever its strides, takes TILE_M rows and one vector at a time, and knows no masks.
//
// It stands in for cpu_gemm.cl, and follows vectors, cpu_types, cpu_plan and cpu_store.

#define EACH_ROW(i) UNROLLED for (int i = 0; i < TILE_M; i++)

// A matrix whose rows can be read in whole vectors.
typedef struct {
    const __global b_stored *first;
    long row, side;
} Readable;

INLINE Readable prepare_b(const Plan *plan, const __global b_stored *b, long later_batches,
                          __global b_stored *copy)
{
    const Strides strides = plan->b;
    // A vector may hang over the edge of b while later matrices keep it inside the buffer.
    if (strides.column == 1 && (plan->n % WIDTH == 0 || later_batches * strides.batch >= WIDTH))
        return (Readable){b, strides.row, plan->n};
    ROLLED for (long k = 0; k < plan->k; k++) {
        ROLLED for (int side = 0; side < SIDES; side++) {
            const __global b_stored *from = b + k * strides.row + side * plan->n * strides.column;
            __global b_stored *to = copy + (k * SIDES + side) * plan->block_n;
            ROLLED for (long j = 0; j < plan->n; j++)
                store_one(load_one(from + j * strides.column), to + j);
        }
    }
    return (Readable){copy, SIDES * plan->block_n, plan->block_n};
}

INLINE void multiply_tile(const Plan *plan, const __global a_stored *a, long rows, const __global b_stored *b,
                          long b_row, __global real *sums, long sums_row)
{
    const __global a_stored *a_rows[TILE_M];
    vec tile[TILE_M];
    EACH_ROW(i) {
        a_rows[i] = a + min((long)i, rows - 1) * plan->a.row;
        tile[i] = 0;
    }
    const long a_column = plan->a.column;
    ROLLED for (long k = plan->k, at = 0; k > 0; k--, at += a_column, b += b_row) {
        const vec b_vector = load_all(b);
        EACH_ROW(i) tile[i] += (vec)load_one(a_rows[i] + at) * b_vector;
    }
    EACH_ROW(i) if (i < rows) store_all(tile[i], sums + i * sums_row);
}

// Whether sums can go from registers to `out` in whole vectors. What hangs over the end of a row then lands
// on the rows that follow, so those must be adjacent, this worker's, and written later.
INLINE bool stores_directly(const Plan *plan, long later_rows)
{
    const long n = plan->n;
    return plan->sums_are_result && (n % WIDTH == 0 || (plan->out.row == n && later_rows * n >= WIDTH));
}

// A unit is block_m rows of one matrix of the batch.
OUTLINE void multiply_units(const Plan *plan, const __global a_stored *all_a, const __global b_stored *all_b,
                            const Result *result, __global real *scratch, Range units EPILOGUE_PARAMS)
{
    const long n = plan->n, batches = plan->units / plan->blocks_m;
    ROLLED for (long number = units.begin; number < units.end; number++) {
        const long batch = plan->blocks_m == 1 ? number : number / plan->blocks_m;
        const Range block = take((number - batch * plan->blocks_m) * plan->block_m, plan->block_m, plan->m);
        const __global a_stored *a = all_a + offset_of(plan->a, batch, 0, 0);
        const Readable b = prepare_b(plan, all_b + offset_of(plan->b, batch, 0, 0),
                                     batches - 1 - batch, (__global b_stored *)scratch);
        ROLLED for (long top = block.begin; top < block.end; top += TILE_M) {
            const Range rows = take(top, TILE_M, block.end);
            const bool direct = stores_directly(plan, block.end - rows.end);
            __global real *sums =
                direct ? (__global real *)row_of_out(plan, result, batch, top) : scratch + plan->strip_at;
            const long sums_row = direct ? plan->out.row : plan->sums_row;
            ROLLED for (int side = 0; side < SIDES; side++)
                ROLLED for (long left = (n - 1) / WIDTH * WIDTH; left >= 0; left -= WIDTH)  // overhang first
                    multiply_tile(plan, a + top * plan->a.row, size(rows), b.first + side * b.side + left,
                                  b.row, sums + side * plan->block_n + left, sums_row);
            if (!direct)
                store_rows(plan, result, sums, batch, rows, (Range){0, n} EPILOGUE_ARGS);
        }
    }
}

// The same arguments as in cpu_gemm.cl.
KERNEL void multiply(Plan plan, __global real *scratch, const __global a_stored *a,
                     const __global b_stored *b, const __global uchar *a_mask, __global out_stored *out,
                     const __global stored *c, const __global uchar *out_mask, real alpha,
                     real beta EPILOGUE_PARAMS)
{
    const Result result = {out, c, alpha, beta};
    Range units;
    for (uint emptied = 0; draw_units(&plan, scratch, &emptied, &units);)
        multiply_units(&plan, a, b, &result, own_scratch(&plan, scratch), units EPILOGUE_ARGS);
}
