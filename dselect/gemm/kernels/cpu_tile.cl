// The register tile: TILE_M x TILE_N sums, kept in vector registers along a stretch of k.

typedef struct {
    Rows a;
    const __global b_packed *b;
    long b_stride;       // between rows of b, or in the dot form between its columns
    long rows, columns;  // how much of the tile lies inside the product
    long depth;
    long look_ahead;  // where to prefetch, in elements from what is being read: of b if streaming, else of a
    bool prefetches_a;  // with wide vectors, every tile does
    Upcoming next_b;

    const __global uchar *live;  // the tile's row of a_mask, from the block that holds its first k; or null
    long first_block_depth, mask_block;

    const __global real *earlier;  // sums to add to, or null
    __global real *sums;
    long earlier_row, sums_row;

    const __global uchar *destination;  // where the tile will end up, to be prefetched
    long destination_row_bytes;
} Tile;

// Runs the statement that follows for each `stretch` of k that a_mask leaves alive.
#define FOR_LIVE(stretch, tile)                                                                      \
    const __global uchar *live = tile->live;                                                         \
    for (Range stretch = take(0, tile->first_block_depth, tile->depth); stretch.begin < tile->depth; \
         stretch = take(stretch.end, tile->mask_block, tile->depth))                                 \
        if (!live || *live++)

// `height` and `width` are constants wherever these are used, so the sums never leave their registers.
#define EACH_ROW(i) UNROLLED for (int i = 0; i < TILE_M; i++) if (i < height)
#define EACH_COLUMN(j) UNROLLED for (int j = 0; j < TILE_WIDTH; j++) if (j < width)

// Rows past the product's edge repeat the last one, and are not stored.
INLINE const __global a_packed *row_of_a(const Tile *tile, long i)
{
    return tile->a.first + min(i, tile->rows - 1) * tile->a.row;
}

#if !DOT

// Outer products: at each k, a broadcast element from each row of a times a row of vectors from b.

#define COLUMNS_PER_REGISTER WIDTH
#define TILE_WIDTH (TILE_N / WIDTH)

// With few multiply-adds to a step, the loop's own instructions hold up a core that issues four a cycle.
#if TILE_M * TILE_WIDTH <= 12
#define STEPS_UNROLLED UNROLLED
#else
#define STEPS_UNROLLED ROLLED
#endif

// Vector j of a row of b. `row` is where that row starts, or would if rows did not go in pairs.
INLINE vec vector_of_b(const __global b_packed *row, int j, bool is_odd)
{
#if PAIRS
    // Volatile, so that a pair is loaded for each of its rows: no register is free to keep it in.
    const words pairs = *(const volatile __global unaligned_words *)(row - is_odd * TILE_N + 2 * j * WIDTH);
    return as_floats(is_odd ? pairs & 0xffff0000 : pairs << 16);
#else
    return load_all(row + j * WIDTH);
#endif
}

INLINE void add_outer_product(vec sums[TILE_M][TILE_WIDTH], const __global a_packed **a, long k, bool is_odd,
                              const __global b_packed *b, int height, int width)
{
    vec b_row[TILE_WIDTH];
    EACH_COLUMN(j) b_row[j] = vector_of_b(b, j, is_odd);
    EACH_ROW(i) {
        vec a_element = (vec)load_one(a[i] + k);
        // Not fma(): some drivers call a library for that, while all contract this to one instruction.
        EACH_COLUMN(j) sums[i][j] += a_element * b_row[j];
    }
}

// Adds STEP_K outer products.
INLINE void add_step(vec sums[TILE_M][TILE_WIDTH], const __global a_packed **a, long k,
                     const __global b_packed *b, int height, int width)
{
#if BFLOAT_DOT
    words b_pairs[TILE_WIDTH];
    EACH_COLUMN(j) b_pairs[j] = ((const __global unaligned_words *)b)[j];
    EACH_ROW(i) {
        const words a_pair = *(const __global unaligned_word *)(a[i] + k);
        EACH_COLUMN(j) __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums[i][j]) : "v"(a_pair), "v"(b_pairs[j]));
    }
#else
    UNROLLED for (int row = 0; row < STEP_K; row++)
        add_outer_product(sums, a, k + row, row, b + row * TILE_N, height, width);
#endif
}

INLINE void prefetch_bytes(const __global void *first, int count)
{
    UNROLLED for (int j = 0; j < count; j += LINE_BYTES)
        prefetch_l2((const __global uchar *)first + j);
}

INLINE void multiply_corner(const Tile *tile, int height, int width)
{
    const __global a_packed *a[TILE_M];
    vec sums[TILE_M][TILE_WIDTH];
    EACH_ROW(i) {
        a[i] = row_of_a(tile, i);
        EACH_COLUMN(j) sums[i][j] = 0;
    }
    const long b_stride = STREAM ? tile->b_stride : TILE_N, look_ahead = tile->look_ahead;

    // Prefetches are spread along the loop. A burst would take all of the core's slots for missed cache
    // lines, and hold up the reads of b.
    long rows_prefetched = 0;
    Upcoming next_b = tile->next_b;
    FOR_LIVE(stretch, tile) {
        long k = stretch.begin;
        const __global b_packed *b = tile->b + k * b_stride;
        if (k % STEP_K) {
            add_outer_product(sums, a, k++, true, b, height, width);
            b += b_stride;
        }
#if !STREAM
        ROLLED while (k + LINE(a_packed) <= stretch.end) {
            // Where rows of a lie a multiple of 4 KiB apart, the next strip would evict this one from L1. So
            // with narrow vectors, just one tile prefetches it, and a line behind.
            if (!NARROW_VECTORS || tile->prefetches_a)
                EACH_ROW(i) prefetch_l2(a[i] + look_ahead + k - NARROW_VECTORS * LINE(a_packed));
            if (rows_prefetched < tile->rows) {
                prefetch_bytes(tile->destination + rows_prefetched * tile->destination_row_bytes,
                               TILE_N * sizeof(real));
                if (tile->earlier)
                    prefetch_bytes(tile->earlier + rows_prefetched * tile->earlier_row, TILE_N * sizeof(real));
                rows_prefetched++;
            }
            ROLLED for (int i = 0; i < LINE(a_packed); i += STEPS_A_PREFETCH * STEP_K) {
                ROLLED for (int row = 0; row < next_b.rows; row++, next_b.first += next_b.row_bytes)
                    prefetch_bytes(next_b.first, TILE_N * sizeof(b_packed));
                STEPS_UNROLLED for (int step = 0; step < STEPS_A_PREFETCH; step++) {
                    add_step(sums, a, k, b, height, width);
                    k += STEP_K, b += STEP_K * b_stride;
                }
            }
        }
#endif
        ROLLED for (; k + STEP_K <= stretch.end; k += STEP_K, b += STEP_K * b_stride) {
#if STREAM
            prefetch_l2(b + look_ahead);
#endif
            add_step(sums, a, k, b, height, width);
        }
        if (PAIRS && k < stretch.end)
            add_outer_product(sums, a, k, false, b, height, width);
    }

    // Adding the earlier sums last, not starting from them, keeps rounding error low on a long k.
    const __global real *earlier = tile->earlier;
    __global real *to = tile->sums;
    const long rows = tile->rows, earlier_row = tile->earlier_row, sums_row = tile->sums_row;
    if (earlier) {
        EACH_ROW(i) if (i < rows) {
            EACH_COLUMN(j) sums[i][j] += load_all(earlier + i * earlier_row + j * WIDTH);
        }
    }
    EACH_ROW(i) if (i < rows) {
        EACH_COLUMN(j) store_all(sums[i][j], to + i * sums_row + j * WIDTH);
    }
}

#else

// Dot products: vectors run along k, so a product that is narrower than a vector still fills the lanes.

#define COLUMNS_PER_REGISTER 1
#define TILE_WIDTH TILE_N

INLINE void add_dot_products(vec sums[TILE_M][TILE_N], const __global a_stored **a,
                             const __global b_stored **b, long k, long count, int height, int width)
{
    vec b_column[TILE_N];
    EACH_COLUMN(j) b_column[j] = load_some(b[j] + k, 1, count);
    EACH_ROW(i) {
        vec a_row = load_some(a[i] + k, 1, count);
        EACH_COLUMN(j) sums[i][j] += a_row * b_column[j];
    }
}

INLINE void multiply_corner(const Tile *tile, int height, int width)
{
    const __global a_stored *a[TILE_M];
    const __global b_stored *b[TILE_N];
    vec sums[TILE_M][TILE_N];
    EACH_ROW(i) {
        a[i] = row_of_a(tile, i);
        EACH_COLUMN(j) sums[i][j] = 0;
    }
    EACH_COLUMN(j) b[j] = tile->b + min((long)j, tile->columns - 1) * tile->b_stride;
    const long look_ahead = tile->look_ahead;

    FOR_LIVE(stretch, tile) {
        long k = stretch.begin;
        ROLLED for (; k + WIDTH <= stretch.end; k += WIDTH) {
#if TILE_N > 1  // with one column the loads run far enough ahead by themselves
            EACH_ROW(i) prefetch_l1(a[i] + look_ahead + k);
#endif
            add_dot_products(sums, a, b, k, WIDTH, height, width);
        }
        if (k < stretch.end)
            add_dot_products(sums, a, b, k, stretch.end - k, height, width);
    }

    const __global real *earlier = tile->earlier;
    __global real *to = tile->sums;
    const long rows = tile->rows, earlier_row = tile->earlier_row, sums_row = tile->sums_row;
    EACH_ROW(i) if (i < rows) {
        EACH_COLUMN(j)
            to[i * sums_row + j] = sum_lanes(sums[i][j]) + (earlier ? earlier[i * earlier_row + j] : 0);
    }
}

#endif

#define LOW_TILE (TILE_M / 3)
#define MIDDLE_TILE (2 * TILE_M / 3)

// A tile at the edge of the product, or of a mask's block, does no more than it must.
OUTLINE void multiply_tile(const Tile *tile)
{
    if (tile->columns <= TILE_WIDTH / 2 * COLUMNS_PER_REGISTER)
        multiply_corner(tile, TILE_M, TILE_WIDTH / 2);
#if !DOT
    else if (tile->rows <= LOW_TILE)
        multiply_corner(tile, LOW_TILE, TILE_WIDTH);
    else if (tile->rows <= MIDDLE_TILE)
        multiply_corner(tile, MIDDLE_TILE, TILE_WIDTH);
#endif
    else
        multiply_corner(tile, TILE_M, TILE_WIDTH);
}
