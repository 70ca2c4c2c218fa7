"""One image filter with a NumPy and an OpenCL implementation, auto-tuned over mixed sizes.

A thumbnail is done in NumPy before a device has started; a large image repays the trip. The policy finds
the size at which that changes. Pass `store=True` to it, and the next run starts with what this one learned.
"""

import functools
from collections import Counter, defaultdict

import numpy as np
import pyopencl as cl

import dselect as ds

# An edge-preserving blur: the more a neighbour differs, the less it counts. A work-item does eight pixels.
SOURCE = """
__kernel void blur(__global const float *padded, __global float *blurred) {
    int x = 8 * get_global_id(0), y = get_global_id(1), width = 8 * get_global_size(0);
    float8 centre = vload8(0, padded + (y + 1) * (width + 2) + x + 1), sum = 0, weights = 0;
    for (int dy = 0; dy < 3; dy++)
        for (int dx = 0; dx < 3; dx++) {
            float8 neighbour = vload8(0, padded + (y + dy) * (width + 2) + x + dx);
            float8 weight = 1 / (1 + 25 * (neighbour - centre) * (neighbour - centre));
            sum += weight * neighbour;
            weights += weight;
        }
    vstore8(sum / weights, 0, blurred + y * width + x);
}
"""


def blur_numpy(image):
    height, width = image.shape
    padded = np.pad(image, 1, mode="edge")
    neighbours = np.stack([padded[y : y + height, x : x + width] for y in range(3) for x in range(3)])
    weights = 1 / (1 + 25 * (neighbours - image) ** 2)
    return (weights * neighbours).sum(axis=0) / weights.sum(axis=0)


@functools.cache
def kernel_for(queue):
    """A kernel is not thread-safe, but a queue runs one task at a time, so one for each queue is enough."""
    return cl.Program(queue.context, SOURCE).build().blur


def blur_opencl(queue, image):
    height, width = image.shape
    flags = cl.mem_flags
    padded = np.pad(image, 1, mode="edge")
    source = cl.Buffer(queue.context, flags.READ_ONLY | flags.COPY_HOST_PTR, hostbuf=padded)
    target = cl.Buffer(queue.context, flags.WRITE_ONLY, image.nbytes)
    # Left to pick the group size, PoCL picks one for each image size, and compiles the kernel for each.
    kernel_for(queue)(queue, (width // 8, height), (2, 16), source, target)
    blurred = np.empty_like(image)
    cl.enqueue_copy(queue, blurred, target)  # Blocking is fine: each queue has a thread of its own.
    return blurred


def whole_groups(resource, image):
    """Returns the reason why this image cannot go to this resource, if there is one."""
    if isinstance(resource, cl.CommandQueue) and any(side % 16 for side in image.shape):
        return "needs sides that are multiples of 16"
    return None


blur = ds.Task(
    "blur", cpu=blur_numpy, opencl=blur_opencl, work=lambda image: image.size, accepts=whole_groups
)

generator = np.random.default_rng(0)
resources = ds.discover()
names = {id(resource): name for name, resource in resources.items()}
chosen = defaultdict(Counter)

with ds.AutoTunePolicy(resources) as policy:
    for side in generator.choice([16, 48, 100, 256, 512], 120):
        image = generator.random((side, side), dtype=np.float32)
        job = policy.submit(blur, image)
        np.testing.assert_allclose(job.result(), blur_numpy(image), rtol=1e-5)
        chosen[side][names[id(job.resource)]] += 1

for side, counts in sorted(chosen.items()):
    print(f"{side:4} x {side:<4}", dict(counts))
