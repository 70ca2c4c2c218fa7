// The second half of split-K: adds up the partial products and stores the result, one element a thread.
// The order of the additions is fixed, so results repeat exactly, which atomic additions would not give.

__kernel __attribute__((reqd_work_group_size(REDUCE_THREADS, 1, 1)))
void reduce(__global const real *restrict partials,  // batch x splits x rows x (columns * SUMS_PER_RESULT)
            const uint batches, const uint splits, OUTPUT_PARAMS EPILOGUE_PARAMS)
{
    const Output output = OUTPUT_FROM_PARAMS;
    const long elements = (long)rows * columns;
    const long batch = get_global_id(0) / elements, element = get_global_id(0) % elements;
    if (batch >= batches)
        return;

    real sum = 0, partner = 0;
    for (uint split = 0; split < splits; split++) {
        const long at = ((batch * splits + split) * elements + element) * SUMS_PER_RESULT;
        sum += partials[at];
        partner += partials[at + GATED];
    }
    store_result(&output, sum, partner, batch, element / columns, element % columns EPILOGUE_ARGS);
}
