// Helpers for fused epilogues. source.py follows them with GATED, EPILOGUE_PARAMS, EPILOGUE_ARGS,
// EPILOGUE_CONTIGUOUS (a test that every captured array has unit stride along its rows) and
//
//   ep_vector epilogue(z, z2, batch, row, column, count EPILOGUE_PARAMS)
//
// where z holds alpha * a @ b + beta * c for `count` (at least 1) valid columns from `column`, and z2 the
// same from column + n / 2, which only a gated epilogue reads.
//
// Needs STORAGE_BITS (16, 32 or 64) and EPILOGUE_WIDTH (1, 2, 4, 8 or 16). It relies on IEEE arithmetic:
// do not build it with -cl-fast-relaxed-math.

#define EP_INLINE static inline __attribute__((always_inline))
#define EP_PASTE(a, b) a##b
#define EP_JOIN(a, b) EP_PASTE(a, b)

#if EPILOGUE_WIDTH == 1
#define EP_WIDE(name) name
#define EP_VLOAD(pointer) (*(pointer))
#else
#define EP_WIDE(name) EP_JOIN(name, EPILOGUE_WIDTH)
#define EP_VLOAD(pointer) EP_WIDE(vload)(0, pointer)
#endif

#if STORAGE_BITS == 64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double ep_real;
typedef EP_WIDE(double) ep_vector;
typedef EP_WIDE(long) ep_bits;
#define EP_CONVERT EP_WIDE(convert_double)
#define EP_FROM_BITS EP_WIDE(as_double)
#define EP_TO_BITS EP_WIDE(as_long)
#define EP_REAL(literal) literal
#define EP_ALL_BUT_SIGN LONG_MAX
#define EP_FRACTION_BITS 52
#define EP_EXPONENT_BIAS 1023
#define EP_EXP_LIMIT 750.0              // exp is infinite above it, and zero below its negative
#define EP_ROUNDER 0x1.8p52             // adding it leaves the nearest integer in the low bits
#define EP_LN2_HIGH 0x1.62e42feep-1     // ln 2 in two parts; the first times any exponent is exact
#define EP_LN2_LOW 0x1.a39ef35793c76p-33
#else
typedef float ep_real;
typedef EP_WIDE(float) ep_vector;
typedef EP_WIDE(int) ep_bits;
#define EP_CONVERT EP_WIDE(convert_float)
#define EP_FROM_BITS EP_WIDE(as_float)
#define EP_TO_BITS EP_WIDE(as_int)
#define EP_REAL(literal) literal##f
#define EP_ALL_BUT_SIGN INT_MAX
#define EP_FRACTION_BITS 23
#define EP_EXPONENT_BIAS 127
#define EP_EXP_LIMIT 105.0f
#define EP_ROUNDER 0x1.8p23f
#define EP_LN2_HIGH 0x1.62e4p-1f
#define EP_LN2_LOW 0x1.7f7d1cp-20f
#endif

#define EP_BOOL(condition) ((condition) ? (ep_vector)(1) : (ep_vector)(0))

// ---- Captured arrays ----

#define EP_ROW(name) (name##_offset + batch * name##_batch + row * name##_row)
#define EP_PER_ROW(type, name) ((ep_vector)(EP_ONE_##type(name, EP_ROW(name))))
#define EP_ARRAY(type, name) ep_load_##type(name, EP_ROW(name) + column * name##_column, name##_column, count)

#define EP_ONE_uchar(array, at) ((ep_real)(array)[at])
#define EP_ONE_half(array, at) vload_half(0, (array) + (at))
#define EP_ONE_float(array, at) (array)[at]
#define EP_ONE_double(array, at) (array)[at]

#define EP_DEFINE_LOAD(type, whole_vector)                                                                  \
    EP_INLINE ep_vector ep_load_##type(__global const type *array, const long at, const long stride,        \
                                       const int count)                                                     \
    {                                                                                                       \
        if (EPILOGUE_WIDTH == 1 || (count >= EPILOGUE_WIDTH && stride == 1))                                \
            return whole_vector;                                                                            \
        ep_real lanes[EPILOGUE_WIDTH] = {0};                                                                \
        _Pragma("unroll 1") for (int i = 0; i < count && i < EPILOGUE_WIDTH; i++)                           \
            lanes[i] = EP_ONE_##type(array, at + i * stride);                                               \
        return EP_VLOAD(lanes);                                                                             \
    }

EP_DEFINE_LOAD(uchar, EP_CONVERT(EP_VLOAD(array + at)))
#if STORAGE_BITS == 64
EP_DEFINE_LOAD(double, EP_VLOAD(array + at))
#else
EP_DEFINE_LOAD(float, EP_VLOAD(array + at))
#endif
#if STORAGE_BITS == 16
EP_DEFINE_LOAD(half, EP_WIDE(vload_half)(0, array + at))
#endif

// ---- Arithmetic ----
// CPU drivers call a library for exp and tanh, often a lane at a time. These stay in vector registers,
// and are within the 3 and 5 ulp that OpenCL allows its own.

EP_INLINE ep_vector ep_abs(const ep_vector x)
{
    return EP_FROM_BITS(EP_TO_BITS(x) & EP_ALL_BUT_SIGN);
}

EP_INLINE ep_vector ep_with_sign_of(const ep_vector x, const ep_vector magnitude)
{
    return EP_FROM_BITS(EP_TO_BITS(magnitude) | (EP_TO_BITS(x) & ~EP_ALL_BUT_SIGN));
}

// Unlike fmin, it keeps a NaN.
EP_INLINE ep_vector ep_at_most(const ep_vector x, const ep_real limit)
{
    return x > limit ? (ep_vector)(limit) : x;
}

EP_INLINE ep_vector ep_two_to_the(const ep_bits exponent)
{
    return EP_FROM_BITS((exponent + EP_EXPONENT_BIAS) << EP_FRACTION_BITS);
}

// Splits x into exponent * ln 2 + r, and returns exp(r) - 1. As |r| <= ln(2) / 2, the first Taylor term
// left out is under a tenth of an ulp of exp(r).
EP_INLINE ep_vector ep_reduced_expm1(const ep_vector x, ep_bits *exponent)
{
    const ep_vector shifted = x * EP_REAL(1.4426950408889634) + EP_ROUNDER;
    const ep_vector whole = shifted - EP_ROUNDER;
    const ep_vector r = x - whole * EP_LN2_HIGH - whole * EP_LN2_LOW;
    *exponent = EP_TO_BITS(shifted) - EP_TO_BITS((ep_vector)(EP_ROUNDER));
#if STORAGE_BITS == 64
    ep_vector sum = (ep_vector)(1.0 / 6227020800.0);
    sum = sum * r + 1.0 / 479001600.0;
    sum = sum * r + 1.0 / 39916800.0;
    sum = sum * r + 1.0 / 3628800.0;
    sum = sum * r + 1.0 / 362880.0;
    sum = sum * r + 1.0 / 40320.0;
    sum = sum * r + 1.0 / 5040.0;
#else
    ep_vector sum = (ep_vector)(1.0f / 5040.0f);
#endif
    sum = sum * r + EP_REAL(1.0) / 720;
    sum = sum * r + EP_REAL(1.0) / 120;
    sum = sum * r + EP_REAL(1.0) / 24;
    sum = sum * r + EP_REAL(1.0) / 6;
    sum = sum * r + EP_REAL(0.5);
    return sum * (r * r) + r;
}

EP_INLINE ep_vector ep_exp(const ep_vector x)
{
    const ep_vector above = x < -EP_EXP_LIMIT ? (ep_vector)(-EP_EXP_LIMIT) : x;
    ep_bits exponent;
    const ep_vector fraction = ep_reduced_expm1(ep_at_most(above, EP_EXP_LIMIT), &exponent) + 1;
    // Scaling twice reaches the subnormal numbers and infinity, which no single power of two can.
    const ep_bits first = exponent >> 1;
    return fraction * ep_two_to_the(first) * ep_two_to_the(exponent - first);
}

// tanh |x| = e / (e + 2) for e = exp(2 |x|) - 1, which cancels nothing near zero. Past 20 it rounds to 1.
EP_INLINE ep_vector ep_tanh(const ep_vector x)
{
    ep_bits exponent;
    const ep_vector fraction = ep_reduced_expm1(2 * ep_at_most(ep_abs(x), 20), &exponent);
    const ep_vector scale = ep_two_to_the(exponent);
    const ep_vector e = fraction * scale + (scale - 1);
    return ep_with_sign_of(x, e / (e + 2));
}

#if STORAGE_BITS == 16
// The nearest half-precision number, as NumPy has after each step. Adding 2^13 times x's own power of two
// pushes out the 13 bits that a half lacks; below 2^-14, where halves are subnormal, the spacing is fixed.
EP_INLINE ep_vector ep_round_to_half(const ep_vector x)
{
    const ep_vector magnitude = ep_abs(x);
    const ep_vector power = EP_FROM_BITS(EP_TO_BITS(x) & 0x7f800000);
    const ep_vector rounder = (power < 0x1p-14f ? (ep_vector)(0x1p-14f) : power) * 0x1p13f;
    const ep_vector rounded = (magnitude + rounder) - rounder;
    return ep_with_sign_of(x, magnitude >= 65520.0f ? (ep_vector)(INFINITY) : rounded);
}
#endif
