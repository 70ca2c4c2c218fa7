// Runs a fused function on one whole row: a pass over the row for each reduction, and one for the result.
// Later passes find the row in cache, and compute again what they need of the earlier ones.
//
// source.py writes the function's `stage`, which gives the operand of one reduction from the results of those
// before it, or as the last stage the result. It sets the ROW_ names, so this file may stand once for a
// prologue and again for an epilogue.

typedef struct {
    __global const EP_ELEMENT(ROW_SOURCE) *first;
    long stride, columns;  // under a gate, the columns of one half
    long batch, row;
    ep_real reduced[ROW_REDUCTIONS + 1];
} ROW_NAME(Row);

EP_INLINE ep_vector ROW_NAME(at)(int stage, const ROW_NAME(Row) *row, long stride, long column,
                                 int count ROW_PARAMS)
{
    const ep_vector z = EP_LOAD(ROW_SOURCE)(row->first + column * stride, stride, count);
    const ep_vector z2 =
        ROW_GATED ? EP_LOAD(ROW_SOURCE)(row->first + (row->columns + column) * stride, stride, count) : z;
    return ROW_NAME(stage)(stage, row->reduced, z, z2, row->batch, row->row, column, count ROW_ARGS);
}

// Runs `statement` with each of this thread's vectors of a stage, from `begin` to `end`. Whole, contiguous
// vectors have a loop of their own, from which the compiler drops every test.
#define ROW_FOR_EACH_VECTOR(stage, row, begin, end, statement)                                              \
    long column = begin + EP_THREAD * EPILOGUE_WIDTH;                                                       \
    if (EPILOGUE_WIDTH > 1 && (row)->stride == 1 && ROW_CONTIGUOUS)                                         \
        EP_ROLLED for (; column + EPILOGUE_WIDTH <= end; column += EP_STEP) {                               \
            const int count = EPILOGUE_WIDTH;                                                               \
            const ep_vector values = ROW_NAME(at)(stage, row, 1, column, count ROW_ARGS);                   \
            statement;                                                                                      \
        }                                                                                                   \
    EP_ROLLED for (; column < end; column += EP_STEP) {                                                     \
        const int count = min(end - column, (long)EPILOGUE_WIDTH);                                          \
        const ep_vector values = ROW_NAME(at)(stage, row, (row)->stride, column, count ROW_ARGS);           \
        statement;                                                                                          \
    }

// A lane adds up 16 terms at a time, as in NumPy's pairwise sum. Those sums are added with compensation, so
// the error does not grow with the row.
EP_INLINE ep_real ROW_NAME(reduce)(int stage, int kind, const ROW_NAME(Row) *row,
                                   __local ep_real *shared ROW_PARAMS)
{
    const bool adds = kind == EP_SUM || kind == EP_MEAN;
    ep_vector total = ep_neutral(kind), excess = 0;
    EP_ROLLED for (long begin = 0; begin < row->columns; begin += 16 * EP_STEP) {
        const long end = min(begin + 16 * EP_STEP, row->columns);
        ep_vector part = ep_neutral(kind);
        ROW_FOR_EACH_VECTOR(stage, row, begin, end, {
            const ep_vector terms = count < EPILOGUE_WIDTH ? ep_first_lanes(kind, values, count) : values;
            part = EP_COMBINE(kind, part, terms);
        })
        total = adds ? ep_add_compensated(total, part, &excess) : EP_COMBINE(kind, total, part);
    }
    const ep_real result = ep_across_threads(kind, ep_across_lanes(kind, total), shared);
    return kind == EP_MEAN ? result / row->columns : result;
}

// Reads `length` elements that lie `stride` apart, and writes as many, half as many or one. `to` may be
// `from`. `shared` has a place for each of ROW_THREADS, and with one thread it may be null.
EP_INLINE void ROW_NAME(row)(__global const EP_ELEMENT(ROW_SOURCE) *from, long stride,
                             __global EP_ELEMENT(ROW_TARGET) *to, long length, long batch,
                             long number, __local ep_real *shared ROW_PARAMS)
{
    ROW_NAME(Row) row = {from, stride, length / (1 + ROW_GATED), batch, number};
#define ROW_REDUCE(stage, kind) row.reduced[stage] = ROW_NAME(reduce)(stage, kind, &row, shared ROW_ARGS);
    ROW_EACH_REDUCTION(ROW_REDUCE)
    const long end = ROW_ENDS_IN_REDUCTION ? 1 : row.columns;
    ROW_FOR_EACH_VECTOR(ROW_REDUCTIONS, &row, 0, end, EP_STORE(ROW_TARGET)(values, to + column, count))
}
