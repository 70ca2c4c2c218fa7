// Turns a finished sum into an element of the result: alpha, beta and c, the epilogue, then out_mask.

#define SUMS_PER_RESULT (1 + GATED)

typedef struct {
    __global result *values;
    long batch_stride, row_stride;
    uint rows, columns;
    real alpha, beta;
    __global const storage *c;  // Null when beta is zero.
    long c_offset, c_batch, c_row, c_column;
    Mask mask;
} Output;

// A kernel cannot take a struct that holds pointers, so it takes the members one by one.
#define OUTPUT_PARAMS                                                                                  \
    __global result *restrict out, const long out_offset, const long out_batch, const long out_row,    \
    const uint rows, const uint columns, const real alpha, const real beta,                            \
    __global const storage *restrict c, const long c_offset, const long c_batch, const long c_row,     \
    const long c_column, __global const uchar *restrict live, const uint mask_block, const uint mask_columns
#define OUTPUT_FROM_PARAMS                                                \
    {out + out_offset, out_batch, out_row, rows, columns, alpha, beta,    \
     c, c_offset, c_batch, c_row, c_column, {live, mask_block, mask_columns}}

INLINE real scaled(const Output *out, const real sum, const long batch, const uint row, const uint column)
{
    const long at = out->c_offset + batch * out->c_batch + row * out->c_row + column * out->c_column;
    return out->c ? out->alpha * sum + out->beta * LOAD(out->c, at) : out->alpha * sum;
}

// `partner` is the sum from the second half of the columns, which only a gated epilogue reads.
INLINE void store_result(const Output *out, const real sum, const real partner,
                         const long batch, const uint row, const uint column EPILOGUE_PARAMS)
{
    if (row >= out->rows || column >= out->columns)
        return;
    real value = 0;
    if (is_live(&out->mask, row, column)) {
        const real z = scaled(out, sum, batch, row, column);
        const real z2 = GATED ? scaled(out, partner, batch, row, column + out->columns) : z;
        value = epilogue(z, z2, batch, row, column, 1 EPILOGUE_ARGS);
    }
    STORE(out->values, batch * out->batch_stride + row * out->row_stride + column, value);
}
