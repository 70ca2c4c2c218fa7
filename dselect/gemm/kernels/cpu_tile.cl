// The register tile: TILE_M x TILE_N sums, kept in vector registers along a stretch of k.

#if STREAM || DOT
typedef stored b_element;
#define load_b load_all
#else
typedef real b_element;
#define load_b load_reals
#endif

typedef struct {
    const __global packed *a;  // rows are contiguous along k
    long a_row, rows;          // rows past `rows` repeat the last, and are not stored
    const __global b_element *b;
    long b_stride;  // between rows of b, or in the dot form between its columns
    long columns, depth, look_ahead;

    // The row of a_mask, from the block that holds the first k, or null. Dead stretches of k are skipped.
    const __global uchar *live;
    long first_block_depth, mask_block;

    const __global real *earlier;  // sums to add to, or null
    __global real *sums;
    long sums_row;
} Tile;

// Runs the statement that follows for each `stretch` of k that is live.
#define FOR_LIVE(stretch, tile)                                                                     \
    for (Range stretch = take(0, tile->first_block_depth, tile->depth); stretch.begin < tile->depth; \
         stretch = take(stretch.end, tile->mask_block, tile->depth))                                \
        if (!live || *live++)

#define FOR_ROWS(i) UNROLLED for (int i = 0; i < TILE_M; i++)

#if !DOT

// Outer products: each k multiplies a broadcast element of each row of a by a row of vectors of b.

#define VECTORS (TILE_N / WIDTH)
#define FOR_VECTORS(j) UNROLLED for (int j = 0; j < VECTORS; j++)

INLINE void add_outer_product(vec sums[TILE_M][VECTORS], const __global real **a, long k,
                              const __global b_element *b, long look_ahead)
{
    vec b_row[VECTORS];
    FOR_VECTORS(j) b_row[j] = load_b(b + j * WIDTH);
#if STREAM
    UNROLLED for (int j = 0; j < TILE_N; j += LINE(stored))
        prefetch_l2(b + look_ahead + j);
#endif
    FOR_ROWS(i) {
        vec a_element = (vec)a[i][k];
        // Not fma(): some drivers call a library for it, while all contract this to one instruction.
        FOR_VECTORS(j) sums[i][j] += a_element * b_row[j];
    }
}

OUTLINE void multiply_tile(const Tile *tile)
{
    const __global real *a[TILE_M];
    vec sums[TILE_M][VECTORS];
    FOR_ROWS(i) {
        a[i] = tile->a + min((long)i, tile->rows - 1) * tile->a_row;
        FOR_VECTORS(j) sums[i][j] = 0;
    }
    const long b_stride = STREAM ? tile->b_stride : TILE_N, look_ahead = tile->look_ahead;

    const __global uchar *live = tile->live;
    FOR_LIVE(stretch, tile) {
        long k = stretch.begin;
        const __global b_element *b = tile->b + k * b_stride;
#if !STREAM
        ROLLED for (; k + LINE(real) <= stretch.end; k += LINE(real)) {
            FOR_ROWS(i) prefetch_l2(a[i] + look_ahead + k);
            _Pragma("unroll 2") for (int step = 0; step < LINE(real); step++, b += b_stride)
                add_outer_product(sums, a, k + step, b, look_ahead);
        }
#endif
        ROLLED for (; k < stretch.end; k++, b += b_stride)
            add_outer_product(sums, a, k, b, look_ahead);
    }

    // Adding earlier sums last, not starting from them, keeps rounding error low on a long k.
    const __global real *earlier = tile->earlier;
    __global real *to = tile->sums;
    const long rows = tile->rows, sums_row = tile->sums_row;
    if (earlier)
        FOR_ROWS(i) if (i < rows) FOR_VECTORS(j) sums[i][j] += load_reals(earlier + i * sums_row + j * WIDTH);
    FOR_ROWS(i) if (i < rows) FOR_VECTORS(j) store_reals(sums[i][j], to + i * sums_row + j * WIDTH);
}

#else

// Dot products: vectors run along k, so that a product narrower than a vector still fills the lanes.

#define FOR_COLUMNS(j) UNROLLED for (int j = 0; j < TILE_N; j++)

INLINE void add_dot_products(vec sums[TILE_M][TILE_N], const __global stored **a, const __global stored **b,
                             long k, long count)
{
    vec b_column[TILE_N];
    FOR_COLUMNS(j) b_column[j] = load_some(b[j] + k, 1, count);
    FOR_ROWS(i) {
        vec a_row = load_some(a[i] + k, 1, count);
        FOR_COLUMNS(j) sums[i][j] += a_row * b_column[j];
    }
}

OUTLINE void multiply_tile(const Tile *tile)
{
    const __global stored *a[TILE_M], *b[TILE_N];
    vec sums[TILE_M][TILE_N];
    FOR_ROWS(i) {
        a[i] = tile->a + min((long)i, tile->rows - 1) * tile->a_row;
        FOR_COLUMNS(j) sums[i][j] = 0;
    }
    FOR_COLUMNS(j) b[j] = tile->b + min((long)j, tile->columns - 1) * tile->b_stride;
    const long look_ahead = tile->look_ahead;

    const __global uchar *live = tile->live;
    FOR_LIVE(stretch, tile) {
        long k = stretch.begin;
        ROLLED for (; k + WIDTH <= stretch.end; k += WIDTH) {
            FOR_ROWS(i) prefetch_l2(a[i] + look_ahead + k);
            add_dot_products(sums, a, b, k, WIDTH);
        }
        if (k < stretch.end)
            add_dot_products(sums, a, b, k, stretch.end - k);
    }

    real totals[TILE_M][TILE_N];
    FOR_ROWS(i) FOR_COLUMNS(j) totals[i][j] = sum_lanes(sums[i][j]);
    ROLLED for (int i = 0; i < tile->rows; i++) {
        long at = i * tile->sums_row;
        FOR_COLUMNS(j) tile->sums[at + j] = totals[i][j] + (tile->earlier ? tile->earlier[at + j] : 0);
    }
}

#endif
