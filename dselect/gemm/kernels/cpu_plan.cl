// What the launcher tells the kernel. Shapes, strides and block sizes are data, so they never cause a build.
// Keep the fields in step with Plan in device/cpu_plan.py.

// Where a batch of matrices lies in its buffer, in elements.
typedef struct {
    long offset, batch, row, column;
} Strides;

typedef struct {
    Strides a, b, c, out;
    long m, n, k;  // of the product that is computed; with a gated epilogue, n is the width of one half
    long transposed;  // a and b are the user's b.T and a.T, so the sums are those of out.T

    long block_m, block_n, unit_k;  // one unit of work
    long block_k, panel_n;          // the piece of b that a unit keeps in cache at a time
    long blocks_m, blocks_n, split_k, units;
    long grain;  // units that a worker takes at a time

    long pack_a;      // whether a has to be copied into rows of `packed`
    long b_tile;      // for a b that is already in tiles, the distance between them; otherwise 0
    long look_ahead;  // how far ahead of its reads the register tile prefetches, in elements

    long mask_block, out_mask_columns, a_mask_columns;

    // The scratch buffer, in reals. The `_at` offsets count from the start of one worker's share.
    long shared_reals, worker_reals, packed_a_at, packed_b_at, strip_at, sums_at;
    long packed_row, sums_row;  // row strides
} Plan;

typedef struct {
    long begin, end;
} Range;

INLINE long size(Range range) { return range.end - range.begin; }

// `length` items from `begin`, or as many as there are before `end`.
INLINE Range take(long begin, long length, long end) { return (Range){begin, min(begin + length, end)}; }

// As take(), but stopping at the edge of a mask block if there is a mask.
INLINE Range take_within_block(long begin, long length, long end, long mask_block)
{
    return take(begin, mask_block ? min(length, mask_block - begin % mask_block) : length, end);
}

// Whether a mask has a true block that touches these rows and columns. A missing mask is all true.
INLINE bool any_live(const __global uchar *mask, long mask_columns, long mask_block, Range rows, Range columns)
{
    if (!mask)
        return true;
    long first_column = columns.begin / mask_block;
    ROLLED for (long i = rows.begin / mask_block; i * mask_block < rows.end; i++)
        ROLLED for (long j = first_column; j * mask_block < columns.end; j++)
            if (mask[i * mask_columns + j])
                return true;
    return false;
}
