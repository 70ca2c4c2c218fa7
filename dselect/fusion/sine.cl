// Sine and cosine for fused functions, within 3 ulp at any size. Follows functions.cl.

#ifndef EP_SINE
#define EP_SINE

// The bits of 2 / pi, from 64 places before the point.
__constant ulong ep_two_over_pi[] = {
    0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
    0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484, 0xe99c7026b45f7e41,
    0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7,
    0x4f463f669e5fea2d, 0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab,
};

// The upper word of a pair, shifted left. Two shifts would become an intrinsic that Oclgrind lacks.
EP_INLINE ulong ep_shift_pair(const ulong high, const ulong low, const int places)
{
    return (high << places) + mul_hi(low, 1UL << places);
}

EP_INLINE ulong ep_bits_of_two_over_pi(const int from)
{
    return ep_shift_pair(ep_two_over_pi[from / 64], ep_two_over_pi[from / 64 + 1], from % 64);
}

// Copies all over an unrolled store would spill registers. In the row kernel, a call would.
#ifdef ROW_THREADS
#define EP_SELDOM EP_INLINE
#else
#define EP_SELDOM static __attribute__((noinline))
#endif

// Payne and Hanek's reduction of a large x, in whole numbers: of 2 / pi it takes only the bits that do not
// give whole circles. Returns the nearest number of quarter turns, modulo 4, and what is left in radians.
// Drivers have this too, but PoCL 3.1 spoils the other lanes with it, and Rusticl gets doubles wrong.
EP_SELDOM EP_PAIR ep_reduce_large_angle(const ep_real x)
{
    const ulong bits = EP_ONE_TO_BITS(x) & EP_ALL_BUT_SIGN, one = 1UL << EP_FRACTION_BITS;
    const ulong digits = one | (bits & (one - 1));
    const int from = (int)(bits >> EP_FRACTION_BITS) - EP_EXPONENT_BIAS - EP_FRACTION_BITS + 62;
    const ulong middle = ep_bits_of_two_over_pi(from + 64);
    const ulong carried = mul_hi(digits, ep_bits_of_two_over_pi(from + 128)), low = digits * middle + carried;
    const ulong high = digits * ep_bits_of_two_over_pi(from) + mul_hi(digits, middle) + (low < carried);
    const ep_real rest = (ep_real)(long)ep_shift_pair(high, low, 2) + (ep_real)(low << 2) * 0x1p-64f;
    const EP_PAIR reduced = {(high + (1UL << 61)) >> 62, rest * (EP_REAL(1.5707963267948966) * 0x1p-64f)};
    return x < 0 ? -reduced : reduced;
}

// pi / 2 in four parts. Up to the limit, the products of the first three with the number of turns are exact.
#if STORAGE_BITS == 64
#define EP_SINE_LIMIT 0x1p20
#define EP_QUARTER_TURN {0x1.921fb544p0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69, 0x1.b839a252049c1p-104}
#else
#define EP_SINE_LIMIT 0x1p13f
#define EP_QUARTER_TURN {0x1.92p0f, 0x1.fb4p-12f, 0x1.444p-24f, 0x1.68c234p-39f}
#endif

// sin(x + quarter_turns * pi / 2), for 0 or 1 quarter turns, by Taylor's series within pi / 4 of zero.
EP_INLINE ep_vector ep_sine(const ep_vector x, const int quarter_turns)
{
    const ep_real part[] = EP_QUARTER_TURN;
    ep_vector turns = (x * EP_REAL(0.6366197723675814) + EP_ROUNDER) - EP_ROUNDER;
    ep_vector r = x - turns * part[0] - turns * part[1] - turns * part[2] - turns * part[3];
    if (any((ep_bits)(ep_abs(x) > EP_SINE_LIMIT) << (8 * sizeof(ep_real) - 1))) {
        union { ep_vector all; ep_real lane[EPILOGUE_WIDTH]; } xs = {x}, all_turns = {turns}, rests = {r};
        EP_ROLLED for (int i = 0; i < EPILOGUE_WIDTH; i++)
            if (fabs(xs.lane[i]) > EP_SINE_LIMIT && fabs(xs.lane[i]) < INFINITY) {
                const EP_PAIR reduced = ep_reduce_large_angle(xs.lane[i]);
                all_turns.lane[i] = reduced.x, rests.lane[i] = reduced.y;
            }
        turns = all_turns.all, r = rests.all;
    }
    const ep_vector square = r * r;
    ep_vector odd = 1, even = 1;
    _Pragma("unroll") for (int n = STORAGE_BITS == 64 ? 16 : 10; n > 2; n -= 2) {
        odd = 1 - square * (EP_REAL(1.0) / (n * (n + 1))) * odd;
        even = 1 - square * (EP_REAL(1.0) / (n * (n - 1))) * even;
    }
    const ep_vector sine = square == 0 ? r : r - r * square * (EP_REAL(1.0) / 6) * odd;
    const ep_vector cosine = 1 - square * EP_REAL(0.5) * even;
    const ep_bits quadrant = EP_TO_BITS(turns + EP_ROUNDER) + quarter_turns;
    const ep_vector of_quadrant = (quadrant & 1) != 0 ? cosine : sine;
    return (quadrant & 2) != 0 ? -of_quadrant : of_quadrant;
}

#define ep_sin(x) ep_sine(x, 0)
#define ep_cos(x) ep_sine(x, 1)

#endif
