// Attention on a processor: one work-item a core, each taking tiles of queries from a shared counter.
//
// A tile's queries lie along the lanes of up to TILE_VECTORS vectors, so the scores, the weights and the
// output are all held transposed. Softmax then needs no work across lanes, and both products have one form:
// elements of k or v, broadcast from where they lie, times rows of vectors.
//
// Keys are taken BLOCK_KEYS at a time. Each query keeps its greatest score so far and the sum of its
// weights, and when the greatest grows, what has been summed is scaled down to match.
//
// Defined by the launcher, besides what problem.cl needs:
//   WIDTH, REGISTERS  lanes in one vector register, and how many of those there are
//   TILE_VECTORS      the width of the register tile
//   BLOCK_KEYS        keys a step
//   SCORE             how the score function runs: one of the three below

#define NO_SCORE 0
#define SCORE_ALONG_QUERIES 1  // it was traced on the transposed scores
#define SCORE_ALONG_KEYS 2     // it reads arrays that are as large as the scores, which lie the other way

// What one core keeps of its tile.
typedef struct {
    __global Row *queries;  // [depth], scaled
    __global Row *weights;  // [BLOCK_KEYS], which start as scores
    __global Row *output;   // [value_depth], not yet divided by `total`
    __global real *copies;  // [BLOCK_KEYS] rows of k or v that cannot be read in place
    Row greatest, total;
    Lookahead ahead;
} Worker;

// ---- The two products ----

#define TILE_ROWS 6  // or 4, where the registers do not hold that many

// `height` and `width` are constants wherever these are used, so the sums never leave their registers.
#define EACH_ROW(i) UNROLLED for (int i = 0; i < TILE_ROWS; i++) if (i < height)
#define EACH_COLUMN(j) UNROLLED for (int j = 0; j < TILE_VECTORS; j++) if (j < width)
// Runs the statement that follows with the tile's own number of vectors as `width`.
#define AT_WIDTH_OF(tile)                                        \
    UNROLLED for (int width = 1; width <= TILE_VECTORS; width++) \
        if (width == ((tile)->count + WIDTH - 1) / WIDTH)

// to = a @ b, plus `kept` times what was there, if that is given.
typedef struct {
    Reals a;
    const __global Row *b;
    __global Row *to;
    const vec *kept;
    int rows, steps;
} Product;

// Computes the first `height` rows, and leaves the rest in `product`.
INLINE void multiply_rows(Product *product, Lookahead *ahead, const int height, const int width)
{
    vec sums[TILE_ROWS][TILE_VECTORS];
    EACH_ROW(i) EACH_COLUMN(j) sums[i][j] = 0;
    long line_stride;
    size_t line = take_lines(ahead, product->steps, &line_stride);
    const __global real *a = product->a.first;
    ROLLED for (int step = 0; step < product->steps; step++, a += product->a.column, line += line_stride) {
        prefetch_l2(line);
        vec b_row[TILE_VECTORS];
        EACH_COLUMN(j) b_row[j] = product->b[step][j];
        EACH_ROW(i) {
            const vec a_element = (vec)a[i * product->a.row];
            EACH_COLUMN(j) sums[i][j] += a_element * b_row[j];
        }
    }
    if (product->kept) {
        EACH_COLUMN(j) {
            const vec share = product->kept[j];
            EACH_ROW(i) sums[i][j] += product->to[i][j] * share;
        }
    }
    EACH_ROW(i) EACH_COLUMN(j) product->to[i][j] = sums[i][j];
    product->a.first += height * product->a.row, product->to += height, product->rows -= height;
}

OUTLINE void multiply(const Tile *tile, const Product *whole, Lookahead *ahead)
{
    Product rest = *whole;
    AT_WIDTH_OF(tile) {
        // A register tile of few rows waits on its own sums, so eight are taken as two fours.
        ROLLED while ((TILE_ROWS + 1) * width < REGISTERS && rest.rows >= TILE_ROWS && rest.rows != 8)
            multiply_rows(&rest, ahead, TILE_ROWS, width);
        ROLLED while (rest.rows >= 4)
            multiply_rows(&rest, ahead, 4, width);
        ROLLED while (rest.rows >= 1)
            multiply_rows(&rest, ahead, 1, width);
    }
}

INLINE bool are_finite(const Reals *values, int keys, int depth)
{
    vec found = 0;
    ROLLED for (int key = 0; key < keys; key++)
        ROLLED for (int d = 0; d < depth; d += WIDTH) {
            const __global real *first = values->first + key * values->row + d * values->column;
            const vec some = load_some(first, values->column, depth - d);
            found = some - some == 0 ? found : 1;
        }
    return sum_lanes(found) == 0;
}

// The second product, slowly, for when a weight of zero would not keep a hidden value out of it.
// Hidden keys have negative weights.
OUTLINE void multiply_visible(const Tile *tile, const Product *product)
{
    ROLLED for (int row = 0; row < product->rows; row++)
        EACH_VECTOR(j, tile) {
            vec sum = product->kept ? product->to[row][j] * product->kept[j] : 0;
            ROLLED for (int key = 0; key < product->steps; key++) {
                const vec weight = product->b[key][j];
                const real value = product->a.first[row * product->a.row + key * product->a.column];
                sum += weight < 0 ? 0 : weight * value;
            }
            product->to[row][j] = sum;
        }
}

// ---- Softmax ----

// exp(x) for x <= 0, as 2^whole * 2^fraction. Results that would be subnormal are zero.
INLINE vec exp_of_negative(vec x)
{
#if STORAGE_BITS == 64
    const real log2_e = M_LOG2E, rounder = 0x1.8p52 + 1023, least = -708;
    const real terms[] = {  // Taylor's
        2.5678435993488196e-11, 4.44553827187081e-10, 7.054911620801121e-09, 1.0178086009239696e-07,
        1.3215486790144305e-06, 1.5252733804059838e-05, 0.00015403530393381606, 0.0013333558146428441,
        0.009618129107628477, 0.055504108664821576, 0.2402265069591007, 0.6931471805599453,
        1.0,
    };
#define POWER_OF_TWO(biased) JOIN(as_double, WIDTH)(JOIN(as_ulong, WIDTH)(biased) << 52)
#else
    const real log2_e = M_LOG2E_F, rounder = 0x1.8p23f + 127, least = -87;
    const real terms[] = {  // with the least relative error, 9e-8
        1.3264727e-3f, 9.671513e-3f, 5.5507336e-2f, 0.24022242f, 0.693147f, 1,
    };
#define POWER_OF_TWO(biased) JOIN(as_float, WIDTH)(JOIN(as_uint, WIDTH)(biased) << 23)
#endif
    const vec biased = x * log2_e + rounder;  // which leaves the exponent in the low bits
    const vec whole = biased - rounder;
    const vec fraction = x * log2_e - whole;
    vec sum = terms[0];
    UNROLLED for (int i = 1; i < sizeof(terms) / sizeof(real); i++)
        sum = sum * fraction + terms[i];
    return x < least ? 0 : sum * POWER_OF_TWO(biased);
}

// Turns scores into weights. `kept` gets the share of the earlier sums that stands beside them.
OUTLINE void weigh(Worker *worker, const Tile *tile, int keys, vec *kept)
{
    __global Row *weights = worker->weights;
    AT_WIDTH_OF(tile) {
        Row greatest, total;
        EACH_COLUMN(j) greatest[j] = worker->greatest[j], total[j] = 0;
        // A NaN is passed over here. It reaches the result through its own weight.
        ROLLED for (int key = 0; key < keys; key++)
            EACH_COLUMN(j) greatest[j] = weights[key][j] > greatest[j] ? weights[key][j] : greatest[j];
        EACH_COLUMN(j) {  // one at a time, or 16 registers would not hold the constants
            ROLLED for (int key = 0; key < keys; key++)
                total[j] += weights[key][j] = exp_of_negative(weights[key][j] - greatest[j]);
            kept[j] = exp_of_negative(worker->greatest[j] - greatest[j]);
            worker->total[j] = worker->total[j] * kept[j] + total[j];
            worker->greatest[j] = greatest[j];
        }
    }
}

OUTLINE void apply_score(const Tile *tile, Range keys, __global Row *block EPILOGUE_PARAMS)
{
    EACH_VECTOR(j, tile) {
        const int query = tile->first + j * WIDTH, queries = min(WIDTH, tile->count - j * WIDTH);
        __global Row *scores = block;
#if SCORE == SCORE_ALONG_QUERIES
        ROLLED for (int key = keys.begin; key < keys.end; key++, scores++)
            (*scores)[j] = epilogue((*scores)[j], 0, tile->head, key, query, queries EPILOGUE_ARGS);
#elif SCORE == SCORE_ALONG_KEYS
        ROLLED for (int key = keys.begin; key < keys.end; key += WIDTH, scores += WIDTH) {
            const int count = min(WIDTH, keys.end - key);
            vec square[WIDTH];
            UNROLLED for (int i = 0; i < WIDTH; i++)
                square[i] = scores[i][j];
            transpose(square);
            ROLLED for (int i = 0; i < queries; i++)
                square[i] = epilogue(square[i], 0, tile->head, query + i, key, count EPILOGUE_ARGS);
            transpose(square);
            UNROLLED for (int i = 0; i < WIDTH; i++)
                scores[i][j] = square[i];
        }
#endif
    }
}

// ---- The kernel ----

INLINE void add_keys(Worker *worker, const Problem *problem, const Tile *tile, Range keys, const Slice *k,
                     const Slice *v, bool is_first EPILOGUE_PARAMS)
{
    Product product = {.b = worker->queries, .to = worker->weights, .rows = k->rows, .steps = k->columns};
    read_reals(&product.a, k, K_FORMAT, worker->copies);
    multiply(tile, &product, &worker->ahead);

    if (SCORE)
        apply_score(tile, keys, worker->weights EPILOGUE_ARGS);
    const bool hides = hides_some(problem, tile, keys);
    if (hides)
        fill_hidden(problem, tile, keys, worker->weights, -INFINITY);
    Row kept;
    weigh(worker, tile, k->rows, kept);

    Reals values;
    read_reals(&values, v, V_FORMAT, worker->copies);
    product = (Product){
        {values.first, values.column, values.row}, worker->weights, worker->output, is_first ? 0 : kept,
        v->columns, v->rows,
    };
    if (hides && !are_finite(&values, v->rows, v->columns)) {
        fill_hidden(problem, tile, keys, worker->weights, -1);
        multiply_visible(tile, &product);
    } else {
        multiply(tile, &product, &worker->ahead);
    }
}

// The first of the score function's arrays that is as large as the scores, given again to be prefetched.
typedef struct {
    Matrix matrix;
    int item_bytes, head_column;
} Bias;

typedef struct {
    const Problem *problem;
    const __global long *heads;
    const __global void *q, *k, *v, *out;
    const __global uchar *mask, *bias_array;
    const Bias *bias;
    volatile __global uint *counter;
    uint cores;
} Arguments;

// Takes the next tile that no core has, or one of no queries. The last core to get that resets the counter.
OUTLINE void take_tile(Tile *tile, const Arguments *given)
{
    const Problem *problem = given->problem;
    const uint item = atomic_inc(given->counter), items = (uint)problem->heads * problem->tiles;
    *tile = (Tile){given->heads};
    if (item == items + given->cores - 1)
        atomic_xchg(given->counter, 0);
    if (item >= items)
        return;
    Range queries;
    find_queries(&queries, problem, item % problem->tiles, TILE_QUERIES);
    tile->head += (long)(item / problem->tiles) * ARRAYS;
    tile->first = queries.begin, tile->count = queries.end - queries.begin;
    tile->limit = problem->causal ? min(queries.end, problem->keys) : problem->keys;
    if (given->mask) {
        const int row = queries.begin / problem->mask_block;
        tile->live = given->mask + problem->mask.offset + tile->head[MASK] + row * problem->mask.row;
        tile->mask_rows = (queries.end - 1) / problem->mask_block - row + 1;
    }
}

#define CUT(slice, array, ARRAY, tile, first, rows, depth)                                            \
    cut(slice, ITEM_BYTES(ARRAY##_FORMAT), given->array, &given->problem->array, (tile)->head[ARRAY], \
        first, rows, given->problem->depth)
#define CUT_Q(slice, tile) CUT(slice, q, Q, tile, (tile)->first, (tile)->count, depth)
#define CUT_K(slice, tile, keys) CUT(slice, k, K, tile, keys.begin, keys.end - keys.begin, depth)
#define CUT_V(slice, tile, keys) CUT(slice, v, V, tile, keys.begin, keys.end - keys.begin, value_depth)
#define CUT_OUT(slice, tile) CUT(slice, out, OUT, tile, (tile)->first, (tile)->count, value_depth)

// Computes a tile. It takes the next one just before its last step, which then prefetches for it.
INLINE void attend(Worker *worker, const Arguments *given, const Tile *tile, Tile *next_tile,
                   real scale EPILOGUE_PARAMS)
{
    Slice q, k, v, out;
    CUT_Q(&q, tile);
    CUT_OUT(&out, tile);
    EACH_VECTOR(j, tile) worker->greatest[j] = LOWEST, worker->total[j] = 0;

    Range keys;
    find_keys(&keys, given->problem, tile, 0);
    bool is_done = keys.begin == keys.end;
    if (is_done)
        take_tile(next_tile, given);
    else
        load_queries(&q, scale, worker->queries);

    for (bool is_first = true; !is_done; is_first = false) {
        Range next_keys;
        find_keys(&next_keys, given->problem, tile, keys.end);
        is_done = next_keys.begin == next_keys.end;
        CUT_K(&k, tile, keys);
        CUT_V(&v, tile, keys);

        Lookahead *ahead = &worker->ahead;
        ahead->count = ahead->slice = ahead->row = ahead->byte = 0;
        ahead->slices[ahead->count++] = v;
        if (is_done) {
            take_tile(next_tile, given);
            find_keys(&next_keys, given->problem, next_tile, 0);
            ahead->slices[ahead->count++] = out;
            CUT_Q(&ahead->slices[ahead->count++], next_tile);
        }
        const Tile *next = is_done ? next_tile : tile;
        CUT_K(&ahead->slices[ahead->count++], next, next_keys);
        if (SCORE == SCORE_ALONG_KEYS) {
            const Bias *bias = given->bias;
            const long start = next->head[bias->head_column] + next_keys.begin * bias->matrix.column;
            cut(&ahead->slices[ahead->count++], bias->item_bytes, given->bias_array, &bias->matrix, start,
                next->first, next->count, next_keys.end - next_keys.begin);
        }

        add_keys(worker, given->problem, tile, keys, &k, &v, is_first EPILOGUE_ARGS);
        keys = next_keys;
    }
    store_output(worker->output, worker->total, &out);
}

// `scratch` starts with a cache line of zeros, the first of which is the counter. Each core's rows follow.
#define HEADER_ROWS 4

KERNEL void attention(ATTENTION_PARAMS, __global Row *scratch, const long worker_rows,
                      const __global uchar *bias_array, const Bias bias EPILOGUE_PARAMS)
{
    const Arguments given = {
        &problem, heads, q, k, v, out, mask, bias_array, &bias, (__global uint *)scratch, get_num_groups(0),
    };
    Worker worker = {.weights = scratch + HEADER_ROWS + get_group_id(0) * worker_rows};
    worker.queries = worker.weights + BLOCK_KEYS;
    worker.output = worker.queries + (problem.depth + WIDTH - 1) / WIDTH * WIDTH;
    worker.copies = (__global real *)(worker.output + (problem.value_depth + WIDTH - 1) / WIDTH * WIDTH);

    Tile tile, next_tile;
    for (take_tile(&tile, &given); tile.count; tile = next_tile)
        attend(&worker, &given, &tile, &next_tile, scale EPILOGUE_ARGS);
}
