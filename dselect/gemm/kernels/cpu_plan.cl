// What the launcher tells the kernel. Shapes, strides and block sizes are data, so they never cause a build.

#define SIDES (1 + GATED)  // a gated epilogue needs the same columns from both halves of the product

// Where a batch of matrices lies in its buffer, in elements.
typedef struct {
    long offset, batch, row, column;
} Strides;

INLINE long offset_of(Strides strides, long batch, long row, long column)
{
    return strides.offset + batch * strides.batch + row * strides.row + column * strides.column;
}

// Keep this in step with Fields in device/cpu_plan.py.
typedef struct {
    Strides a, b, c, out;
    long m, n, k;     // of the product that is computed; with a gated epilogue, n is the width of one half
    long transposed;  // a and b are the user's b.T and a.T, so the sums are those of out.T

    long block_m, block_n;  // a block of the result
    long unit_m, unit_k;    // a unit of work: so many of a block's rows, and so much of k
    long block_k, panel_n;  // the piece of b that a unit keeps in cache at a time
    long blocks_m, blocks_n, split_m, split_k, units;
    long grain;  // units that a worker takes at a time

    long sums_are_result;  // nothing is left to do to a finished sum, so it can go from register to `out`
    long stores_last;      // a unit's sums are stored when all are finished, not strip by strip
    long pack_a;           // a cannot be read in place
    long b_tile;           // for a b that is already packed, the distance between its tiles; otherwise 0

    long mask_block, out_mask_columns, a_mask_columns;

    // The scratch buffer, in reals. A worker's share starts with packed b, and has the rest at these offsets.
    long shared_reals, worker_reals, unit_reals, strip_at, packed_a_at, sums_at;
    long packed_row, sums_row;  // row strides
} Plan;

typedef struct {
    long begin, end;
} Range;

INLINE long size(Range range) { return range.end - range.begin; }

// `length` items from `begin`, or as many as there are before `end`.
INLINE Range take(long begin, long length, long end) { return (Range){begin, min(begin + length, end)}; }

// One flag to a square block. Without flags, everything is one live block.
typedef struct {
    const __global uchar *flags;
    long columns, block;
} Mask;

// Rows and columns number under 2^31, and a division of 32 bits is the quicker.
INLINE long block_of(Mask mask, long index) { return (uint)index / (uint)mask.block; }

INLINE const __global uchar *flag_at(Mask mask, long row, long column)
{
    return mask.flags + block_of(mask, row) * mask.columns + block_of(mask, column);
}

// As take(), but stopping at the edge of a block.
INLINE Range take_within_block(Mask mask, long begin, long length, long end)
{
    return take(begin, length, mask.flags ? min(end, (block_of(mask, begin) + 1) * mask.block) : end);
}

// Whether a live block touches these rows and columns.
INLINE bool any_live(Mask mask, Range rows, Range columns)
{
    if (!mask.flags)
        return true;
    const long first_column = block_of(mask, columns.begin);
    ROLLED for (long i = block_of(mask, rows.begin); i * mask.block < rows.end; i++)
        ROLLED for (long j = first_column; j * mask.block < columns.end; j++)
            if (mask.flags[i * mask.columns + j])
                return true;
    return false;
}

typedef struct {
    const __global a_stored *a;
    const __global b_stored *b;
    Mask a_mask, out_mask;
    __global real *scratch;  // this worker's share
    long4 packed_piece;      // which piece of b lies there: see prepare_b
} Operands;

// A block of the result, or some of its rows, or one part of its k.
typedef struct {
    long batch;
    Range rows, columns, depth;
    Range block_rows;
    __global real *sums;
} Unit;

// The scratch buffer holds a cache line of counters; with a split k, every unit's sums; and then each
// worker's share.
INLINE __global real *own_scratch(const Plan *plan, __global real *scratch)
{
    return scratch + plan->shared_reals + get_global_id(0) * plan->worker_reals;
}

// The units lie in one queue for each worker, so that a core's next unit usually needs the panel of b that
// it already has, or the one that it has prefetched. A worker whose queue is empty helps with the others.
#define MOST_QUEUES (LINE(uint) - 1)

// Takes the next units, if there are any. `emptied` counts the queues that this worker has found empty.
INLINE bool draw_units(const Plan *plan, __global real *scratch, uint *emptied, Range *units)
{
    volatile __global uint *drawn = (volatile __global uint *)scratch, *finished = drawn + MOST_QUEUES;
    const uint workers = get_global_size(0), queues = min(workers, (uint)MOST_QUEUES);
    for (; *emptied < queues; ++*emptied) {
        const uint queue = (get_global_id(0) + *emptied) % queues;
        const long first = plan->units * queue / queues, end = plan->units * (queue + 1) / queues;
        *units = take(first + atomic_inc(drawn + queue) * plan->grain, plan->grain, end);
        if (units->begin < end)
            return true;
    }
    if (atomic_inc(finished) == workers - 1)  // the last to leave clears the counters for the next launch
        ROLLED for (int i = 0; i <= MOST_QUEUES; i++)
            atomic_xchg(drawn + i, 0);
    return false;
}
