// Vector types, and the loads and stores that kernels for processors are written in.
//
// Defined by the launcher:
//   STORAGE_BITS  16, 32 or 64: the width of `stored`, the element type of the operation
//   WIDTH         lanes in one vector register

#define JOIN_(left, right) left##right
#define JOIN(left, right) JOIN_(left, right)

// `stored` is an element in memory; `real` is what sums are kept in.
#if STORAGE_BITS == 64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define REAL double
typedef double stored;
#elif STORAGE_BITS == 32
#define REAL float
typedef float stored;
#else
#define REAL float
typedef half stored;  // only ever behind a pointer, which needs no extension
#endif
typedef REAL real;
typedef JOIN(REAL, WIDTH) vec;
typedef JOIN(uint, WIDTH) words;
typedef ushort bfloat;  // the upper half of a float

// Nothing is called across a library's edge, so it does not matter how wide vectors are passed.
#pragma clang diagnostic ignored "-Wpsabi"

// Without this, LLVM splits 512-bit vectors in two on processors that it thinks prefer 256 bits.
#if defined(__AVX512F__) && defined(__clang__)
#define FULL_WIDTH __attribute__((min_vector_width(512)))
#else
#define FULL_WIDTH
#endif
#define INLINE static inline __attribute__((always_inline)) FULL_WIDTH
#define OVERLOADED INLINE __attribute__((overloadable))
// Big functions stay apart, so that each is compiled once and has the registers to itself.
#define OUTLINE static __attribute__((noinline)) FULL_WIDTH
// The type hint stops Intel's compiler from vectorising across work-items, of which there is one a group.
#define KERNEL __kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(vec))) FULL_WIDTH
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("nounroll")

#define LINE_BYTES 64
#define LINE(type) (LINE_BYTES / (int)sizeof(type))

// OpenCL's own prefetch() does nothing on PoCL, and on Intel's runtime is a call that spills every register.
// Both take Clang's built-in. It may be given any address, so nothing here checks bounds before prefetching.
#if defined(__x86_64__) || defined(__aarch64__) || defined(cl_intel_vec_len_hint)
#define prefetch_l1(address) __builtin_prefetch((const void *)(size_t)(address), 0, 3)
#define prefetch_l2(address) __builtin_prefetch((const void *)(size_t)(address), 0, 2)
#else
#define prefetch_l1(address) ((void)0)
#define prefetch_l2(address) ((void)0)
#endif

// Some drivers leave vloadn as a call or split it, so vectors are read through an unaligned pointer type.
typedef vec __attribute__((aligned(sizeof(real)))) unaligned_vec;
typedef JOIN(REAL, 4) __attribute__((aligned(sizeof(real)))) unaligned_four;
typedef JOIN(ushort, WIDTH) __attribute__((aligned(sizeof(bfloat)))) unaligned_shorts;

// Not convert_uint16 and the like, which some drivers' libraries put together from narrower vectors.
#define to_vec(value) __builtin_convertvector(value, vec)
#define to_words(value) __builtin_convertvector(value, words)
#define as_words JOIN(as_uint, WIDTH)
#define as_floats JOIN(as_float, WIDTH)

// Whatever the type in memory, values are reals: load_one, load_all, load_some, and the same to store.
OVERLOADED real load_one(const __global real *from) { return *from; }
OVERLOADED vec load_all(const __global real *from) { return *(const __global unaligned_vec *)from; }
OVERLOADED void store_one(real value, __global real *to) { *to = value; }
OVERLOADED void store_all(vec value, __global real *to) { *(__global unaligned_vec *)to = value; }

// PoCL's vload_halfn and vstore_halfn may fault unless the whole vector is aligned, so they get a copy that is.
OVERLOADED real load_one(const __global half *from) { return vload_half(0, from); }
OVERLOADED vec load_all(const __global half *from)
{
    const JOIN(ushort, WIDTH) bits = *(const __global unaligned_shorts *)from;
    return to_vec(JOIN(vload_half, WIDTH)(0, (const half *)&bits));
}
OVERLOADED void store_one(real value, __global half *to) { vstore_half_rte(value, 0, to); }
OVERLOADED void store_all(vec value, __global half *to)
{
    JOIN(ushort, WIDTH) bits;
    JOIN(JOIN(vstore_half, WIDTH), _rte)(value, 0, (half *)&bits);
    *(__global unaligned_shorts *)to = bits;
}

OVERLOADED real load_one(const __global bfloat *from) { return as_float((uint)*from << 16); }
OVERLOADED vec load_all(const __global bfloat *from)
{
    return to_vec(as_floats(to_words(*(const __global unaligned_shorts *)from) << 16));
}

typedef union {
    vec all;
    real lane[WIDTH];
} Lanes;

// Up to WIDTH elements that lie `stride` apart. Lanes from `count` on are zero, and are not read.
#define DEFINE_LOAD_SOME(type)                                                   \
    OVERLOADED vec load_some(const __global type *from, long stride, long count) \
    {                                                                            \
        if (stride == 1 && count >= WIDTH)                                       \
            return load_all(from);                                               \
        Lanes lanes = {0};                                                       \
        ROLLED for (int i = 0; i < count && i < WIDTH; i++)                      \
            lanes.lane[i] = load_one(from + i * stride);                         \
        return lanes.all;                                                        \
    }
DEFINE_LOAD_SOME(real)
DEFINE_LOAD_SOME(half)
DEFINE_LOAD_SOME(bfloat)

OVERLOADED void store_some(vec value, __global real *to, long count)
{
    if (count >= WIDTH) {
        store_all(value, to);
        return;
    }
    Lanes lanes = {value};
    int i = 0;
#if WIDTH > 4
    ROLLED for (; i + 4 <= count; i += 4)
        *(__global unaligned_four *)(to + i) = *(unaligned_four *)(lanes.lane + i);
#endif
    ROLLED for (; i < count; i++)
        to[i] = lanes.lane[i];
}

OVERLOADED void store_some(vec value, __global half *to, long count)
{
    if (count >= WIDTH) {
        store_all(value, to);
        return;
    }
    const Lanes lanes = {value};
    ROLLED for (int i = 0; i < count; i++)
        store_one(lanes.lane[i], to + i);
}

INLINE real sum_lanes(vec value)
{
#if WIDTH == 16
    JOIN(REAL, 8) eight = value.lo + value.hi;
#elif WIDTH == 8
    vec eight = value;
#endif
#if WIDTH >= 8
    JOIN(REAL, 4) four = eight.lo + eight.hi;
#elif WIDTH == 4
    vec four = value;
#endif
#if WIDTH >= 4
    JOIN(REAL, 2) two = four.lo + four.hi;
#else
    vec two = value;
#endif
    return two.x + two.y;
}

// Each round deals the even lanes to the upper rows and the odd lanes to the lower, which moves one bit of
// the column index into the row index.
INLINE void transpose(vec *square)
{
    UNROLLED for (int round = 1; round < WIDTH; round *= 2) {
        vec dealt[WIDTH];
        UNROLLED for (int i = 0; i < WIDTH / 2; i++) {
            dealt[i] = (vec)(square[2 * i].even, square[2 * i + 1].even);
            dealt[i + WIDTH / 2] = (vec)(square[2 * i].odd, square[2 * i + 1].odd);
        }
        UNROLLED for (int i = 0; i < WIDTH; i++)
            square[i] = dealt[i];
    }
}
