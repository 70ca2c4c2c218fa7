// The form for a small b, as in a batch of small products, where packing and blocking cost more than they save.
// It reads both operands in place, one tile of TILE_M rows and one vector at a time, and knows no masks.
//
// It stands in for cpu_gemm.cl, and follows cpu_vectors, cpu_plan and cpu_store.

#define EACH_ROW(i) UNROLLED for (int i = 0; i < TILE_M; i++)

// With `whole`, b is read in whole vectors, and the lanes past the product's edge are thrown away.
INLINE void multiply_tile(const Plan *plan, const __global stored *a, const __global stored *b, long rows,
                          long columns, bool whole, __global real *sums)
{
    const __global stored *a_rows[TILE_M];
    vec tile[TILE_M];
    EACH_ROW(i) {
        a_rows[i] = a + min((long)i, rows - 1) * plan->a.row;
        tile[i] = 0;
    }
    const long a_column = plan->a.column, b_row = plan->b.row, b_column = plan->b.column;
    ROLLED for (long k = plan->k, at = 0; k > 0; k--, at += a_column, b += b_row) {
        const vec b_vector = whole ? load_all(b) : load_some(b, b_column, columns);
        EACH_ROW(i) tile[i] += (vec)load_one(a_rows[i] + at) * b_vector;
    }
    EACH_ROW(i) store_reals(tile[i], sums + i * plan->sums_row);
}

// A unit is block_m rows of one matrix of the batch.
OUTLINE void multiply_units(const Plan *plan, const __global stored *all_a, const __global stored *all_b,
                            const Result *result, __global real *sums, Range units EPILOGUE_PARAMS)
{
    const long n = plan->n, last_batch = plan->units / plan->blocks_m - 1;
    ROLLED for (long number = units.begin; number < units.end; number++) {
        const long batch = plan->blocks_m == 1 ? number : number / plan->blocks_m;
        const Range block = take((number - batch * plan->blocks_m) * plan->block_m, plan->block_m, plan->m);
        const __global stored *a = all_a + plan->a.offset + batch * plan->a.batch;
        const __global stored *b = all_b + plan->b.offset + batch * plan->b.batch;
        // A vector may hang over the edge of b while later matrices keep it inside the buffer.
        const bool covered = (last_batch - batch) * plan->b.batch >= WIDTH;
        ROLLED for (long top = block.begin; top < block.end; top += TILE_M) {
            const Range rows = take(top, TILE_M, block.end);
            ROLLED for (long left = 0; left < n; left += WIDTH) {
                const bool whole = plan->b.column == 1 && (covered || left + WIDTH <= n);
                ROLLED for (int side = 0; side < SIDES; side++)
                    multiply_tile(plan, a + top * plan->a.row, b + (side * n + left) * plan->b.column,
                                  size(rows), n - left, whole, sums + side * plan->block_n + left);
            }
            store_rows(plan, result, sums, batch, rows, (Range){0, n} EPILOGUE_ARGS);
        }
    }
}

// The same arguments as in cpu_gemm.cl.
KERNEL void multiply(Plan plan, __global real *scratch, const __global stored *a, const __global stored *b,
                     const __global uchar *a_mask, __global stored *out, const __global stored *c,
                     const __global uchar *out_mask, real alpha, real beta EPILOGUE_PARAMS)
{
    const Result result = {out, c, alpha, beta};
    __global real *sums = own_scratch(&plan, scratch) + plan.strip_at;
    Range units;
    while (draw_units(&plan, scratch, &units))
        multiply_units(&plan, a, b, &result, sums, units EPILOGUE_ARGS);
}
