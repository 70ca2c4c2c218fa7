// The arithmetic of fused functions, on the types of values.cl.
//
// CPU drivers call a library for exp, log, erf and the like, often a lane at a time. These stay in vector
// registers. They are within 3 ulp, and follow NumPy at infinities and NaN.

#ifndef EP_FUNCTIONS
#define EP_FUNCTIONS

#if STORAGE_BITS == 64
#define EP_FROM_BITS EP_WIDE(as_double)
#define EP_TO_BITS EP_WIDE(as_long)
#define EP_ONE_TO_BITS as_long
#define EP_PAIR double2
#define EP_REAL(literal) literal
#define EP_ALL_BUT_SIGN LONG_MAX
#define EP_FRACTION_BITS 52
#define EP_EXPONENT_BIAS 1023
#define EP_EPSILON DBL_EPSILON
#define EP_LEAST_NORMAL DBL_MIN
#define EP_EXP_LIMIT 750.0           // exp is infinite above it, and zero below its negative
#define EP_EXPM1_LIMIT 710.0         // just past where it overflows
#define EP_ROUNDER 0x1.8p52          // adding it leaves the nearest integer in the low bits
#define EP_LN2_HIGH 0x1.62e42feep-1  // ln 2 in two parts; the first times any exponent is exact
#define EP_LN2_LOW 0x1.a39ef35793c76p-33
#else
#define EP_FROM_BITS EP_WIDE(as_float)
#define EP_TO_BITS EP_WIDE(as_int)
#define EP_ONE_TO_BITS as_int
#define EP_PAIR float2
#define EP_REAL(literal) literal##f
#define EP_ALL_BUT_SIGN INT_MAX
#define EP_FRACTION_BITS 23
#define EP_EXPONENT_BIAS 127
#define EP_EPSILON FLT_EPSILON
#define EP_LEAST_NORMAL FLT_MIN
#define EP_EXP_LIMIT 105.0f
#define EP_EXPM1_LIMIT 89.0f
#define EP_ROUNDER 0x1.8p23f
#define EP_LN2_HIGH 0x1.62e4p-1f
#define EP_LN2_LOW 0x1.7f7d1cp-20f
#endif

// ---- Signs, bounds and rounding ----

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

// As NumPy's: NaN if either is, and the second of 0 and -0.
EP_INLINE ep_vector ep_maximum(const ep_vector x, const ep_vector y)
{
    return ((x > y) | (x != x)) ? x : y;
}

EP_INLINE ep_vector ep_minimum(const ep_vector x, const ep_vector y)
{
    return ((x < y) | (x != x)) ? x : y;
}

// Adding `rounder`, a power of two above x, pushes out the bits of x that lie below the rounder's last.
EP_INLINE ep_vector ep_round_with(const ep_vector x, const ep_vector rounder)
{
    const ep_vector magnitude = ep_abs(x);
    return ep_with_sign_of(x, magnitude < rounder ? (magnitude + rounder) - rounder : magnitude);
}

EP_INLINE ep_vector ep_rint(const ep_vector x)
{
    return ep_round_with(x, (ep_vector)(1 / EP_EPSILON));
}

// NumPy rounds to the dtype after each step. Below 2^-14, where halves are subnormal, their spacing is fixed.
EP_INLINE ep_vector ep_round_to_float16(const ep_vector x)
{
    const ep_vector power = EP_FROM_BITS(EP_TO_BITS(x) & EP_TO_BITS((ep_vector)(INFINITY)));
    const ep_vector spacing = (power < 0x1p-14f ? (ep_vector)(0x1p-14f) : power) * 0x1p-10f;
    const ep_vector overflowed = ep_with_sign_of(x, (ep_vector)(INFINITY));
    return ep_abs(x) >= 65520.0f ? overflowed : ep_round_with(x, spacing * (1 / EP_EPSILON));
}

EP_INLINE ep_vector ep_round_to_bfloat16(const ep_vector x)
{
    const EP_WIDE(uint) bits = EP_WIDE(as_uint)(EP_NARROW(x));
    const EP_WIDE(uint) nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    return x != x ? (ep_vector)(NAN) : EP_WIDEN(EP_WIDE(as_float)(nearest_even));
}

#define ep_round_to_float32(x) EP_WIDEN(EP_NARROW(x))
#define ep_round_to_bool(x) (x)

// pow(x, 0.5), which unlike sqrt is positive at -0 and at minus infinity. The sign is cleared first, as Mesa
// turns 1 / abs(sqrt(x)) into rsqrt(x).
EP_INLINE ep_vector ep_power_half(const ep_vector x)
{
    return ((x < 0) & (x != -INFINITY)) ? (ep_vector)(NAN) : sqrt(ep_abs(x));
}

// ---- Exponentials ----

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

EP_INLINE ep_vector ep_expm1(const ep_vector x)
{
    const ep_vector above = x < -40 ? (ep_vector)(-40) : x;  // from there on it rounds to -1
    ep_bits exponent;
    const ep_vector fraction = ep_reduced_expm1(ep_at_most(above, EP_EXPM1_LIMIT), &exponent);
    const ep_vector half_scale = ep_two_to_the(exponent - 1);  // as the whole may overflow too soon
    return ep_abs(x) < EP_EPSILON ? x : 2 * (fraction * half_scale + (half_scale - EP_REAL(0.5)));
}

// ---- Logarithms ----

// Splits x into 2^exponent * (1 + f), with 1 + f within a factor sqrt(2) of 1. For s = f / (2 + f), the
// logarithm of that is 2 atanh(s), a series in s^2 < 0.03. As 2 s = f - s f, the exact f can lead the sum.
EP_INLINE ep_vector ep_log(const ep_vector x)
{
    const ep_bits bits = EP_TO_BITS(x < EP_LEAST_NORMAL ? x * (1 / EP_EPSILON) : x);
    const ep_bits shift = (bits - EP_TO_BITS((ep_vector)(EP_REAL(0.7071067811865476)))) >> EP_FRACTION_BITS;
    const ep_vector f = EP_FROM_BITS(bits - (shift << EP_FRACTION_BITS)) - 1;
    const ep_vector shifted = EP_FROM_BITS(shift + EP_TO_BITS((ep_vector)(EP_ROUNDER))) - EP_ROUNDER;
    const ep_vector exponent = x < EP_LEAST_NORMAL ? shifted - EP_FRACTION_BITS : shifted;

    const ep_vector s = f / (2 + f), square = s * s;
    ep_vector series = 0;
    _Pragma("unroll") for (int power = STORAGE_BITS == 64 ? 21 : 9; power > 1; power -= 2)
        series = (series + EP_REAL(2.0) / power) * square;
    const ep_vector result = exponent * EP_LN2_HIGH + (f + (s * (series - f) + exponent * EP_LN2_LOW));

    const ep_vector outside = x == 0 ? (ep_vector)(-INFINITY) : x < 0 ? (ep_vector)(NAN) : x;
    return ((x > 0) & (x < INFINITY)) ? result : outside;
}

// What rounding takes from 1 + x is put back to first order.
EP_INLINE ep_vector ep_log1p(const ep_vector x)
{
    const ep_vector sum = 1 + x;
    const ep_vector lost = ((sum > 0) & (sum < 1 / EP_EPSILON)) ? (x - (sum - 1)) / sum : (ep_vector)(0);
    return sum == 1 ? x : ep_log(sum) + lost;
}

// ---- The error function ----

#if STORAGE_BITS == 64
#define ep_erf(x) ep_with_sign_of(x, erf(ep_abs(x)))  // the driver's is already faster than SciPy's
#else
// Three minimax fits, each weighted by its effect on the result: erf(x) / x - 1 below 1; from there,
// log2(erfc(x)); and (2^r - 1) / r for |r| <= 1/2. Past 4 it rounds to 1.
EP_INLINE ep_vector ep_erf(const ep_vector x)
{
    const ep_vector square = x * x;
    ep_vector near = square * -0.000563137815f + 0.00491754152f;
    near = near * square - 0.0267113037f;
    near = near * square + 0.112801798f;
    near = near * square - 0.37612325f;
    near = near * square + 0.128379121f;

    const ep_vector t = ep_at_most(ep_abs(x), 4) - 1;
    ep_vector power = t * -0.00165969518f + 0.0130217439f;
    power = power * t - 0.0591878556f;
    power = power * t - 1.21651936f;
    power = power * t - 3.80721235f;
    power = power * t - 2.66841674f;

    const ep_vector shifted = power + EP_ROUNDER, r = power - (shifted - EP_ROUNDER);
    ep_vector fraction = r * 0.00132647424f + 0.00967151765f;
    fraction = fraction * r + 0.0555073358f;
    fraction = fraction * r + 0.240222424f;
    fraction = fraction * r + 0.693147004f;
    const ep_vector scale = ep_two_to_the(EP_TO_BITS(shifted));  // whose shift drops the rounder's bits
    const ep_vector far = 1 - (fraction * r + 1) * scale;
    return square >= 1 ? ep_with_sign_of(x, far) : near * x + x;
}
#endif

#endif
