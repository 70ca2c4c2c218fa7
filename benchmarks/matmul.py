"""`matmul` against NumPy, as a user calls it: its own choice of device, and all of its overhead.

python benchmarks/matmul.py [tiny] [plain] [special] [launch] [split]
"""

import statistics
import sys
import time
import timeit
from functools import partial
from unittest import mock

import numpy as np
from harness import Figure, describe_machine, interleaved, print_figures, read_rows

import dselect as ds
from dselect.gemm import matmul, resident

WARM_UP_CALLS = 3
SHAPES = 12
LEAST_FLOPS, MOST_FLOPS = 1e8, 1.2e10

generator = np.random.default_rng(0)


def normal(*shape, dtype="f4"):
    return generator.standard_normal(shape, "f4").astype(dtype)


def warm(call):
    for _ in range(WARM_UP_CALLS):
        call()
    return call


def tiny():
    """Must come first, to see whether a driver has started."""
    bias = normal(16)
    cases = {
        "4 x 4": (normal(4, 4), normal(4, 4), {}),
        "32 x 32 in float64": (normal(32, 32, dtype="f8"), normal(32, 32, dtype="f8"), {}),
        "two vectors": (normal(100), normal(100), {}),
        "a batch of 8 x 8": (normal(10, 8, 8), normal(10, 8, 8), {}),
        "16 x 16 with an epilogue": (normal(16, 16), normal(16, 16), {"epilogue": lambda z: z + bias}),
    }
    for name, (a, b, options) in cases.items():
        epilogue = options.get("epilogue")
        numpys = (lambda a=a, b=b, f=epilogue: f(np.matmul(a, b))) if epilogue else partial(np.matmul, a, b)
        ours, theirs = (
            min(timeit.repeat(f, number=2000, repeat=5)) for f in (partial(matmul, a, b, **options), numpys)
        )
        yield Figure(f"Added to {name}", (ours - theirs) / 2000 * 1e6, at_most=5, unit=" us")
    yield Figure("Drivers imported by those", int("pyopencl" in sys.modules), at_most=0, unit="")


def plain():
    """Shapes spread evenly, by flops, over DeepBench's, with the products that only just count."""
    started = time.perf_counter()
    ds.discover()  # or it would fall on whichever shape is running when matmul first needs it
    yield Figure("Discovery, once per process", time.perf_counter() - started, unit=" s")
    shapes = {
        (int(row["m"]), int(row["n"]), int(row["k"])) for row in read_rows("deepbench_gemm_problems.csv")
    }
    shapes = sorted(
        (s for s in shapes if LEAST_FLOPS < 2 * np.prod(s) < MOST_FLOPS), key=lambda s: (np.prod(s), s)
    )
    for m, n, k in [(560, 560, 560), (8192, 1, 4096), *shapes[:: len(shapes) // SHAPES]]:
        a, b = normal(m, k), normal(k, n)
        numpys = partial(np.matmul, a, b)
        seconds = mean_seconds({"numpy": numpys, "ours": warm(partial(matmul, a, b)), "again": numpys})
        yield Figure(
            f"Warm matmul, {m} x {n} x {k}",
            (seconds["numpy"] + seconds["again"]) / 2 / seconds["ours"],
            at_least=0.95 if seconds["numpy"] > 1e-3 else None,
            note=f"NumPy takes {seconds['numpy'] * 1e3:.2f} ms, and is "
            f"{seconds['numpy'] / seconds['again']:.2f}x as fast as itself",
        )


def mean_seconds(contestants, rounds=24, turn_seconds=0.02):
    """Means, so that the policy's looks at other devices count. Short turns share out the noise."""
    seconds, calls = dict.fromkeys(contestants, 0.0), dict.fromkeys(contestants, 0)
    for _ in range(rounds):
        for name, call in contestants.items():
            started = time.perf_counter()
            while (elapsed := time.perf_counter() - started) < turn_seconds:
                call()
                calls[name] += 1
            seconds[name] += elapsed
    return {name: seconds[name] / calls[name] for name in contestants}


def special():
    """Whether matmul, left to itself, gets what the fused, sparse and half-precision kernels offer."""
    bias = normal(2048)

    def swiglu(z):
        gate, up = np.split(z * 0.1 + bias, 2, axis=-1)
        return gate / (1 + np.exp(-gate)) * up

    def race(name, numpys, ours, at_least):
        seconds = interleaved({"numpy": numpys, "ours": warm(ours)})
        return Figure(name, seconds["numpy"] / seconds["ours"], at_least=at_least)

    for k in 64, 256:
        a, b = normal(4096, k), normal(k, 2048)
        fused = partial(matmul, a, b, epilogue=swiglu)
        yield race(
            f"SwiGLU, 4096 x 2048 x {k}, over separate passes", lambda a=a, b=b: swiglu(a @ b), fused, 2.5
        )

    a, b = normal(2048, 2048), normal(2048, 2048)
    mask = generator.permutation(256).reshape(16, 16) < 51
    for name in "out_mask", "a_mask":
        sparse = partial(matmul, a, b, **{name: mask})
        yield race(f"{name} with 20% live, 2048^3, over dense NumPy", partial(np.matmul, a, b), sparse, 3.5)

    for size in 512, 1024:
        a, b = normal(size, size, dtype="f2"), normal(size, size, dtype="f2")

        def by_casting(a=a, b=b):
            return (a.astype("f4") @ b.astype("f4")).astype("f2")

        yield race(f"float16, {size}^3, over casting", by_casting, partial(matmul, a, b), 1.3)


def launch():
    """The time outside the kernel for a fused call with a resident, beside a bare launch of that kernel."""
    import pyopencl as cl

    queue = next(each for each in ds.discover().values() if isinstance(each, cl.CommandQueue))
    with ds.FixedResourcePolicy([queue]) as fixed, ds.EarliestFinishPolicy([queue]) as earliest:
        for m, n, k in (128, 512, 384), (1024, 700, 512):
            a, weights, bias = normal(m, k), resident(normal(k, n)), normal(n)
            ours = partial(matmul, a, weights, epilogue=lambda z, bias=bias: np.maximum(z + bias, 0))
            calls = {"no policy": ours, "a fixed resource": partial(ours, policy=fixed)}
            calls["earliest finish"] = partial(ours, policy=earliest)
            seconds = outside_the_kernel({"bare": bare_launch(warm(calls["a fixed resource"])), **calls})
            bare = seconds.pop("bare")
            for name, each in seconds.items():
                yield Figure(
                    f"Outside the kernel, {m} x {n} x {k}, {name}, over bare PyOpenCL",
                    each / bare,
                    at_most=2,
                    note=f"{each * 1e6:.0f} us against {bare * 1e6:.0f} us",
                )


def bare_launch(call):
    """The least that PyOpenCL needs to repeat the call's launch: a result, buffers, arguments and a wait."""
    import pyopencl as cl

    from dselect.gemm.device import cpu_launch

    with mock.patch.object(cpu_launch, "run_kernel", wraps=cpu_launch.run_kernel) as spy:
        call()
    if not spy.called:
        sys.exit("this part needs PoCL's driver for the host's processor")
    queue, kernel, groups, *arguments = spy.call_args.args
    context = queue.context
    hosts = {i: (each.flags, each.hostbuf) for i, each in enumerate(arguments) if isinstance(each, cl.Buffer)}
    hosts = {i: host for i, host in hosts.items() if host[1].dtype == np.float32}  # the rest are kept

    def bare():
        for index, (flags, array) in hosts.items():
            memory = array if flags & cl.mem_flags.READ_ONLY else np.empty_like(array)
            arguments[index] = cl.Buffer(context, flags, hostbuf=memory)
        kernel.set_args(*arguments)
        cl.enqueue_nd_range_kernel(queue, kernel, (groups,), (1,)).wait()

    return bare


def outside_the_kernel(contestants, rounds=6, calls=25):
    """The median of each one's time less its kernel's, by the kernel's own events."""
    import pyopencl as cl

    events, enqueue, seconds = [], cl.enqueue_nd_range_kernel, {name: [] for name in contestants}

    def enqueue_and_note(*args, **kwargs):
        events.append(enqueue(*args, **kwargs))
        return events[-1]

    with mock.patch.object(cl, "enqueue_nd_range_kernel", enqueue_and_note):
        for name, call in [each for each in contestants.items() for _ in range(calls)] * rounds:
            started = time.perf_counter()
            call()
            elapsed = time.perf_counter() - started
            if events:  # with no policy, NumPy has its turns too
                seconds[name].append(
                    elapsed - sum(each.profile.end - each.profile.start for each in events) / 1e9
                )
            events.clear()
    return {name: statistics.median(each) for name, each in seconds.items()}


def split():
    import pyopencl as cl

    queues = [each for each in ds.discover().values() if isinstance(each, cl.CommandQueue)]
    whole = next((queue.device for queue in queues if queue.device.partition_max_sub_devices > 1), None)
    if whole is None:
        print("No device here can be partitioned, so splitting is not measured.")
        return
    cores = whole.create_sub_devices([cl.device_partition_property.EQUALLY, 1])[:2]
    context, profiling = cl.Context(cores), cl.command_queue_properties.PROFILING_ENABLE
    queues = [cl.CommandQueue(context, core, profiling) for core in cores]
    for size in 1024, 2048, 3072:
        a, b = normal(size, size), normal(size, size)
        with ds.EarliestFinishPolicy(queues[:1]) as one, ds.EarliestFinishPolicy(queues) as two:
            calls = {"one": partial(matmul, a, b, policy=one), "two": warm(partial(matmul, a, b, policy=two))}
            seconds = interleaved(calls, rounds=3, turn_seconds=0.4, pause_seconds=0)
        name = f"{size}^3 over two one-core sub-devices, against one"
        yield Figure(
            name,
            seconds["one"] / seconds["two"],
            at_least=1.8,
            note=f"one takes {seconds['one'] * 1e3:.0f} ms",
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tiny, plain, special, launch, split)}
    if set(sys.argv[1:]) - set(parts):
        sys.exit(__doc__)
    print(describe_machine(), end="\n\n")
    chosen = [part for name, part in parts.items() if name in sys.argv[1:] or not sys.argv[1:]]
    print_figures([figure for part in chosen for figure in part()])
