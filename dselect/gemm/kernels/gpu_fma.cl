// Arithmetic by ordinary multiply-adds. In one step a thread reads a column of a and a row of b, and adds
// their outer product to its sums.

#define STEPS BLOCK_K
#define RUNS_M (TILE_M / RUN_M)
#define RUNS_N (TILE_N / RUN_N)

typedef union { VECTOR(RUN_M) vector; real at[RUN_M]; } RunM;
typedef union { VECTOR(RUN_N) vector; real at[RUN_N]; } RunN;

typedef struct { RunN runs[TILE_M][RUNS_N]; } Sums;
#define DECLARE_SUMS(sums) Sums sums = {0}
#define SUM(sums, i, j) ((sums).runs[i][(j) / RUN_N].at[(j) % RUN_N])

// What one step multiplies.
typedef struct {
    RunM a[RUNS_M];
    RunN b[RUNS_N];
} Fragments;

INLINE void read_fragments(Fragments *fragments, const Tiles tiles, const int step)
{
    TILE_SPACE const real *a = tiles.a + first_row() + step * BLOCK_M;
    TILE_SPACE const real *b = tiles.b + first_column() + step * BLOCK_N;
    UNROLL for (int run = 0; run < RUNS_M; run++)
        fragments->a[run].vector = ((TILE_SPACE const VECTOR(RUN_M) *)a)[run * LANES_M];
    UNROLL for (int run = 0; run < RUNS_N; run++)
        fragments->b[run].vector = ((TILE_SPACE const VECTOR(RUN_N) *)b)[run * LANES_N];
}

INLINE void add_outer_product(Sums *sums, const Fragments *fragments)
{
    UNROLL for (int i = 0; i < TILE_M; i++)
        UNROLL for (int run = 0; run < RUNS_N; run++)
            sums->runs[i][run].vector += fragments->a[i / RUN_M].at[i % RUN_M] * fragments->b[run].vector;
}

#if defined(__AMDGCN__) && __clang_major__ >= 16

// Left alone, AMD's compiler issues the reads of all steps first and puts off the arithmetic, which takes
// twice the registers, and spills. The fences and the empty `asm` hold each step in its place. They emit
// no instruction.
INLINE void multiply(Sums *sums, const Fragments *fragments)
{
    __builtin_amdgcn_sched_barrier(0);
    add_outer_product(sums, fragments);
    UNROLL for (int i = 0; i < TILE_M; i++)
#if defined(__GFX9__)  // CDNA's packed multiply-add needs sums in adjacent registers,
        UNROLL for (int run = 0; run < RUNS_N; run++)
            __asm__ volatile("" : "+v"(sums->runs[i][run].vector));
#else                  // and RDNA's dual issue needs the freedom to place each one.
        UNROLL for (int j = 0; j < TILE_N; j++)
            __asm__ volatile("" : "+v"(SUM(*sums, i, j)));
#endif
    __builtin_amdgcn_sched_barrier(0);
}

#else
#define multiply add_outer_product
#endif

// Only the matrix instructions need more hints than that.
#define KERNEL_HINTS
#define interleave_instructions()
