// Runs a prologue, or an epilogue that reduces, on each row of a batch of matrices. It follows the function's
// own source, which defines `fused_row` (fusion/row.cl).
//
// On a GPU a work-group of ROW_THREADS shares a row. On a CPU one work-item takes many, a vector at a time.

#if defined(__AVX512F__) && defined(__clang__)
__attribute__((min_vector_width(512)))  // see opencl/vectors.cl
#endif
__kernel __attribute__((reqd_work_group_size(ROW_THREADS, 1, 1), vec_type_hint(ep_vector)))
void rows(__global const EP_ELEMENT(SOURCE) *from, const long from_offset, const long from_batch,
          const long from_row, const long from_column,
          __global EP_ELEMENT(TARGET) *to, const long to_offset, const long to_batch, const long to_row,
          const long batches, const long m, const long length, const long rows_per_group FUSED_PARAMS)
{
    __local ep_real shared[ROW_THREADS];
    const long first = get_group_id(0) * rows_per_group, end = min(first + rows_per_group, batches * m);
    long batch = first / m, row = first % m;
    EP_ROLLED for (long i = first; i < end; i++) {
        fused_row(from + from_offset + batch * from_batch + row * from_row, from_column,
                  to + to_offset + batch * to_batch + row * to_row, length, batch, row, shared FUSED_ARGS);
        if (++row == m)
            row = 0, batch++;
    }
}
