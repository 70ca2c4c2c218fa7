// What both attention kernels are given.
//
// Defined by the launcher:
//   STORAGE_BITS                              32 or 64: the width of `real`, which sums are kept in
//   Q_FORMAT, K_FORMAT, V_FORMAT, OUT_FORMAT  each array's element type, one of those below
//   ARRAYS                                    columns of the table of heads

#define REALS 0
#define FLOAT16 1
#define BFLOAT16 2

// A query's greatest score starts here. From -INFINITY, a score of -INFINITY would have a weight of NaN.
#if STORAGE_BITS == 64
#define LOWEST (-DBL_MAX)
#else
#define LOWEST (-FLT_MAX)
#endif

// Offsets and strides count elements.
typedef struct {
    long offset, row, column;
} Matrix;

typedef struct {
    Matrix q, k, v, out, mask;
    int heads, queries, keys, depth, value_depth, mask_block;

    // A tile is the queries that one work-group takes at a time. None crosses the edge of a band, so with
    // bands of `mask_block` rows, all queries of a tile have the same blocks live.
    int band_rows, tiles_per_band, tiles;

    int causal;
} Problem;

#define ATTENTION_PARAMS                                                                               \
    const Problem problem, __global const long *heads, __global const void *q, __global const void *k, \
        __global const void *v, __global void *out, __global const uchar *mask, const real scale

// Leading axes broadcast in any way, so a table says where each head starts in each array. These are its
// first columns. Those of the arrays that the score function captured follow.
enum { Q, K, V, OUT, MASK };
#define EP_BATCH __global const long *
#define EP_BATCH_OFFSET(head, column) (head)[column]

typedef struct {
    int begin, end;
} Range;

// The queries of a head's tile number `index`. The last come first: under `causal` they have the most keys.
static inline __attribute__((always_inline))
void find_queries(Range *queries, const Problem *problem, int index, int size)
{
    index = problem->tiles - 1 - index;
    const int band = index / problem->tiles_per_band * problem->band_rows;
    queries->begin = band + index % problem->tiles_per_band * size;
    queries->end = min(min(queries->begin + size, band + problem->band_rows), problem->queries);
}
