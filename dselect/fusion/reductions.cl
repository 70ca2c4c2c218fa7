// The kinds of reduction along a row, and how partial results meet. Follows functions.cl.

#ifndef EP_REDUCTIONS
#define EP_REDUCTIONS

// The threads that share a row: a work-group on a GPU (a power of two), and one on a CPU.
#ifndef ROW_THREADS
#define ROW_THREADS 1
#endif
#define EP_THREAD (ROW_THREADS > 1 ? (int)get_local_id(0) : 0)
#define EP_STEP (ROW_THREADS * EPILOGUE_WIDTH)  // from one of a thread's vectors to its next

enum { EP_SUM, EP_MEAN, EP_MAX, EP_MIN };

EP_INLINE ep_real ep_neutral(const int kind)
{
    return kind == EP_MAX ? -INFINITY : kind == EP_MIN ? INFINITY : 0;
}

// For vectors and for single values. As in NumPy, a NaN wins.
#define EP_COMBINE(kind, total, x)                                \
    (kind == EP_MAX   ? ((x > total) | (x != x)) ? x : total      \
     : kind == EP_MIN ? ((x < total) | (x != x)) ? x : total      \
                      : total + x)

// The first `count` lanes, and in the others what changes no result.
EP_INLINE ep_vector ep_first_lanes(const int kind, const ep_vector x, const int count)
{
    const ep_real lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return EP_VLOAD(lane_numbers) < (ep_real)count ? x : (ep_vector)(ep_neutral(kind));
}

// Kahan's summation. `excess` is what rounding has added to the total, which means nothing at infinity.
EP_INLINE ep_vector ep_add_compensated(const ep_vector total, const ep_vector x, ep_vector *excess)
{
    const ep_vector corrected = x - *excess, sum = total + corrected;
    *excess = ep_abs(sum) < INFINITY ? (sum - total) - corrected : (ep_vector)(0);
    return sum;
}

#if STORAGE_BITS == 64
#define EP_HALVE(kind, width, half_width) EP_HALVE_AS(EP_JOIN(double, half_width), kind, width, half_width)
#else
#define EP_HALVE(kind, width, half_width) EP_HALVE_AS(EP_JOIN(float, half_width), kind, width, half_width)
#endif
#define EP_HALVE_AS(type, kind, width, half_width) \
    const type x##half_width = EP_COMBINE(kind, x##width.lo, x##width.hi)

EP_INLINE ep_real ep_across_lanes(const int kind, const ep_vector EP_WIDE(x))
{
#if EPILOGUE_WIDTH >= 16
    EP_HALVE(kind, 16, 8);
#endif
#if EPILOGUE_WIDTH >= 8
    EP_HALVE(kind, 8, 4);
#endif
#if EPILOGUE_WIDTH >= 4
    EP_HALVE(kind, 4, 2);
#endif
#if EPILOGUE_WIDTH >= 2
    EP_HALVE(kind, 2, );
#endif
    return x;
}

// Every thread gets the result. The order is fixed, so results repeat exactly.
EP_INLINE ep_real ep_across_threads(const int kind, ep_real x, __local ep_real *shared)
{
#if ROW_THREADS > 1
    const int thread = EP_THREAD;
    shared[thread] = x;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int distance = ROW_THREADS / 2; distance > 0; distance /= 2) {
        if (thread < distance)
            shared[thread] = EP_COMBINE(kind, shared[thread], shared[thread + distance]);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    x = shared[0];
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    return x;
}

#endif
