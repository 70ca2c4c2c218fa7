// The GPU kernels' two number types: `storage`, as the host has it, and `real`, which sums are kept in.
// Needs STORAGE_BITS. Halves are only loaded and stored, which every device can do without cl_khr_fp16.

#undef always_inline  // programs.py turns it off under Oclgrind, which these kernels do not need.
#define INLINE static inline __attribute__((always_inline))

#if STORAGE_BITS == 64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define REAL double
#else
#define REAL float
#endif
typedef REAL real;

#if STORAGE_BITS == 16
typedef half storage;
#define LOAD(array, at) vload_half(0, (array) + (at))
#define STORE(array, at, value) vstore_half(value, 0, (array) + (at))
#else
typedef real storage;
#define LOAD(array, at) ((array)[at])
#define STORE(array, at, value) ((array)[at] = (value))
#endif

// One byte for each `block` x `block` square of a matrix. Without `live`, every square is live.
typedef struct {
    __global const uchar *live;
    uint block, columns;
} Mask;

INLINE bool is_live(const Mask *mask, const uint row, const uint column)
{
    return !mask->live || mask->live[(ulong)(row / mask->block) * mask->columns + column / mask->block];
}
