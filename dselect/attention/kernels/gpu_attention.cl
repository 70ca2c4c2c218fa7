// Attention on a GPU: a work-group takes one tile of queries, and BLOCK_VALUES columns of their output.
//
// It goes through the live keys BLOCK_KEYS at a time. Each query keeps its greatest score so far and the sum
// of its weights, and when the greatest grows, what has been summed is scaled down to match.
//
// Both products have one form. Their left side, the queries or the weights, lies in local memory by rows.
// Their right side, k transposed or v, passes through `stage`, STEP rows at a time. A thread has TILE_QUERIES
// rows of the sums, and shares each row with LANES - 1 others.
//
// No struct is copied, as Mesa's compiler loses writes to one that is.
//
// Defined by the launcher, besides what problem.cl needs:
//   BLOCK_QUERIES, BLOCK_KEYS, BLOCK_VALUES, STEP, TILE_QUERIES, LANES
//   QUERY_DEPTH  columns of q in local memory. If that is not all of them, it is STEP, and they are reloaded.

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("nounroll")

typedef ep_real real;

#define THREADS (BLOCK_QUERIES / TILE_QUERIES * LANES)
#define TILE_KEYS (BLOCK_KEYS / LANES)
#define TILE_VALUES (BLOCK_VALUES / LANES)

// A thread's columns come in runs, each read as one vector. Padding by a run spreads rows over the banks.
#define RUN 4
#define QUERY_ROW (QUERY_DEPTH + RUN)
#define WEIGHT_ROW (BLOCK_KEYS + RUN)
#define STAGE_ROW ((BLOCK_KEYS > BLOCK_VALUES ? BLOCK_KEYS : BLOCK_VALUES) + RUN)
#define SHARED __local __attribute__((aligned(16))) real

#define THREAD ((int)get_local_id(0))
#define LANE (THREAD % LANES)
#define ROW(i) (THREAD / LANES * TILE_QUERIES + (i))
#define COLUMN(j, width) ((width) < RUN ? LANE * (width) + (j) : ((j) / RUN * LANES + LANE) * RUN + (j) % RUN)
#define EACH_ROW(i) UNROLLED for (int i = 0; i < TILE_QUERIES; i++)
#define EACH_COLUMN(j, width) UNROLLED for (int j = 0; j < (width); j++)

// GPUs have an instruction for it in float only. In double, a score function's own shares its constants.
#if STORAGE_BITS == 64
#define EXP ep_exp
#else
#define EXP exp
#endif

// The weight of a key that its query does not see.
#define HIDDEN (-1)

// One head of an array.
typedef struct {
    __global const void *array;
    long offset, row, column;
} Operand;

INLINE void set_operand(__local Operand *to, __global const void *array, const Matrix *matrix, long head)
{
    to->array = array, to->offset = matrix->offset + head, to->row = matrix->row, to->column = matrix->column;
}

INLINE real load_element(const int format, __global const void *array, const long at)
{
    if (format == FLOAT16)
        return vload_half(0, (__global const half *)array + at);
    if (format == BFLOAT16)
        return as_float((uint)((__global const ushort *)array)[at] << 16);
    return ((__global const real *)array)[at];
}

INLINE void store_element(const real value, __local const Operand *out, const int row, const int column)
{
    const long at = out->offset + row * out->row + column;
#if OUT_FORMAT == FLOAT16
    vstore_half_rte(value, 0, (__global half *)out->array + at);
#else
    ((__global real *)out->array)[at] = value;
#endif
}

// Copies `height` x `width` elements, from `first_row` and `first_column` on. Past `rows` and `columns` they
// are zeros.
INLINE void copy_block(const int format, __local const Operand *from,
                       const int first_row, const int rows, const int height,
                       const int first_column, const int columns, const int width,
                       const real scale, __local real *to, const int to_row, const int to_column)
{
    __global const void *array = from->array;
    const long offset = from->offset, row_stride = from->row, column_stride = from->column;
    ROLLED for (int at = THREAD; at < height * width; at += THREADS) {
        const int row = first_row + at / width, column = first_column + at % width;
        real value = 0;
        if (row < rows && column < columns)
            value = scale * load_element(format, array, offset + row * row_stride + column * column_stride);
        to[at / width * to_row + at % width * to_column] = value;
    }
}

// sums += left @ stage. A weight of zero would not keep a hidden NaN out, so those terms are skipped.
INLINE void multiply(real *sums, const int width, __local const real *left, const int left_row,
                     __local const real *stage, const bool skips_hidden)
{
    ROLLED for (int first = 0; first < STEP; first += RUN)
        UNROLLED for (int step = first; step < first + RUN; step++)
            EACH_ROW(i) {
                const real factor = left[ROW(i) * left_row + step];
                EACH_COLUMN(j, width) {
                    const real earlier = sums[i * width + j];
                    const real sum = earlier + factor * stage[step * STAGE_ROW + COLUMN(j, width)];
                    sums[i * width + j] = skips_hidden && factor == HIDDEN ? earlier : sum;
                }
            }
}

// ---- Masks ----

INLINE bool is_live(__local const Operand *mask, const uint row, const uint column)
{
    return ((__global const uchar *)mask->array)[mask->offset + row * mask->row + column * mask->column];
}

// Whether these queries and the keys from `key` meet a block that is `live`. With no mask, `block` is 0.
INLINE bool has_block(__local const Operand *mask, const uint block, const Range *queries, const uint key,
                      const uint limit, const bool live)
{
    if (!block)
        return live;
    const uint end = min(key + BLOCK_KEYS, limit);
    ROLLED for (uint row = queries->begin / block; row * block < queries->end; row++)
        ROLLED for (uint column = key / block; column * block < end; column++)
            if (is_live(mask, row, column) == live)
                return true;
    return false;
}

INLINE int next_live_key(__local const Operand *mask, const uint block, const Range *queries, int key,
                         const int limit)
{
    while (key < limit && !has_block(mask, block, queries, key, limit, true))
        key += BLOCK_KEYS;
    return key;
}

// One bit for each of this thread's scores, set if its query does not see its key.
INLINE uint hidden_scores(__local const Operand *mask, const uint block, const bool causal,
                          const Range *queries, const int first_key, const int end_key)
{
    uint hidden = 0;
    ROLLED for (int at = 0; at < TILE_QUERIES * TILE_KEYS; at++) {
        const int query = min(queries->begin + ROW(at / TILE_KEYS), queries->end - 1);
        const int key = first_key + COLUMN(at % TILE_KEYS, TILE_KEYS);
        if (key >= end_key || (causal && key > query) || (block && !is_live(mask, query / block, key / block)))
            hidden |= 1u << at;
    }
    return hidden;
}
#define IS_HIDDEN(i, j) (hidden >> ((i) * TILE_KEYS + (j)) & 1)

// ---- The kernel ----

__kernel __attribute__((reqd_work_group_size(THREADS, 1, 1)))
void attention(ATTENTION_PARAMS, const uint first_item EPILOGUE_PARAMS)
{
    SHARED query_rows[BLOCK_QUERIES * QUERY_ROW];
    SHARED weights[BLOCK_QUERIES * WEIGHT_ROW];
    SHARED stage[STEP * STAGE_ROW];
    SHARED by_lane[BLOCK_QUERIES * LANES];  // each thread's part of a maximum or a sum along its rows

    const uint item = first_item + get_group_id(0);
    __global const long *head = heads + (long)(item / problem.tiles) * ARRAYS;
    Range queries;
    find_queries(&queries, &problem, item % problem.tiles, BLOCK_QUERIES);
    const int first_value = get_group_id(1) * BLOCK_VALUES;
    const int limit = problem.causal ? min(queries.end, problem.keys) : problem.keys;

    // Held in registers, these would take more of AMD's scalar ones than a score function leaves.
    __local Operand operands[MASK + 1];
    if (THREAD == 0) {
        set_operand(operands + Q, q, &problem.q, head[Q]);
        set_operand(operands + K, k, &problem.k, head[K]);
        set_operand(operands + V, v, &problem.v, head[V]);
        set_operand(operands + OUT, out, &problem.out, head[OUT]);
        set_operand(operands + MASK, mask, &problem.mask, head[MASK]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const uint block = mask ? problem.mask_block : 0;

    real output[TILE_QUERIES * TILE_VALUES], total[TILE_QUERIES], greatest[TILE_QUERIES];
    EACH_ROW(i) {
        greatest[i] = LOWEST, total[i] = 0;
        EACH_COLUMN(j, TILE_VALUES) output[i * TILE_VALUES + j] = 0;
    }
    if (QUERY_DEPTH > STEP)
        copy_block(Q_FORMAT, operands + Q, queries.begin, queries.end, BLOCK_QUERIES,
                   0, problem.depth, QUERY_DEPTH, scale, query_rows, QUERY_ROW, 1);

    for (int first_key = next_live_key(operands + MASK, block, &queries, 0, limit); first_key < limit;
         first_key = next_live_key(operands + MASK, block, &queries, first_key + BLOCK_KEYS, limit)) {
        const int end_key = min(first_key + BLOCK_KEYS, limit);

        // scores = queries @ k.T
        real scores[TILE_QUERIES * TILE_KEYS];
        EACH_ROW(i) EACH_COLUMN(j, TILE_KEYS) scores[i * TILE_KEYS + j] = 0;
        ROLLED for (int d = 0; d < problem.depth; d += STEP) {
            barrier(CLK_LOCAL_MEM_FENCE);
            if (QUERY_DEPTH == STEP)
                copy_block(Q_FORMAT, operands + Q, queries.begin, queries.end, BLOCK_QUERIES,
                           d, problem.depth, STEP, scale, query_rows, QUERY_ROW, 1);
            copy_block(K_FORMAT, operands + K, first_key, end_key, BLOCK_KEYS,
                       d, problem.depth, STEP, 1, stage, 1, STAGE_ROW);
            barrier(CLK_LOCAL_MEM_FENCE);
            multiply(scores, TILE_KEYS, query_rows + (QUERY_DEPTH > STEP ? d : 0), QUERY_ROW, stage, false);
        }

        const bool has_dead_block = has_block(operands + MASK, block, &queries, first_key, limit, false);
        const bool hides = has_dead_block || end_key - first_key < BLOCK_KEYS ||
                           (problem.causal && end_key - 1 > queries.begin);
        const uint hidden = hides ? hidden_scores(operands + MASK, has_dead_block ? block : 0, problem.causal,
                                                  &queries, first_key, end_key)
                                  : 0;

        // The threads of a row agree on its greatest score, and turn their scores into weights.
        EACH_ROW(i) {
            real most = greatest[i];
            EACH_COLUMN(j, TILE_KEYS) {
                const int query = min(queries.begin + ROW(i), queries.end - 1);
                const int key = min(first_key + COLUMN(j, TILE_KEYS), end_key - 1);
                const real score = epilogue(scores[i * TILE_KEYS + j], 0, head, query, key, 1 EPILOGUE_ARGS);
                scores[i * TILE_KEYS + j] = IS_HIDDEN(i, j) ? -INFINITY : score;
                most = fmax(most, scores[i * TILE_KEYS + j]);  // a NaN spreads through its own weight
            }
            by_lane[ROW(i) * LANES + LANE] = most;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH_ROW(i) {
            real most = LOWEST;
            UNROLLED for (int lane = 0; lane < LANES; lane++)
                most = fmax(most, by_lane[ROW(i) * LANES + lane]);
            const real kept = EXP(greatest[i] - most);
            greatest[i] = most;
            total[i] *= kept;
            EACH_COLUMN(j, TILE_VALUES) output[i * TILE_VALUES + j] *= kept;
            EACH_COLUMN(j, TILE_KEYS) {
                const real weight = EXP(scores[i * TILE_KEYS + j] - most);
                total[i] += weight;
                weights[ROW(i) * WEIGHT_ROW + COLUMN(j, TILE_KEYS)] = IS_HIDDEN(i, j) ? HIDDEN : weight;
            }
        }

        // output += weights @ v
        ROLLED for (int key = first_key; key < end_key; key += STEP) {
            barrier(CLK_LOCAL_MEM_FENCE);
            copy_block(V_FORMAT, operands + V, key, end_key, STEP,
                       first_value, problem.value_depth, BLOCK_VALUES, 1, stage, STAGE_ROW, 1);
            barrier(CLK_LOCAL_MEM_FENCE);
            if (hides)
                multiply(output, TILE_VALUES, weights + (key - first_key), WEIGHT_ROW, stage, true);
            else
                multiply(output, TILE_VALUES, weights + (key - first_key), WEIGHT_ROW, stage, false);
        }
    }

    EACH_ROW(i) by_lane[ROW(i) * LANES + LANE] = total[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_ROW(i) {
        real sum = 0;
        UNROLLED for (int lane = 0; lane < LANES; lane++)
            sum += by_lane[ROW(i) * LANES + lane];
        const int query = queries.begin + ROW(i);
        EACH_COLUMN(j, TILE_VALUES) {
            const int column = first_value + COLUMN(j, TILE_VALUES);
            // A query that saw no key has no weights, and gets zeros.
            if (query < queries.end && column < problem.value_depth)
                store_element(sum == 0 ? 0 : output[i * TILE_VALUES + j] / sum, operands + OUT, query, column);
        }
    }
}
