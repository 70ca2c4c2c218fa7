"""An adapter: each resource is an object of your own, with a device's queue, program and buffers.

The policy finds the queue through `adapter`, and the launcher is handed the whole object.
"""

import sys

import numpy as np
import pyopencl as cl

import dselect as ds

SOURCE = """
__kernel void scale(__global const float *signal, __global float *scaled, float gain) {
    size_t i = get_global_id(0);
    scaled[i] = gain * signal[i];
}
"""


class Station:
    """What one device keeps between tasks."""

    def __init__(self, queue, signal):
        flags = cl.mem_flags
        self.queue = queue
        self.kernel = cl.Program(queue.context, SOURCE).build().scale
        self.signal = cl.Buffer(queue.context, flags.READ_ONLY | flags.COPY_HOST_PTR, hostbuf=signal)
        self.scaled = cl.Buffer(queue.context, flags.WRITE_ONLY, signal.nbytes)


def launch(station, gain, out):
    """Enqueues and returns. Launchers on one queue take turns, so they can share its kernel and buffers."""
    station.kernel(station.queue, out.shape, None, station.signal, station.scaled, np.float32(gain))
    return cl.enqueue_copy(station.queue, out, station.scaled, is_blocking=False)


signal = np.linspace(-1, 1, 1 << 16, dtype=np.float32)
stations = {name: Station(queue, signal) for name, queue in ds.discover().items() if name != "cpu"}
if not stations:
    print("This example needs an OpenCL device; `dselect devices` says how to get one.")
    sys.exit()

outputs = np.empty((8, signal.size), np.float32)
with ds.DynamicLoadPolicy(stations, adapter=lambda station: station.queue) as policy:
    jobs = [policy.submit(launch, gain, out) for gain, out in enumerate(outputs)]
    for gain, job in enumerate(jobs):
        job.result()
        np.testing.assert_allclose(outputs[gain], gain * signal)

print({name: stats.completed for name, stats in policy.stats().items()})
