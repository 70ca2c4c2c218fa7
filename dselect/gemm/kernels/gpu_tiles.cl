// Who computes what. Three levels of tile nest in each other:
//
//   block    BLOCK_M x BLOCK_N                         one work-group: a grid of waves, WAVES_N across
//   wave     (LANES_M * TILE_M) x (LANES_N * TILE_N)   LANES_M x LANES_N threads that run in step
//   thread   TILE_M x TILE_N                           sums in registers
//
// A thread's rows come in runs of RUN_M, one vector load each, and its wave's lanes take the runs in turn:
//
//   rows of a wave's tile:   | lane 0 | lane 1 | lane 2 | lane 3 | lane 0 | lane 1 | lane 2 | lane 3 |
//
// So one load instruction reads consecutive addresses, with no bank conflict. Columns go the same way.

#define THREADS (BLOCK_M / TILE_M * (BLOCK_N / TILE_N))
#define LANES (LANES_M * LANES_N)
#define WAVES_N (BLOCK_N / (LANES_N * TILE_N))

// On a GPU an array stays in registers only if every index is a constant. A processor's driver turns
// the threads themselves into loops, and there unrolling only makes the build slow.
#if UNROLL_LOOPS
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("unroll 1")
#endif

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)

// A vector of any width from 1. It needs names of its own, as OpenCL reserves `float1`.
#define VECTOR(width) JOIN(real, width)
typedef real real1;
typedef JOIN(REAL, 2) real2;
typedef JOIN(REAL, 4) real4;
typedef JOIN(REAL, 8) real8;
typedef JOIN(REAL, 16) real16;

// Element i of such a vector. OpenCL C cannot subscript one, and a union would push it out of registers on Mesa.
#define ELEMENT(width) JOIN(element, width)
INLINE real element1(const real1 v, const int i) { return v; }
INLINE real element2(const real2 v, const int i) { return i < 1 ? v.lo : v.hi; }
INLINE real element4(const real4 v, const int i) { return element2(i < 2 ? v.lo : v.hi, i % 2); }
INLINE real element8(const real8 v, const int i) { return element4(i < 4 ? v.lo : v.hi, i % 4); }
INLINE real element16(const real16 v, const int i) { return element8(i < 8 ? v.lo : v.hi, i % 8); }

// Where the multiplication reads its tiles from.
#if STAGES
#define TILE_SPACE __local
#else
#define TILE_SPACE __global
#endif

// One k-tile of an operand: BLOCK_K x BLOCK_M of a, or BLOCK_K x BLOCK_N of b.
typedef TILE_SPACE const real *Tile;

// The first row and column of this thread, within the block.
INLINE uint first_row(void)
{
    const uint wave = (uint)get_local_id(0) / LANES, lane = (uint)get_local_id(0) % LANES;
    return wave / WAVES_N * (LANES_M * TILE_M) + lane / LANES_N * RUN_M;
}

INLINE uint first_column(void)
{
    const uint wave = (uint)get_local_id(0) / LANES, lane = (uint)get_local_id(0) % LANES;
    return wave % WAVES_N * (LANES_N * TILE_N) + lane % LANES_N * RUN_N;
}

// How far its i-th row and j-th column lie from those.
#define ROW_STEP(i) ((i) / RUN_M * (LANES_M * RUN_M) + (i) % RUN_M)
#define COLUMN_STEP(j) ((j) / RUN_N * (LANES_N * RUN_N) + (j) % RUN_N)
