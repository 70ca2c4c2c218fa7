// Copies a strided array into a dense, row-major one. Each work-item takes one element of `item_bytes` bytes.
// `layout` holds the length of each axis and its stride in bytes, the last axis first.
kernel void gather(global const uchar *source, long offset, constant long *layout, int axes, int item_bytes,
                   global uchar *dense)
{
    const long element = get_global_id(0);
    long rest = element;
    for (int axis = 0; axis < axes; ++axis) {
        offset += rest % layout[2 * axis] * layout[2 * axis + 1];
        rest /= layout[2 * axis];
    }
    for (int byte = 0; byte < item_bytes; ++byte)
        dense[element * item_bytes + byte] = source[offset + byte];
}
