// The CPU kernel. One work-item runs on each core, and draws units of work until none is left.
//
// How a unit is multiplied depends on the form:
//   packed   cpu_blocks.cl   the general one.
//   STREAM   cpu_blocks.cl   for few rows, which would not repay packing b. It reads b in place.
//   DOT      cpu_blocks.cl   for few columns. Its vectors run along k, through a in place and a transposed b.
//   axpy     cpu_axpy.cl     for so few rows that only the speed of memory counts.
// The form for small matrices, cpu_small.cl, replaces this file too. device/cpu_source.py joins the files.

// Units are numbered by batch, then block of rows, block of columns, and part of the block.
INLINE Unit find_unit(const Plan *plan, long number, __global real *shared, __global real *own)
{
    Unit unit = {0, {0, plan->m}, {0, plan->n}, {0, plan->k}, {0, plan->m}, own + plan->sums_at};
    if (plan->split_k > 1) {
        unit.sums = shared + LINE(real) + number * plan->unit_reals;
        unit.depth = take(number % plan->split_k * plan->unit_k, plan->unit_k, plan->k);
        number /= plan->split_k;
    }
    if (plan->blocks_m * plan->blocks_n * plan->split_m > 1) {  // a batch of small products would feel this
        const long skipped_rows = number % plan->split_m * plan->unit_m;
        number /= plan->split_m;
        unit.columns = take(number % plan->blocks_n * plan->block_n, plan->block_n, plan->n);
        number /= plan->blocks_n;
        unit.block_rows = take(number % plan->blocks_m * plan->block_m, plan->block_m, plan->m);
        unit.rows = take(unit.block_rows.begin + skipped_rows, plan->unit_m, unit.block_rows.end);
        number /= plan->blocks_m;
    }
    unit.batch = number;
    return unit;
}

OUTLINE void multiply_units(const Plan *plan, Operands *operands, const Result *result, __global real *shared,
                            Range numbers FUSED_PARAMS)
{
    ROLLED for (long number = numbers.begin; number < numbers.end; number++) {
        const Unit unit = find_unit(plan, number, shared, operands->scratch);
        if (size(unit.rows) <= 0)  // the last block of rows may be short
            continue;
#if PROLOGUE
        run_prologue(plan, operands, &unit PROLOGUE_ARGS);
#endif
        multiply_unit(plan, operands, result, &unit EPILOGUE_ARGS);
#if REDUCES
        run_reduction(plan, result, &unit REDUCTION_ARGS);
#else
        if (plan->stores_last && plan->split_k == 1)
            store_unit(plan, result, operands->out_mask, &unit EPILOGUE_ARGS);
#endif
    }
}

KERNEL void multiply(Plan plan, __global real *scratch, const __global a_stored *a,
                     const __global b_stored *b, const __global uchar *a_mask, __global out_stored *out,
                     const __global stored *c, const __global uchar *out_mask, real alpha,
                     real beta FUSED_PARAMS)
{
    const Result result = {out, c, alpha, beta};
    Operands operands = {
        .a = a,
        .b = b,
        .a_mask = {a_mask, plan.a_mask_columns, plan.mask_block},
        .out_mask = {out_mask, plan.out_mask_columns, plan.mask_block},
        .scratch = own_scratch(&plan, scratch),
        .packed_piece = -1,
    };
    Range numbers;
    for (uint emptied = 0; draw_units(&plan, scratch, &emptied, &numbers);)
        multiply_units(&plan, &operands, &result, scratch, numbers FUSED_ARGS);
}

// After `multiply` with a split k: each work-item adds up the parts of one block, always in the same order.
KERNEL void add_parts(Plan plan, __global real *scratch, __global out_stored *out, const __global stored *c,
                      const __global uchar *out_mask, real alpha, real beta EPILOGUE_PARAMS)
{
    const Unit unit = find_unit(&plan, get_global_id(0) * plan.split_k, scratch, scratch);
    ROLLED for (long at = 0; at < size(unit.rows) * plan.sums_row; at += WIDTH) {
        vec total = 0;
        ROLLED for (long part = 0; part < plan.split_k; part++)
            total += load_all(unit.sums + part * plan.unit_reals + at);
        store_all(total, unit.sums + at);
    }

    const Result result = {out, c, alpha, beta};
    const Mask mask = {out_mask, plan.out_mask_columns, plan.mask_block};
    store_unit(&plan, &result, mask, &unit EPILOGUE_ARGS);
}
