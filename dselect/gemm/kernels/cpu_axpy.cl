// The form for a vector, or a few rows, times a matrix that is read in place. Each row of b is scaled and
// added to sums that stay in cache. It knows no masks.
//
// A core's own prefetcher reads memory faster than prefetch instructions do, but only along long runs of
// addresses, and best along several. So k is cut into RUNS stretches, which are read side by side.

#define RUNS 8

// Adds one row of b from each run. The last vector may hang over b's edge, into the padding of the sums.
INLINE void add_runs(real factors[TILE_M][RUNS], long rows, const __global b_stored *b, long b_run,
                     long columns, __global real *sums, long sums_row)
{
    ROLLED for (long j = 0; j < columns; j += WIDTH) {
        vec b_vectors[RUNS];
        UNROLLED for (int run = 0; run < RUNS; run++)
            b_vectors[run] = load_all(b + run * b_run + j);
        ROLLED for (long i = 0; i < rows; i++) {
            vec sum = factors[i][0] * b_vectors[0];
            UNROLLED for (int run = 1; run < RUNS; run++)
                sum += factors[i][run] * b_vectors[run];
            store_all(load_all(sums + i * sums_row + j) + sum, sums + i * sums_row + j);
        }
    }
}

// `a` and `b` are the corners of what is multiplied.
INLINE void multiply_strip(const Plan *plan, const __global a_stored *a, const __global b_stored *b,
                           long rows, long columns, long depth, __global real *sums)
{
    const Strides in_a = plan->a, in_b = plan->b;
    const long sums_row = plan->sums_row;
    ROLLED for (long i = 0; i < rows; i++)
        ROLLED for (long j = 0; j < columns; j += WIDTH)
            store_all((vec)0, sums + i * sums_row + j);

    // The last row is left out of the runs, and so keeps what hangs over the others inside the buffer.
    const bool has_runs = in_b.column == 1 && in_b.row >= WIDTH;
    const long run_depth = has_runs ? (depth - (columns % WIDTH != 0)) / RUNS : 0;
    ROLLED for (long k = 0; k < run_depth; k++) {
        real factors[TILE_M][RUNS];
        ROLLED for (long i = 0; i < rows; i++)
            UNROLLED for (int run = 0; run < RUNS; run++)
                factors[i][run] = load_one(a + i * in_a.row + (k + run * run_depth) * in_a.column);
        add_runs(factors, rows, b + k * in_b.row, run_depth * in_b.row, columns, sums, sums_row);
    }
    ROLLED for (long k = RUNS * run_depth; k < depth; k++) {
        ROLLED for (long i = 0; i < rows; i++) {
            const real factor = load_one(a + i * in_a.row + k * in_a.column);
            ROLLED for (long j = 0; j < columns; j += WIDTH) {
                const vec b_vector = load_some(b + k * in_b.row + j * in_b.column, in_b.column, columns - j);
                store_all(load_all(sums + i * sums_row + j) + factor * b_vector, sums + i * sums_row + j);
            }
        }
    }
}

INLINE void multiply_unit(const Plan *plan, Operands *operands, const Result *result,
                          const Unit *unit EPILOGUE_PARAMS)
{
    ROLLED for (long top = unit->rows.begin; top < unit->rows.end; top += TILE_M) {
        ROLLED for (int side = 0; side < SIDES; side++) {
            const long k = unit->depth.begin, column = side * plan->n + unit->columns.begin;
            multiply_strip(plan, operands->a + offset_of(plan->a, unit->batch, top, k),
                           operands->b + offset_of(plan->b, unit->batch, k, column),
                           size(take(top, TILE_M, unit->rows.end)), size(unit->columns), size(unit->depth),
                           unit->sums + (top - unit->rows.begin) * plan->sums_row + side * plan->block_n);
        }
    }
}
