// The GEMM kernel. A work-group computes one block of the product from packed operands (gpu_pack.cl),
// a k-tile at a time, in one of three ways: through two local buffers, through one, or through none.
//
// No struct is ever assigned or passed whole. Mesa 25.0 keeps such a struct in memory, and loses writes to it.

// The k-tiles that this group multiplies. Listing them lets it pass over the dead blocks of a mask.
typedef struct {
    __global const real *a, *b;
    __global const int *k_tiles;
    int count;
} Work;

#define A_TILE (BLOCK_K * BLOCK_M)
#define B_TILE (BLOCK_K * BLOCK_N)

// Given all the steps of a deep tile at once, ptxas reads them all ahead, into three times the registers.
#if UNROLL_LOOPS && STEPS > 16
#define UNROLL_STEPS _Pragma("unroll 8")
#else
#define UNROLL_STEPS UNROLL
#endif

#if STAGES

// ---- From global memory to local memory, by way of registers ----

typedef VECTOR(COPY_WIDTH) Chunk;
#define A_CHUNKS (A_TILE / COPY_WIDTH)
#define B_CHUNKS (B_TILE / COPY_WIDTH)
#define SHARE(chunks) (((chunks) + THREADS - 1) / THREADS)

typedef struct { Chunk a[A_CHUNKS], b[B_CHUNKS]; } Buffer;
typedef struct { Chunk a[SHARE(A_CHUNKS)], b[SHARE(B_CHUNKS)]; } Prefetched;

// The threads take the chunks in turn. The test is free unless the last turn is a partial one.
#define FOR_MY_CHUNKS(i, chunks)                     \
    UNROLL for (int i = 0; i < SHARE(chunks); i++) \
        if ((i + 1) * THREADS <= (chunks) || i * THREADS + thread < (chunks))

// Past the end it gives the last k-tile again, which keeps the hot loop free of branches.
INLINE int k_tile_of(const Work *work, const int tile)
{
    return work->k_tiles[min(tile, work->count - 1)];
}

INLINE void fetch(Prefetched *prefetched, const Work *work, const long k_tile)
{
    const uint thread = get_local_id(0);
    __global const Chunk *a = (__global const Chunk *)(work->a + k_tile * A_TILE) + thread;
    __global const Chunk *b = (__global const Chunk *)(work->b + k_tile * B_TILE) + thread;
    FOR_MY_CHUNKS(i, A_CHUNKS) prefetched->a[i] = a[i * THREADS];
    FOR_MY_CHUNKS(i, B_CHUNKS) prefetched->b[i] = b[i * THREADS];
}

INLINE void stash(__local Buffer *buffer, const Prefetched *prefetched)
{
    const uint thread = get_local_id(0);
    FOR_MY_CHUNKS(i, A_CHUNKS) buffer->a[i * THREADS + thread] = prefetched->a[i];
    FOR_MY_CHUNKS(i, B_CHUNKS) buffer->b[i * THREADS + thread] = prefetched->b[i];
}

#define TILES_IN(buffer) (__local const real *)(buffer)->a, (__local const real *)(buffer)->b

#endif

#if STAGES == 2

// ---- The pipelined form ----
//
// While tile t is multiplied out of one buffer, tile t + 1 waits in the other, and tile t + 2 is on its way
// from global memory. While one step is multiplied, the next step's fragments are on their way too.

// Multiplies `fragments`, and replaces them with those of a step in `buffer`.
INLINE void multiply_and_read(Sums *sums, Fragments *fragments, __local const Buffer *buffer, const int step)
{
    Fragments next;
    read_fragments(&next, TILES_IN(buffer), step);
    multiply(sums, fragments);
    copy_fragments(fragments, &next);
}

// All steps of a tile but the last, whose fragments are left in `fragments`.
INLINE void start_tile(Sums *sums, Fragments *fragments, __local const Buffer *buffer)
{
    UNROLL_STEPS for (int step = 1; step < STEPS; step++)
        multiply_and_read(sums, fragments, buffer, step);
}

// The last step of a tile, which overlaps the first read of the next one.
INLINE void finish_tile(Sums *sums, Fragments *fragments, __local const Buffer *next_buffer)
{
    multiply_and_read(sums, fragments, next_buffer, 0);
}

// One tile of the hot loop. Its only barrier does two jobs: every thread has read all that it needs of
// `buffer`, which can be overwritten, and what was written to `other` a tile ago can be read.
INLINE void advance(Sums *sums, Fragments *fragments, Prefetched *prefetched,
                    __local Buffer *buffer, __local const Buffer *other, const Work *work, const int tile)
{
    const int k_tile = k_tile_of(work, tile + 3);  // Early, so that the fetch need not wait for it.
    start_tile(sums, fragments, buffer);
    barrier(CLK_LOCAL_MEM_FENCE);
    stash(buffer, prefetched);
    fetch(prefetched, work, k_tile);
    finish_tile(sums, fragments, other);
    interleave_instructions();
}

INLINE void accumulate(Sums *sums, const Work *work, __local Buffer *buffers)
{
    __local Buffer *ping = buffers, *pong = buffers + 1;
    Prefetched prefetched;
    Fragments fragments;

    fetch(&prefetched, work, k_tile_of(work, 0));
    stash(ping, &prefetched);
    fetch(&prefetched, work, k_tile_of(work, 1));
    stash(pong, &prefetched);
    fetch(&prefetched, work, k_tile_of(work, 2));
    barrier(CLK_LOCAL_MEM_FENCE);
    read_fragments(&fragments, TILES_IN(ping), 0);

    // Two tiles a turn, so that every local address is a constant offset.
    int tile = 0;
    _Pragma("unroll 1") for (; tile + 3 < work->count; tile += 2) {
        advance(sums, &fragments, &prefetched, ping, pong, work, tile);
        advance(sums, &fragments, &prefetched, pong, ping, work, tile + 1);
    }

    // The tail has two or three tiles (or the only one), and nothing more to fetch: two are in the
    // buffers, and the third moves in from registers once the first is done.
    _Pragma("unroll 1") for (; tile < work->count; tile++) {
        start_tile(sums, &fragments, buffers + tile % 2);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (tile + 2 < work->count)
            stash(buffers + tile % 2, &prefetched);
        finish_tile(sums, &fragments, buffers + (tile + 1) % 2);
    }
}

#else

INLINE void multiply_tiles(Sums *sums, Tile a, Tile b)
{
    UNROLL_STEPS for (int step = 0; step < STEPS; step++) {
        Fragments fragments;
        read_fragments(&fragments, a, b, step);
        multiply(sums, &fragments);
    }
}

#if STAGES == 1

// ---- The single-buffer form: half the local memory, for a second barrier ----

INLINE void accumulate(Sums *sums, const Work *work, __local Buffer *buffer)
{
    Prefetched prefetched;
    fetch(&prefetched, work, k_tile_of(work, 0));
    _Pragma("unroll 1") for (int tile = 0; tile < work->count; tile++) {
        stash(buffer, &prefetched);
        barrier(CLK_LOCAL_MEM_FENCE);
        fetch(&prefetched, work, k_tile_of(work, tile + 1));
        multiply_tiles(sums, TILES_IN(buffer));
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}

#else

// ---- The direct form: for devices whose local memory is no faster than their cache ----

INLINE void accumulate(Sums *sums, const Work *work)
{
    _Pragma("unroll 1") for (int tile = 0; tile < work->count; tile++) {
        const long k_tile = work->k_tiles[tile];
        multiply_tiles(sums, work->a + k_tile * A_TILE, work->b + k_tile * B_TILE);
    }
}

#endif
#endif

// ---- The kernel ----
//
// The groups cover batch x splits x blocks, and one launch runs those from `first_group` on. `schedule` starts
// with a pair for each block, or with one for all if `pair_stride` is zero: where in `schedule` the block's list
// of k-tiles begins, and how many there are. With several splits, each takes a part of that list and writes a
// matrix of its own, for gpu_reduce.cl to add up.
__kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) KERNEL_HINTS
void gemm(const uint first_group,
          __global const real *restrict a, const long a_offset, const long a_batch,
          __global const real *restrict b, const long b_offset, const long b_batch,
          const uint padded_depth, const uint splits,
          __global const int *restrict schedule, const uint pair_stride,
          OUTPUT_PARAMS EPILOGUE_PARAMS)
{
    const uint down = (rows + BLOCK_M - 1) / BLOCK_M;
    const uint across = (columns * SUMS_PER_RESULT + BLOCK_N - 1) / BLOCK_N;
    const uint group = first_group + get_group_id(0);
    const uint block = group % (down * across), matrix = group / (down * across);
    const uint batch = matrix / splits, split = matrix % splits;
    const uint block_row = block / across * BLOCK_M, block_column = block % across * BLOCK_N;

    __global const int *pair = schedule + block * pair_stride;
    const int listed = pair[1], share = (listed + splits - 1) / splits;
    const int skipped = min((int)split * share, listed);
    const Work work = {
        a + a_offset + batch * a_batch + (long)block_row * padded_depth,
        b + b_offset + batch * b_batch + (long)block_column * padded_depth,
        schedule + pair[0] + skipped,
        min(share, listed - skipped),
    };

    DECLARE_SUMS(sums);
    clear(&sums);
#if STAGES
    __local Buffer buffers[STAGES];
    if (work.count > 0)
        accumulate(&sums, &work, buffers);
#else
    accumulate(&sums, &work);
#endif

    const Output output = OUTPUT_FROM_PARAMS;
    const uint row = block_row + first_row(), column = block_column + first_column();
    UNROLL for (int i = 0; i < TILE_M; i++)
        UNROLL for (int j = 0; j < TILE_N; j += SUMS_PER_RESULT)
            store_result(&output, SUM(sums, i, j), SUM(sums, i, j + GATED), matrix,
                         row + ROW_STEP(i), (column + COLUMN_STEP(j)) / SUMS_PER_RESULT EPILOGUE_ARGS);
}
