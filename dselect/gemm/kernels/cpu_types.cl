// The element types of one program. vectors.cl has `stored`, the product's, and `real`, that of its sums.
//
// Defined by the launcher:
//   TILE_M, TILE_N      rows and columns of the register tile
//   STREAM, DOT         the form (see cpu_gemm.cl); both 0 for the packed and the small form
//   A_BFLOAT, B_BFLOAT  the operand is bfloat16, in a float32 product
//   BFLOAT_DOT          both are, the form is the packed one, and the processor has vdpbf16ps
//   OUT_HALF            the result is float16; otherwise it is real
//   PROLOGUE, REDUCES   see cpu_rows.cl

#if A_BFLOAT
typedef bfloat a_stored;
#else
typedef stored a_stored;
#endif

#if B_BFLOAT
typedef bfloat b_stored;
#else
typedef stored b_stored;
#endif

#if OUT_HALF
typedef half out_stored;
#else
typedef real out_stored;
#endif

// What the register tile reads, in place or packed. Narrow elements of a are widened beforehand, unless the
// tile takes them a vector or a pair at a time.
#if DOT || BFLOAT_DOT
typedef a_stored a_packed;
#else
typedef real a_packed;
#endif

// A packed bfloat16 b stays narrow, with rows 2i and 2i + 1 interleaved: a 32-bit lane holds a pair.
#define PAIRS (B_BFLOAT && !STREAM && !DOT)
#define STEP_K (1 + PAIRS)
#if STREAM || DOT || PAIRS
typedef b_stored b_packed;
#else
typedef real b_packed;
#endif

typedef uint __attribute__((aligned(sizeof(bfloat)))) unaligned_word;
typedef words __attribute__((aligned(sizeof(bfloat)))) unaligned_words;

// These drop the lower half of each float, so they are only for copying bfloats.
OVERLOADED void store_one(real value, __global bfloat *to) { *to = as_uint((float)value) >> 16; }
OVERLOADED void store_all(vec value, __global bfloat *to)
{
    const words bits = as_words(__builtin_convertvector(value, JOIN(float, WIDTH)));
    *(__global unaligned_shorts *)to = __builtin_convertvector(bits >> 16, JOIN(ushort, WIDTH));
}
