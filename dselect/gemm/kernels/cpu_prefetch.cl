// Fetching the next panel of b into the L2 cache during the last strips of this one, whether it is packed
// already or will be. Otherwise a product with few rows would wait for memory and multiply in turns.

#define STEPS_A_PREFETCH 4  // so four strips, at one row of a tile a time, fetch a whole panel

// Processors without AVX-512, such as Zen 3, want other prefetches than those with it.
#define NARROW_VECTORS ((int)sizeof(vec) < LINE_BYTES)

// Rows of a tile of b that will be wanted soon, and how many of them to prefetch at a time.
typedef struct {
    const __global uchar *first;
    long row_bytes;
    int rows;
} Upcoming;

typedef struct {
    Upcoming start;
    long tiles, strips;
    long tile_bytes, side_bytes, strip_bytes;
} Prefetch;

// The piece of b that this worker is likely to need next. Its columns are empty if that is not known.
INLINE Piece piece_after(const Plan *plan, const Unit *unit, Piece piece)
{
    if (piece.columns.end < unit->columns.end)
        return (Piece){piece.pass, take(piece.columns.end, plan->panel_n, unit->columns.end)};
    if (piece.pass.end < unit->depth.end)
        return (Piece){take(piece.pass.end, plan->block_k, unit->depth.end),
                       take(unit->columns.begin, plan->panel_n, unit->columns.end)};
    // After the last columns come the first, for the next block of rows, unless this piece is all of b.
    const bool starts_again = unit->columns.end == plan->n && (piece.columns.begin || piece.pass.begin);
    const long left = starts_again && unit->block_rows.end < plan->m ? 0 : unit->columns.end;
    return (Piece){take(0, plan->block_k, plan->k), take(left, plan->panel_n, plan->n)};
}

INLINE Prefetch plan_prefetch(const Plan *plan, const Operands *operands, const Unit *unit, Piece piece)
{
    Prefetch prefetch = {0};
#if !STREAM && !DOT
    const Piece next = piece_after(plan, unit, piece);
    const Strides b = plan->b;
    if (b.column != 1)
        return prefetch;
    // One strip of wide vectors reads a packed b from end to end, and the core's own prefetcher does better.
    if (!NARROW_VECTORS && plan->b_tile && plan->m <= TILE_M)
        return prefetch;
    Panel panel = {0, b.row, TILE_N, plan->n};
    const __global void *first = operands->b + offset_of(b, unit->batch, next.pass.begin, next.columns.begin);
    if (plan->b_tile) {
        panel = resident_panel(plan, operands, unit, next);
        first = panel.first;
    }
    prefetch.start.first = (const __global uchar *)first;
    const long item_bytes = plan->b_tile ? sizeof(b_packed) : sizeof(b_stored);
    prefetch.tiles = (size(next.columns) + TILE_N - 1) / TILE_N;
    prefetch.strips = min((size(unit->block_rows) + TILE_M - 1) / TILE_M, (long)STEPS_A_PREFETCH);
    prefetch.start.rows = (STEPS_A_PREFETCH * STEP_K + prefetch.strips - 1) / (int)prefetch.strips;
    prefetch.start.row_bytes = panel.stride * item_bytes;
    prefetch.tile_bytes = panel.tile * item_bytes;
    prefetch.side_bytes = panel.side * item_bytes;
    prefetch.strip_bytes = size(next.pass) / (int)prefetch.strips * prefetch.start.row_bytes;
#endif
    return prefetch;
}

// What one tile of a strip should prefetch, when so many of the block's rows come after the strip.
INLINE Upcoming share_of(Prefetch prefetch, long later_rows, int side, long tile)
{
    const long strip = prefetch.strips - 1 - (later_rows + TILE_M - 1) / TILE_M;
    Upcoming share = prefetch.start;
    share.first += strip * prefetch.strip_bytes + side * prefetch.side_bytes + tile * prefetch.tile_bytes;
    if (strip < 0 || tile >= prefetch.tiles)
        share.rows = 0;
    return share;
}
