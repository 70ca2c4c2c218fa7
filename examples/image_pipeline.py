"""An image pipeline whose steps stay on the device: blur twice, find the edges, and raise their contrast.

A staged task gets its arrays where it runs, and leaves its result there. So an image goes to a device once
and comes back once, and the policy moves it between steps only if that pays.

    python examples/image_pipeline.py [timeline.html]
"""

import functools
import sys
from collections import Counter

import numpy as np
import pyopencl as cl
import pyopencl.array

import dselect as ds

SOURCE = """
#define PLACE const int x = get_global_id(0), y = get_global_id(1); if (x >= width || y >= height) return
#define AT(dy, dx) image[clamp(y + (dy), 0, height - 1) * width + clamp(x + (dx), 0, width - 1)]

__kernel void blur(__global const float *image, __global float *result, int height, int width) {
    PLACE;
    result[y * width + x] = (4 * AT(0, 0) + AT(-1, 0) + AT(1, 0) + AT(0, -1) + AT(0, 1)) / 8;
}

__kernel void edges(__global const float *image, __global float *result, int height, int width) {
    PLACE;
    result[y * width + x] = fabs(AT(1, 0) - AT(-1, 0)) + fabs(AT(0, 1) - AT(0, -1));
}

__kernel void contrast(__global const float *image, __global float *result, int height, int width) {
    PLACE;
    result[y * width + x] = AT(0, 0) / (AT(0, 0) + 0.1f);
}
"""
GROUP_WIDTH = 64  # Left to pick, PoCL compiles a kernel again for each size of image.


@functools.cache
def kernels_for(queue):
    """A kernel is not thread-safe, but a queue runs one task at a time, so one for each queue is enough."""
    return {
        kernel.function_name: kernel for kernel in cl.Program(queue.context, SOURCE).build().all_kernels()
    }


def launch(name, queue, image):
    """`image` is a PyOpenCL array that is already on this device."""
    result = cl.array.empty_like(image)
    height, width = image.shape
    threads = -(-width // GROUP_WIDTH) * GROUP_WIDTH, height
    kernel = kernels_for(queue)[name]
    kernel(queue, threads, (GROUP_WIDTH, 1), image.data, result.data, np.int32(height), np.int32(width))
    return result


def step(function):
    """A task that is `function` in NumPy, and the kernel of the same name on an OpenCL device."""
    name = function.__name__
    opencl = functools.partial(launch, name)
    return ds.Task(name, cpu=function, opencl=opencl, work=lambda image: image.size, staged=True)


def neighbours(image):
    padded = np.pad(image, 1, mode="edge")
    return padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]


@step
def blur(image):
    return (4 * image + sum(neighbours(image))) / 8


@step
def edges(image):
    above, below, left, right = neighbours(image)
    return abs(below - above) + abs(right - left)


@step
def contrast(image):
    return image / (image + 0.1)


STEPS = blur, blur, edges, contrast

images = np.random.default_rng(0).random((24, 480, 640), np.float32)
with ds.EarliestFinishPolicy() as policy, ds.Trace(policy) as trace:
    for resource in policy.resources:  # Build the kernels now, or this short run would end before they were.
        for task in STEPS:
            task.run(resource, images[0])

    results = [
        functools.reduce(lambda last, task: policy.enqueue(task, last), STEPS, image) for image in images
    ]
    for image, result in zip(images, results, strict=True):
        expected = contrast(edges(blur(blur(image))))  # Called directly, a task runs its NumPy function.
        np.testing.assert_allclose(result.result().get(), expected, atol=1e-5)  # The only copy back.

print(f"{len(images)} images finished on", dict(Counter(each.resource_name for each in results)))
if sys.argv[1:]:
    trace.save(sys.argv[1])
