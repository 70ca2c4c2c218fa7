// A tile of queries on a processor: which keys it sees, and how its arrays are read and written.
// cpu_attention.cl says how the kernel works.

#define TILE_QUERIES (TILE_VECTORS * WIDTH)
#define EACH_VECTOR(j, tile) ROLLED for (int j = 0; j * WIDTH < (tile)->count; j++)

typedef vec Row[TILE_VECTORS];  // one number for each query of a tile

typedef struct {
    const __global long *head;
    int first, count;  // of its queries
    int limit;         // keys from here on are hidden from all of them

    // The rows of the mask that they lie in. Only blocks narrower than a vector make several.
    const __global uchar *live;
    int mask_rows;
} Tile;

// ---- Which keys a tile sees ----

INLINE bool is_live(const Problem *problem, const Tile *tile, int column)
{
    ROLLED for (int row = 0; row < tile->mask_rows; row++)
        if (tile->live[row * problem->mask.row + column * problem->mask.column])
            return true;
    return false;
}

// The first run of up to BLOCK_KEYS keys from `begin` on that any of its queries sees. It may be empty.
OUTLINE void find_keys(Range *keys, const Problem *problem, const Tile *tile, int begin)
{
    int end = tile->limit;
    if (tile->live) {
        const int block = problem->mask_block;
        int column = begin / block;
        ROLLED while (begin < end && !is_live(problem, tile, column))
            begin = ++column * block;
        const int furthest = min(end, begin + BLOCK_KEYS);
        ROLLED for (end = begin; end < furthest && is_live(problem, tile, column);)
            end = min(++column * block, furthest);
    }
    keys->begin = begin;
    keys->end = max(begin, min(end, begin + BLOCK_KEYS));
}

INLINE bool hides_some(const Problem *problem, const Tile *tile, Range keys)
{
    return tile->mask_rows > 1 || (problem->causal && keys.end - 1 > tile->first);
}

// Sets `to[key][query]` to `value` wherever the query does not see the key.
OUTLINE void fill_hidden(const Problem *problem, const Tile *tile, Range keys, __global Row *to, real value)
{
    if (problem->causal) {
        Lanes lanes;
        UNROLLED for (int i = 0; i < WIDTH; i++)
            lanes.lane[i] = i;
        ROLLED for (int key = max(keys.begin, tile->first + 1); key < keys.end; key++)
            UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
                __global vec *at = &to[key - keys.begin][j];
                *at = lanes.all + j * WIDTH < (real)(key - tile->first) ? value : *at;
            }
    }
    if (tile->mask_rows < 2)
        return;
    const int block = problem->mask_block, first_edge = block - tile->first % block;
    ROLLED for (int key = keys.begin, column = key / block; key < keys.end; column++) {
        union {
            Row vectors;
            real at[TILE_QUERIES];
        } live = {0};
        ROLLED for (int row = 0, query = 0; row < tile->mask_rows; row++) {
            const real is_set = tile->live[row * problem->mask.row + column * problem->mask.column];
            ROLLED for (; query < min(first_edge + row * block, tile->count); query++)
                live.at[query] = is_set;
        }
        ROLLED for (; key < min((column + 1) * block, keys.end); key++)
            UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
                __global vec *at = &to[key - keys.begin][j];
                *at = live.vectors[j] == 0 ? value : *at;
            }
    }
}

// ---- Loads and stores ----

// Some rows of one head of an array.
typedef struct {
    const __global uchar *first;
    long row_bytes, column;
    int item_bytes, rows, columns;
} Slice;

#define ITEM_BYTES(format) ((format) == REALS ? (int)sizeof(real) : 2)

INLINE void cut(Slice *slice, int item_bytes, const __global void *array, const Matrix *matrix, long head,
                int first, int rows, int columns)
{
    const long at = matrix->offset + head + first * matrix->row;
    slice->first = (const __global uchar *)array + at * item_bytes;
    slice->row_bytes = matrix->row * item_bytes;
    slice->column = matrix->column;
    slice->item_bytes = item_bytes, slice->rows = rows, slice->columns = columns;
}

INLINE vec load_from(const Slice *slice, const int format, int row, int column)
{
    const __global uchar *first = slice->first + row * slice->row_bytes;
    const long at = column * slice->column, count = slice->columns - column;
    if (format == FLOAT16)
        return load_some((const __global half *)first + at, slice->column, count);
    if (format == BFLOAT16)
        return load_some((const __global bfloat *)first + at, slice->column, count);
    return load_some((const __global real *)first + at, slice->column, count);
}

// Lanes past the last query repeat it.
OUTLINE void load_queries(const Slice *q, real scale, __global Row *to)
{
    ROLLED for (int j = 0; j * WIDTH < q->rows; j++)
        ROLLED for (int d = 0; d < q->columns; d += WIDTH) {
            vec square[WIDTH];
            ROLLED for (int i = 0; i < WIDTH; i++)
                square[i] = load_from(q, Q_FORMAT, min(j * WIDTH + i, q->rows - 1), d);
            transpose(square);
            UNROLLED for (int i = 0; i < WIDTH; i++)
                to[d + i][j] = square[i] * scale;
        }
}

#if OUT_FORMAT == FLOAT16
typedef half result;
#else
typedef real result;
#endif

// A query that saw no key has no weights, and gets zeros.
OUTLINE void store_output(const __global Row *sums, const vec *totals, const Slice *out)
{
    const Slice to = *out;
    ROLLED for (int j = 0; j * WIDTH < to.rows; j++) {
        const vec total = totals[j], inverse = 1 / total;
        ROLLED for (int d = 0; d < to.columns; d += WIDTH) {
            vec square[WIDTH];
            UNROLLED for (int i = 0; i < WIDTH; i++)
                square[i] = total == 0 ? 0 : sums[d + i][j] * inverse;
            transpose(square);
            ROLLED for (int i = 0; i < min(WIDTH, to.rows - j * WIDTH); i++) {
                __global result *row = (__global result *)(to.first + (j * WIDTH + i) * to.row_bytes);
                store_some(square[i], row + d, to.columns - d);
            }
        }
    }
}

// Rows of k or v as reals.
typedef struct {
    const __global real *first;
    long row, column;
} Reals;

// Rows that lie a multiple of this apart fall on so few sets of the L1 cache that they evict each other.
#define CONFLICTING_BYTES 1024

// They are read in place if they can be, and otherwise from `copies`.
INLINE void read_reals(Reals *reals, const Slice *slice, const int format, __global real *copies)
{
    if (format == REALS && (slice->row_bytes % CONFLICTING_BYTES || slice->column != 1)) {
        reals->first = (const __global real *)slice->first;
        reals->row = slice->row_bytes / (long)sizeof(real), reals->column = slice->column;
        return;
    }
    const Slice from = *slice;
    const int row = ((from.columns + WIDTH - 1) / WIDTH | 1) * WIDTH;
    ROLLED for (int i = 0; i < from.rows; i++)
        ROLLED for (int d = 0; d < from.columns; d += WIDTH)
            store_all(load_from(&from, format, i, d), copies + (long)i * row + d);
    reals->first = copies;
    reals->row = row, reals->column = 1;
}

// ---- Prefetching ----
// A tile with few keys would spend a fifth of its time waiting for memory. So each step of a product fetches
// one cache line of the slices that come next, going down their rows and then across.

#define MOST_SLICES_AHEAD 5

typedef struct {
    Slice slices[MOST_SLICES_AHEAD];
    int count;
    int slice, row, byte;  // what is next
} Lookahead;

// Where the next `lines` prefetches start, and how far apart they lie.
INLINE size_t take_lines(Lookahead *ahead, int lines, long *stride)
{
    *stride = 0;
    if (ahead->slice == ahead->count)
        return (size_t)ahead->slices[0].first;
    const Slice *slice = &ahead->slices[ahead->slice];
    const size_t first = (size_t)slice->first + ahead->row * slice->row_bytes + ahead->byte;
    *stride = slice->row_bytes;
    if ((ahead->row += lines) >= slice->rows) {
        ahead->row = 0;
        const int span = (size_t)slice->first % LINE_BYTES + slice->columns * slice->item_bytes;
        if ((ahead->byte += LINE_BYTES) >= span)
            ahead->byte = 0, ahead->slice++;
    }
    return first;
}
