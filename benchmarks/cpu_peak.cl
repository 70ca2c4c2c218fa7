// Nothing but multiply-adds on registers: the speed that no matrix product on this processor can pass.
// It follows the library's vectors.cl. CHAINS must be enough to hide the instruction's latency.

KERNEL void peak(__global real *out, real factor, int steps)
{
    vec chains[CHAINS];
    UNROLLED for (int i = 0; i < CHAINS; i++)
        chains[i] = i + factor;
    ROLLED for (int step = 0; step < steps; step++)
        UNROLLED for (int i = 0; i < CHAINS; i++)
            chains[i] = chains[i] * factor + 1;
    vec total = 0;
    UNROLLED for (int i = 0; i < CHAINS; i++)
        total += chains[i];
    store_all(total, out + get_global_id(0) * WIDTH);
}
