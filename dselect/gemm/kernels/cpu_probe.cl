// Asks the processor whether it has AVX512_BF16. A compiler that does not target x86 directly, as Intel's
// does not, takes no assembly, and so answers no.
__kernel void has_bfloat_dot(__global uint *answer, long offset)
{
    uint features = 0;
#if defined(__x86_64__) && defined(__AVX512VL__)
    uint b, c, d;
    __asm__("cpuid" : "=a"(features), "=b"(b), "=c"(c), "=d"(d) : "a"(7), "c"(1));
#endif
    answer[offset] = features >> 5 & 1;
}
