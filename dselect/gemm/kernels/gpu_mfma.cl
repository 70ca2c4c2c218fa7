// Arithmetic by CDNA's matrix instruction, v_mfma_f32_32x32x2f32. COMPILE-CHECKED ONLY: it has not yet
// run on such a card. Elsewhere a software stand-in takes the instruction's place, to test the lane mapping.
//
// The 64 lanes of a wave compute D += A @ B together, for A of 32 x 2 and B of 2 x 32. Lane l
//
//   gives   A[l % 32][l / 32] and B[l / 32][l % 32]
//   holds   D[8 * (r / 4) + 4 * (l / 32) + r % 4][l % 32] in register r, for r < 16.
//
// In the terms of gpu_tiles.cl, that is 2 x 32 lanes, with rows in runs of 4 and columns in runs of 1.

#if defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx940__) || defined(__gfx941__) || \
    defined(__gfx942__) || defined(__gfx950__)
#define HAS_MFMA 1
#else
#define HAS_MFMA 0
#endif

#define SQUARES_M (TILE_M / 16)  // A wave's tile, in squares of 32 x 32.
#define SQUARES_N TILE_N
#define STEPS 1  // A lane's share of a k-tile is small, so one set of registers takes all of it.

typedef float16 Square;

typedef struct {
    Square squares[SQUARES_M][SQUARES_N];
    __local float2 *exchange;  // For the stand-in.
} Sums;
#define SUM(sums, i, j) element16((sums).squares[(i) / 16][j], (i) % 16)

INLINE void clear(Sums *sums)
{
    UNROLL for (int i = 0; i < SQUARES_M; i++)
        UNROLL for (int j = 0; j < SQUARES_N; j++)
            sums->squares[i][j] = 0;
}

typedef struct {
    float a[BLOCK_K / 2][SQUARES_M], b[BLOCK_K / 2][SQUARES_N];
} Fragments;

// With room for two waves a SIMD, the compiler keeps the sums in ordinary registers. Otherwise it copies
// them to and from the accumulation registers on every turn of the loop.
#if HAS_MFMA && TILE_M * TILE_N <= 64
#define KERNEL_HINTS __attribute__((amdgpu_waves_per_eu(2)))
#else
#define KERNEL_HINTS
#endif

#if HAS_MFMA

#define DECLARE_SUMS(sums) Sums sums

INLINE void mfma(Square *d, const float a, const float b, __local float2 *unused)
{
    *d = __builtin_amdgcn_mfma_f32_32x32x2f32(a, b, *d, 0, 0, 0);
}

// The classes of instruction that LLVM's scheduling barriers know.
enum { MATRIX = 0x8, GLOBAL_READ = 0x20, LOCAL_READ = 0x100, LOCAL_WRITE = 0x200 };

// Schedules the share of `count` instructions that falls due with the i-th matrix instruction.
#define SPREAD(kind, count, i)                                                                        \
    UNROLL for (int due = (i) * (count) / MULTIPLY_ADDS; due < ((i) + 1) * (count) / MULTIPLY_ADDS; due++) \
        __builtin_amdgcn_sched_group_barrier(kind, 1, 0)

// A matrix instruction runs for 64 cycles, and memory instructions issued in its shadow are free.
INLINE void interleave_instructions(void)
{
    UNROLL for (int i = 0; i < MULTIPLY_ADDS; i++) {
        __builtin_amdgcn_sched_group_barrier(MATRIX, 1, 0);
        SPREAD(LOCAL_READ, LOCAL_READS, i);
        SPREAD(LOCAL_WRITE, LOCAL_WRITES, i);
        SPREAD(GLOBAL_READ, GLOBAL_LOADS, i);
    }
    __builtin_amdgcn_sched_barrier(0);  // The next tile has a pattern of its own.
}

#else

#define DECLARE_SUMS(sums) __local float2 exchange[THREADS]; Sums sums; sums.exchange = exchange

// The instruction as defined above, with no use of gpu_tiles.cl. Lanes meet in local memory.
INLINE void mfma(Square *d, const float a, const float b, __local float2 *exchange)
{
    const uint thread = get_local_id(0), lane = thread % 64;
    exchange[thread] = (float2)(a, b);
    barrier(CLK_LOCAL_MEM_FENCE);
    __local const float2 *wave = exchange + thread - lane;
    float products[16];
    UNROLL for (int r = 0; r < 16; r++) {
        const uint i = 8 * (r / 4) + 4 * (lane / 32) + r % 4, j = lane % 32;
        products[r] = wave[i].x * wave[j].y + wave[32 + i].x * wave[32 + j].y;
    }
    *d += vload16(0, products);
    barrier(CLK_LOCAL_MEM_FENCE);
}

#define interleave_instructions()

#endif

INLINE void read_fragments(Fragments *fragments, Tile a, Tile b, const int step)
{
    const uint wave = (uint)get_local_id(0) / 64, lane = (uint)get_local_id(0) % 64;
    a += lane / 32 * BLOCK_M + wave / WAVES_N * SQUARES_M * 32 + lane % 32;
    b += lane / 32 * BLOCK_N + wave % WAVES_N * SQUARES_N * 32 + lane % 32;
    UNROLL for (int pair = 0; pair < BLOCK_K / 2; pair++) {
        UNROLL for (int i = 0; i < SQUARES_M; i++)
            fragments->a[pair][i] = a[2 * pair * BLOCK_M + 32 * i];
        UNROLL for (int j = 0; j < SQUARES_N; j++)
            fragments->b[pair][j] = b[2 * pair * BLOCK_N + 32 * j];
    }
}

INLINE void copy_fragments(Fragments *to, const Fragments *from)
{
    UNROLL for (int pair = 0; pair < BLOCK_K / 2; pair++) {
        UNROLL for (int i = 0; i < SQUARES_M; i++)
            to->a[pair][i] = from->a[pair][i];
        UNROLL for (int j = 0; j < SQUARES_N; j++)
            to->b[pair][j] = from->b[pair][j];
    }
}

INLINE void multiply(Sums *sums, const Fragments *fragments)
{
    UNROLL for (int pair = 0; pair < BLOCK_K / 2; pair++)
        UNROLL for (int i = 0; i < SQUARES_M; i++)
            UNROLL for (int j = 0; j < SQUARES_N; j++)
                mfma(&sums->squares[i][j], fragments->a[pair][i], fragments->b[pair][j], sums->exchange);
}
