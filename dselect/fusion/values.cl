// The types of a fused function, and its loads and stores. functions.cl has its arithmetic, and source.py
// follows both with
//
//   ep_vector epilogue(z, z2, batch, row, column, count EPILOGUE_PARAMS)
//
// where z holds `count` (at least 1) valid columns from `column`, and z2 the same from column + n / 2, which
// only a GATED function reads. EPILOGUE_ARGS passes the parameters on, and EPILOGUE_CONTIGUOUS tests that
// every captured array has unit stride along its rows.
//
// Needs STORAGE_BITS (with 64 it computes in double, otherwise in float) and EPILOGUE_WIDTH (1, 2, 4, 8 or
// 16). It relies on IEEE arithmetic: do not build it with -cl-fast-relaxed-math.

#ifndef EP_VALUES
#define EP_VALUES

#define EP_INLINE static inline __attribute__((always_inline))
#define EP_ROLLED _Pragma("unroll 1")
#define EP_PASTE(a, b) a##b
#define EP_JOIN(a, b) EP_PASTE(a, b)

#if EPILOGUE_WIDTH == 1
#define EP_WIDE(name) name
#define EP_VLOAD(pointer) (*(pointer))
#define EP_VSTORE(value, pointer) (*(pointer) = (value))
#else
#define EP_WIDE(name) EP_JOIN(name, EPILOGUE_WIDTH)
#define EP_VLOAD(pointer) EP_WIDE(vload)(0, pointer)
#define EP_VSTORE(value, pointer) EP_WIDE(vstore)(value, 0, pointer)
#endif

#if STORAGE_BITS == 64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double ep_real;
typedef EP_WIDE(double) ep_vector;
typedef EP_WIDE(long) ep_bits;
#define EP_CONVERT EP_WIDE(convert_double)
#define EP_NARROW EP_WIDE(convert_float)
#define EP_WIDEN EP_CONVERT
#else
typedef float ep_real;
typedef EP_WIDE(float) ep_vector;
typedef EP_WIDE(int) ep_bits;
#define EP_CONVERT EP_WIDE(convert_float)
#define EP_NARROW
#define EP_WIDEN
#endif

// Some drivers leave vloadn as a call or split it, so whole vectors go through an unaligned pointer type.
typedef ep_vector __attribute__((aligned(sizeof(ep_real)))) ep_unaligned;

#define EP_BOOL(condition) ((condition) ? (ep_vector)(1) : (ep_vector)(0))

// ---- Arrays of each dtype ----

// Defines ep_load_<dtype> for up to a vector of elements `stride` apart. Lanes from `count` on are zero.
#define EP_DEFINE_LOAD(dtype, one, whole_vector)                                                            \
    EP_INLINE ep_real ep_load_one_##dtype(__global const ep_##dtype##_t *from) { return one; }              \
    EP_INLINE ep_vector ep_load_##dtype(__global const ep_##dtype##_t *from, long stride, int count)        \
    {                                                                                                       \
        if (EPILOGUE_WIDTH == 1 || (count >= EPILOGUE_WIDTH && stride == 1))                                \
            return whole_vector;                                                                            \
        ep_real lanes[EPILOGUE_WIDTH] = {0};                                                                \
        EP_ROLLED for (int i = 0; i < count && i < EPILOGUE_WIDTH; i++)                                     \
            lanes[i] = ep_load_one_##dtype(from + i * stride);                                              \
        return EP_VLOAD(lanes);                                                                             \
    }

// Defines ep_store_<dtype> for the first `count` lanes, whose values that dtype holds exactly.
#define EP_DEFINE_STORE(dtype, one, whole_vector)                                                           \
    EP_INLINE void ep_store_##dtype(ep_vector values, __global ep_##dtype##_t *to, int count)               \
    {                                                                                                       \
        if (EPILOGUE_WIDTH == 1 || count >= EPILOGUE_WIDTH) {                                               \
            whole_vector;                                                                                   \
            return;                                                                                         \
        }                                                                                                   \
        ep_real lanes[EPILOGUE_WIDTH];                                                                      \
        EP_VSTORE(values, lanes);                                                                           \
        EP_ROLLED for (int i = 0; i < count; i++, to++) {                                                   \
            const ep_real value = lanes[i];                                                                 \
            one;                                                                                            \
        }                                                                                                   \
    }

#define EP_ELEMENT(dtype) EP_JOIN(EP_JOIN(ep_, dtype), _t)
#define EP_LOAD(dtype) EP_JOIN(ep_load_, dtype)
#define EP_STORE(dtype) EP_JOIN(ep_store_, dtype)

#define ep_bool_t uchar
#define ep_bfloat16_t ushort  // the upper half of a float
#define ep_float16_t half     // only ever behind a pointer, which needs no extension
#define ep_float32_t float
#define ep_float64_t double

EP_DEFINE_LOAD(bool, *from, EP_CONVERT(EP_VLOAD(from)))

#if EPILOGUE_WIDTH == 1
#define ep_load_halves(from) vload_half(0, from)
#define ep_store_halves(values, to) vstore_half(values, 0, to)
#else
// PoCL's vload_halfn and vstore_halfn may fault unless the whole vector is aligned, so they get a copy that is.
typedef EP_WIDE(ushort) __attribute__((aligned(2))) ep_unaligned_halves;

EP_INLINE EP_WIDE(float) ep_load_halves(__global const half *from)
{
    const EP_WIDE(ushort) bits = *(__global const ep_unaligned_halves *)from;
    return EP_WIDE(vload_half)(0, (const half *)&bits);
}

EP_INLINE void ep_store_halves(EP_WIDE(float) values, __global half *to)
{
    EP_WIDE(ushort) bits;
    EP_WIDE(vstore_half)(values, 0, (half *)&bits);
    *(__global ep_unaligned_halves *)to = bits;
}
#endif
EP_DEFINE_LOAD(float16, vload_half(0, from), EP_WIDEN(ep_load_halves(from)))
EP_DEFINE_STORE(float16, vstore_half((float)value, 0, to), ep_store_halves(EP_NARROW(values), to))

EP_DEFINE_LOAD(bfloat16, as_float((uint)*from << 16),
               EP_WIDEN(EP_WIDE(as_float)(EP_WIDE(convert_uint)(EP_VLOAD(from)) << 16)))
EP_DEFINE_STORE(bfloat16, *to = as_uint((float)value) >> 16,
                EP_VSTORE(EP_WIDE(convert_ushort)(EP_WIDE(as_uint)(EP_NARROW(values)) >> 16), to))

#if STORAGE_BITS == 64
EP_DEFINE_LOAD(float32, *from, EP_WIDEN(EP_VLOAD(from)))
EP_DEFINE_STORE(float32, *to = value, EP_VSTORE(EP_NARROW(values), to))
EP_DEFINE_LOAD(float64, *from, *(__global const ep_unaligned *)from)
EP_DEFINE_STORE(float64, *to = value, *(__global ep_unaligned *)to = values)
#else
EP_DEFINE_LOAD(float32, *from, *(__global const ep_unaligned *)from)
EP_DEFINE_STORE(float32, *to = value, *(__global ep_unaligned *)to = values)
#endif

// ---- Captured arrays ----

// A kernel whose batch has several axes defines its own way to find a matrix.
#ifndef EP_BATCH
#define EP_BATCH long
#define EP_BATCH_OFFSET(batch, stride) ((batch) * (stride))
#endif

#define EP_ROW(name) (name + name##_offset + EP_BATCH_OFFSET(batch, name##_batch) + row * name##_row)
#define EP_PER_ROW(dtype, name) ((ep_vector)(ep_load_one_##dtype(EP_ROW(name))))
#define EP_ARRAY(dtype, name) ep_load_##dtype(EP_ROW(name) + column * name##_column, name##_column, count)

#endif
