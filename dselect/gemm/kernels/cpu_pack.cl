// Packing: copying a block of an operand, whatever its strides, into the order that the register tile reads.

// The dot form converts halves as it multiplies, so that it can read them in place.
#if DOT
typedef stored packed;
#define store_packed store_all
#define TILE_COLUMNS WIDTH
#else
typedef real packed;
#define store_packed store_all
#define TILE_COLUMNS TILE_N
#endif

// A packed block is cut into tiles of TILE_COLUMNS columns, `tile` apart, whose rows are `row` apart.
// With tile == TILE_COLUMNS, that is plain row-major order.
typedef struct {
    __global packed *first;
    long row, tile;
} Packed;

INLINE __global packed *packed_at(Packed block, long row, ulong column)
{
    return block.first + row * block.row + column / TILE_COLUMNS * block.tile + column % TILE_COLUMNS;
}

// A block's rows are too short and too far apart for the processor's own prefetcher.
#define PACK_ROWS_AHEAD 8

INLINE void pack_by_rows(const __global stored *from, long row_stride, long column_stride, long rows,
                         long first_column, long columns, Packed to)
{
    long whole = column_stride == 1 ? columns - columns % TILE_COLUMNS : 0;
    ROLLED for (long row = 0; row < rows; row++, from += row_stride) {
        long column = first_column;
        ROLLED for (; column < whole; column += TILE_COLUMNS) {
            __global packed *tile_row = packed_at(to, row, column);
            UNROLLED for (int j = 0; j < TILE_COLUMNS; j += LINE(stored))
                prefetch_l2(from + PACK_ROWS_AHEAD * row_stride + column + j);
            UNROLLED for (int j = 0; j < TILE_COLUMNS; j += WIDTH)
                store_packed(load_all(from + column + j), tile_row + j);
        }
        ROLLED for (; column < columns; column += WIDTH) {
            vec value = load_some(from + column * column_stride, column_stride, columns - column);
            store_packed(value, packed_at(to, row, column));
        }
    }
}

// For a block whose columns are contiguous. It needs at least WIDTH rows and a multiple of WIDTH columns.
INLINE void pack_by_squares(const __global stored *from, long column_stride, long rows, long columns,
                            Packed to)
{
    ROLLED for (long column = 0; column < columns; column += WIDTH) {
        ROLLED for (long next_row = 0; next_row < rows; next_row += WIDTH) {
            long row = min(next_row, rows - WIDTH);  // the last square overlaps the one before
            const __global stored *line = from + column * column_stride + row;
            vec square[WIDTH];
            UNROLLED for (int j = 0; j < WIDTH; j++, line += column_stride) {
                square[j] = load_all(line);
                prefetch_l2(line + WIDTH * column_stride);
            }
            transpose(square);
            __global packed *corner = packed_at(to, row, column);
            UNROLLED for (int i = 0; i < WIDTH; i++)
                store_packed(square[i], corner + i * to.row);
        }
    }
}

// Copies a block, padding each row with zeros to a whole number of vectors.
OUTLINE void pack(const __global stored *from, long row_stride, long column_stride, long rows, long columns,
                  __global packed *to, long to_row, long to_tile)
{
    long squared = 0;
    if (row_stride == 1 && column_stride != 1 && rows >= WIDTH)
        squared = columns - columns % WIDTH;
    Packed block = {to, to_row, to_tile};
    pack_by_squares(from, column_stride, rows, squared, block);
    if (squared < columns)
        pack_by_rows(from, row_stride, column_stride, rows, squared, columns, block);
}

// Packs a whole resident operand, once. Each work-item takes `item_rows` rows of one matrix of the batch.
// The `column` of `to_strides` is the distance between tiles.
KERNEL void pack_whole(const __global stored *from, Strides strides, long rows, long columns, long item_rows,
                       __global packed *to, Strides to_strides)
{
    Range mine = take(get_global_id(0) * item_rows, item_rows, rows);
    long batch = get_global_id(1);
    from += strides.offset + batch * strides.batch + mine.begin * strides.row;
    to += to_strides.offset + batch * to_strides.batch + mine.begin * to_strides.row;
    pack(from, strides.row, strides.column, size(mine), columns, to, to_strides.row, to_strides.column);
}
