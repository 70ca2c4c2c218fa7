// Packing: copying a block of an operand, whatever its strides, into the order that the register tile reads.

// It is a constant wherever it is passed, so only the operand's own types are compiled in.
typedef enum { A, B } Operand;

// Strides count elements, whichever their type.
typedef struct {
    const __global void *buffer;
    long first, row, column;
} Source;

#if DOT
#define TILE_COLUMNS WIDTH
#else
#define TILE_COLUMNS TILE_N
#endif

// A packed block is cut into tiles of TILE_COLUMNS columns, `tile` apart, whose rows are `row` apart.
// With tile == TILE_COLUMNS, that is plain row-major order.
typedef struct {
    __global void *first;
    long row, tile;
} Packed;

INLINE int rows_packed_together(Operand operand) { return operand == B ? STEP_K : 1; }
INLINE int stored_bytes(Operand operand) { return operand == A ? sizeof(a_stored) : sizeof(b_stored); }

INLINE vec load_source(Operand operand, Source from, long at, long stride, long count)
{
    return operand == A ? load_some((const __global a_stored *)from.buffer + at, stride, count)
                        : load_some((const __global b_stored *)from.buffer + at, stride, count);
}

INLINE void prefetch_source(Operand operand, Source from, long at)
{
    prefetch_l2((const __global uchar *)from.buffer + at * stored_bytes(operand));
}

// Stores one vector of each of the rows that are packed together.
INLINE void store_packed(Operand operand, const vec *values, Packed to, long row, ulong column)
{
    const long at = row * to.row + column / TILE_COLUMNS * to.tile;
    column %= TILE_COLUMNS;
    if (operand == A) {
        store_all(values[0], (__global a_packed *)to.first + at + column);
        return;
    }
    __global b_packed *tile_row = (__global b_packed *)to.first + at;
#if PAIRS
    *(__global unaligned_words *)(tile_row + 2 * column) = as_words(values[0]) >> 16 | as_words(values[1]);
#else
    store_all(values[0], tile_row + column);
#endif
}

// Packs `count` elements from `at`, and as many from the row below if rows go in pairs and there is one.
INLINE void pack_vector(Operand operand, Source from, long at, long stride, long count, bool is_last_row,
                        Packed to, long row, long column)
{
    vec values[2] = {load_source(operand, from, at, stride, count), 0};
    if (rows_packed_together(operand) == 2 && !is_last_row)
        values[1] = load_source(operand, from, at + from.row, stride, count);
    store_packed(operand, values, to, row, column);
}

// A block's rows are too short and too far apart for the processor's own prefetcher.
#define PACK_ROWS_AHEAD 8

// Packs all but the corner that is done already.
INLINE void pack_by_rows(Operand operand, Source from, long rows, long columns, long done_rows,
                         long done_columns, Packed to)
{
    const long whole = from.column == 1 ? columns - columns % TILE_COLUMNS : 0;
    ROLLED for (long row = done_columns < columns ? 0 : done_rows; row < rows;
                row += rows_packed_together(operand)) {
        const long first = from.first + row * from.row;
        const bool is_last = row + 1 == rows;
        long column = row < done_rows ? done_columns : 0;
        ROLLED for (; column < whole; column += TILE_COLUMNS) {
            UNROLLED for (int i = 0; i < rows_packed_together(operand); i++)
                UNROLLED for (int j = 0; j < TILE_COLUMNS; j += LINE_BYTES / stored_bytes(operand))
                    prefetch_source(operand, from, first + (PACK_ROWS_AHEAD + i) * from.row + column + j);
            UNROLLED for (int j = 0; j < TILE_COLUMNS; j += WIDTH)
                pack_vector(operand, from, first + column + j, 1, WIDTH, is_last, to, row, column + j);
        }
        ROLLED for (; column < columns; column += WIDTH)
            pack_vector(operand, from, first + column * from.column, from.column, columns - column, is_last,
                        to, row, column);
    }
}

// For a block whose columns are contiguous. It needs at least WIDTH rows, in whole pairs if they go in pairs,
// and a multiple of WIDTH columns.
INLINE void pack_by_squares(Operand operand, Source from, long rows, long columns, Packed to)
{
    ROLLED for (long column = 0; column < columns; column += WIDTH) {
        ROLLED for (long next_row = 0; next_row < rows; next_row += WIDTH) {
            const long row = min(next_row, rows - WIDTH);  // the last square overlaps the one before
            long at = from.first + column * from.column + row;
            vec square[WIDTH];
            UNROLLED for (int j = 0; j < WIDTH; j++, at += from.column) {
                square[j] = load_source(operand, from, at, 1, WIDTH);
                prefetch_source(operand, from, at + WIDTH * from.column);
            }
            transpose(square);
            UNROLLED for (int i = 0; i < WIDTH; i++)
                if (i % rows_packed_together(operand) == 0)
                    store_packed(operand, square + i, to, row + i, column);
        }
    }
}

// Copies a block, padding each row with zeros to a whole number of vectors.
INLINE void pack(Operand operand, Source from, long rows, long columns, Packed to)
{
    const bool by_squares = from.row == 1 && from.column != 1 && rows >= WIDTH;
    const long square_rows = by_squares ? rows - rows % rows_packed_together(operand) : 0;
    const long square_columns = by_squares ? columns - columns % WIDTH : 0;
    pack_by_squares(operand, from, square_rows, square_columns, to);
    pack_by_rows(operand, from, rows, columns, square_rows, square_columns, to);
}

OUTLINE void pack_a(Source from, long rows, long columns, Packed to)
{
    pack(A, from, rows, columns, to);
}

#if A_BFLOAT || B_BFLOAT
OUTLINE void pack_b(Source from, long rows, long columns, Packed to)
{
    pack(B, from, rows, columns, to);
}
#else
#define pack_b pack_a
#endif

// Packs a whole resident operand, once. Each work-item takes `item_rows` rows of one matrix of the batch.
// The `column` of `to_strides` is the distance between tiles.
KERNEL void pack_whole(const __global uchar *buffer, Strides strides, __global uchar *copy,
                       Strides to_strides, long is_b, long rows, long columns, long item_rows)
{
    const Range mine = take(get_global_id(0) * item_rows, item_rows, rows);
    const long batch = get_global_id(1), at = offset_of(to_strides, batch, mine.begin, 0);
    const Source from = {buffer, offset_of(strides, batch, mine.begin, 0), strides.row, strides.column};
    if (is_b)
        pack_b(from, size(mine), columns,
               (Packed){(__global b_packed *)copy + at, TILE_N, to_strides.column});
    else
        pack_a(from, size(mine), columns,
               (Packed){(__global a_packed *)copy + at, to_strides.row, TILE_COLUMNS});
}
