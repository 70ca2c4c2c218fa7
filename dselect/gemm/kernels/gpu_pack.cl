// Copies an operand into the one layout that gpu_gemm.cl reads:
//
//     packed[batch][line / block][k][line % block]
//
// where a line is a row of a or a column of b. Each k-tile is then one aligned, contiguous run, padded
// with zeros. Strides, transposes, 16-bit types, ragged edges and masked elements all end here, so the hot
// loop knows none of them. The extra pass runs at the speed of device memory.

// A group copies a PATCH x PATCH square, so it reads whole cache lines along either axis.
__kernel __attribute__((reqd_work_group_size(PACK_THREADS, 1, 1)))
void pack(__global const storage *restrict operand, const long offset,
          const long batch_stride, const long line_stride, const long k_stride,
          const uint lines, const uint depth,
          __global const uchar *restrict live, const uint mask_block, const uint mask_columns,
          const uint gated,
          __global real *restrict packed, const uint block, const uint padded_lines, const uint padded_depth)
{
    const Mask mask = {live, mask_block, mask_columns};
    const uint group = get_group_id(0), thread = get_local_id(0);
    const uint across = (padded_lines + PATCH - 1) / PATCH, down = (padded_depth + PATCH - 1) / PATCH;
    const long batch = group / across / down;
    const uint first_k = group / across % down * PATCH;
    const uint line = group % across * PATCH + thread % PATCH;
    if (line >= padded_lines)
        return;

    // A gated epilogue combines columns j and j + n / 2. Side by side, they fall to the same thread.
    const uint source_line = gated ? line / 2 + line % 2 * (lines / 2) : line;
    const long from = offset + batch * batch_stride + source_line * line_stride;
    const long to = (batch * padded_lines + line / block * block) * padded_depth + line % block;

    const uint end_k = min(first_k + PATCH, padded_depth);
    for (uint k = first_k + thread / PATCH; k < end_k; k += PACK_THREADS / PATCH) {
        const bool wanted = line < lines && k < depth && is_live(&mask, line, k);
        packed[to + (long)k * block] = wanted ? LOAD(operand, from + k * k_stride) : 0;
    }
}
