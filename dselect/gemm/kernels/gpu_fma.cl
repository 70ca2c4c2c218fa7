// Arithmetic by ordinary multiply-adds. In one step a thread reads a column of a and a row of b, and adds
// their outer product to its sums.

#define STEPS BLOCK_K

typedef struct {
    real at[TILE_M][TILE_N];
} Sums;
#define SUM(sums, i, j) ((sums).at[i][j])

// What one step multiplies.
typedef struct {
    union { VECTOR(RUN_M) runs[TILE_M / RUN_M]; real at[TILE_M]; } a;
    union { VECTOR(RUN_N) runs[TILE_N / RUN_N]; real at[TILE_N]; } b;
} Fragments;

INLINE void read_fragments(Fragments *fragments, const Tiles tiles, const int step)
{
    TILE_SPACE const real *a = tiles.a + first_row() + step * BLOCK_M;
    TILE_SPACE const real *b = tiles.b + first_column() + step * BLOCK_N;
    UNROLL for (int run = 0; run < TILE_M / RUN_M; run++)
        fragments->a.runs[run] = ((TILE_SPACE const VECTOR(RUN_M) *)a)[run * LANES_M];
    UNROLL for (int run = 0; run < TILE_N / RUN_N; run++)
        fragments->b.runs[run] = ((TILE_SPACE const VECTOR(RUN_N) *)b)[run * LANES_N];
}

INLINE void multiply(Sums *sums, const Fragments *fragments)
{
    UNROLL for (int i = 0; i < TILE_M; i++)
        UNROLL for (int j = 0; j < TILE_N; j++)
            sums->at[i][j] += fragments->a.at[i] * fragments->b.at[j];
}

// The compilers interleave loads with multiply-adds unaided, and no lane needs another's values.
#define interleave_instructions()
#define DECLARE_SUMS(sums) Sums sums = {{{0}}}
