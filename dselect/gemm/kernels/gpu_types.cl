// The GPU kernels' number types: `storage` is what they read, `real` what they sum in, `result` what they write.
// Needs STORAGE_BITS, STORAGE_IS_BFLOAT and RESULT_IS_HALF. The 16-bit types are only loaded and stored, which
// every device can do without an extension.

#undef always_inline  // programs.py turns it off under Oclgrind, which these kernels do not need.
#define INLINE static inline __attribute__((always_inline))

#if STORAGE_BITS == 64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define REAL double
#else
#define REAL float
#endif
typedef REAL real;

#if STORAGE_IS_BFLOAT
typedef ushort storage;  // The upper half of a float.
#define LOAD(array, at) as_float((uint)(array)[at] << 16)
#elif STORAGE_BITS == 16
typedef half storage;
#define LOAD(array, at) vload_half(0, (array) + (at))
#else
typedef real storage;
#define LOAD(array, at) ((array)[at])
#endif

#if RESULT_IS_HALF
typedef half result;
#define STORE(array, at, value) vstore_half(value, 0, (array) + (at))
#else
typedef real result;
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
