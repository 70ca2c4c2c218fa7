// Arithmetic by ordinary multiply-adds. In one step a thread reads a column of a and a row of b, and adds
// their outer product to its sums.

#define STEPS BLOCK_K
#define RUNS_M (TILE_M / RUN_M)
#define RUNS_N (TILE_N / RUN_N)

typedef VECTOR(RUN_M) RunM;
typedef VECTOR(RUN_N) RunN;

typedef struct { RunN runs[TILE_M][RUNS_N]; } Sums;
#define DECLARE_SUMS(sums) Sums sums
#define SUM(sums, i, j) ELEMENT(RUN_N)((sums).runs[i][(j) / RUN_N], (j) % RUN_N)

INLINE void clear(Sums *sums)
{
    UNROLL for (int i = 0; i < TILE_M; i++)
        UNROLL for (int run = 0; run < RUNS_N; run++)
            sums->runs[i][run] = 0;
}

// What one step multiplies.
typedef struct {
    RunM a[RUNS_M];
    RunN b[RUNS_N];
} Fragments;

INLINE void read_fragments(Fragments *fragments, Tile a, Tile b, const int step)
{
    a += first_row() + step * BLOCK_M;
    b += first_column() + step * BLOCK_N;
    UNROLL for (int run = 0; run < RUNS_M; run++)
        fragments->a[run] = ((TILE_SPACE const RunM *)a)[run * LANES_M];
    UNROLL for (int run = 0; run < RUNS_N; run++)
        fragments->b[run] = ((TILE_SPACE const RunN *)b)[run * LANES_N];
}

INLINE void copy_fragments(Fragments *to, const Fragments *from)
{
    UNROLL for (int run = 0; run < RUNS_M; run++)
        to->a[run] = from->a[run];
    UNROLL for (int run = 0; run < RUNS_N; run++)
        to->b[run] = from->b[run];
}

INLINE void add_outer_product(Sums *sums, const Fragments *fragments)
{
    UNROLL for (int i = 0; i < TILE_M; i++)
        UNROLL for (int run = 0; run < RUNS_N; run++)
            sums->runs[i][run] += ELEMENT(RUN_M)(fragments->a[i / RUN_M], i % RUN_M) * fragments->b[run];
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
            __asm__ volatile("" : "+v"(sums->runs[i][run]));
#else                  // and RDNA's dual issue needs the freedom to place each one.
        UNROLL for (int j = 0; j < TILE_N; j++)
            __asm__ volatile("" : "+v"(((real *)sums->runs[i])[j]));
#endif
    __builtin_amdgcn_sched_barrier(0);
}

#else
#define multiply add_outer_product
#endif

// Only the matrix instructions need more hints than that.
#define KERNEL_HINTS
#define interleave_instructions()
