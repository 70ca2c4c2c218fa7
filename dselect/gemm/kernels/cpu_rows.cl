// Functions that need whole rows: a prologue, and an epilogue that reduces. A unit then has all of k and all
// the columns, and its rows go through prologue, product and reduction without leaving the worker's scratch.
//
// With PROLOGUE the launcher puts a `prologue_row` before this file, and with REDUCES a `reduction_row`. Both
// are written by dselect.fusion, whose row.cl says what they do.

#if PROLOGUE
// It takes the place of packing a.
OUTLINE void run_prologue(const Plan *plan, const Operands *operands, const Unit *unit PROLOGUE_PARAMS)
{
    __global a_packed *to = (__global a_packed *)(operands->scratch + plan->packed_a_at);
    ROLLED for (long row = unit->rows.begin; row < unit->rows.end; row++, to += plan->packed_row) {
        const __global a_stored *from = operands->a + offset_of(plan->a, unit->batch, row, 0);
        prologue_row(from, plan->a.column, to, plan->k, unit->batch, row, 0 PROLOGUE_ARGS);
    }
}
#endif

#if REDUCES
INLINE void scale_row(const Plan *plan, const Result *result, __global real *sums, long batch, long row)
{
    ROLLED for (long j = 0; j < plan->n; j += WIDTH) {
        vec z = result->alpha * load_all(sums + j);
        if (result->c)
            z += result->beta * load_some(result->c + offset_of(plan->c, batch, row, j), plan->c.column,
                                          plan->n - j);
        store_all(z, sums + j);
    }
}

// It takes the place of the store.
OUTLINE void run_reduction(const Plan *plan, const Result *result, const Unit *unit REDUCTION_PARAMS)
{
    __global real *sums = unit->sums;
    ROLLED for (long row = unit->rows.begin; row < unit->rows.end; row++, sums += plan->sums_row) {
        if (result->alpha != 1 || result->c)
            scale_row(plan, result, sums, unit->batch, row);
        __global out_stored *out = row_of_out(plan, result, unit->batch, row);
        reduction_row(sums, 1, out, plan->n, unit->batch, row, 0 REDUCTION_ARGS);
    }
}
#endif

#if !PROLOGUE
#define PROLOGUE_PARAMS
#define PROLOGUE_ARGS
#endif
#if !REDUCES
#define REDUCTION_PARAMS
#define REDUCTION_ARGS
#endif
#define FUSED_PARAMS EPILOGUE_PARAMS REDUCTION_PARAMS PROLOGUE_PARAMS
#define FUSED_ARGS EPILOGUE_ARGS REDUCTION_ARGS PROLOGUE_ARGS
