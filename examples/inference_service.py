"""An asyncio inference service that keeps its deadlines under overload, with clients that try it.

A request is one line of JSON on a loopback socket. The policy's capacity bounds the work in flight,
`submit_timeout` turns away requests that wait too long for a device, and `asyncio.timeout` bounds the
whole. Waiting requests hold no thread, and one that is abandoned leaves no capacity behind.
"""

import asyncio
import functools
import json
from collections import Counter

import numpy as np

import dselect as ds
from dselect.gemm import gemm, resident

FEATURES, HIDDEN, CLASSES = 256, 1024, 256
generator = np.random.default_rng(0)
hidden_weights = generator.standard_normal((FEATURES, HIDDEN), dtype=np.float32)
class_weights = generator.standard_normal((HIDDEN, CLASSES), dtype=np.float32)
layers = resident(hidden_weights), resident(class_weights)  # Uploaded once for each device.


def forward(resource, features):
    """Both layers, on the one device that the policy chose."""
    hidden = gemm.run(resource, features, layers[0], epilogue=lambda z: np.maximum(z, 0))
    return gemm.run(resource, hidden, layers[1])


score = ds.Task("score", cpu=lambda features: forward(ds.current_resource(), features), opencl=forward)


def features_of(sample):
    """Stands in for a feature store."""
    return np.random.default_rng(sample).standard_normal((256, FEATURES), dtype=np.float32)


async def serve(policy, reader, writer):
    request = json.loads(await reader.readline())
    try:
        async with asyncio.timeout(request["deadline_seconds"]):
            scores = await policy.submit_and_wait_async(score, features_of(request["sample"]))
        reply = {"status": "ok", "best_score": float(scores.max())}
    except ds.SubmitTimeoutError:
        reply = {"status": "overloaded"}
    except TimeoutError:
        reply = {"status": "too late"}
    writer.write(json.dumps(reply).encode() + b"\n")
    writer.close()
    await writer.wait_closed()


async def ask(address, sample, deadline_seconds):
    reader, writer = await asyncio.open_connection(*address)
    writer.write(json.dumps({"sample": sample, "deadline_seconds": deadline_seconds}).encode() + b"\n")
    reply = json.loads(await reader.readline())
    writer.close()
    await writer.wait_closed()
    return reply


async def main(resources):
    async with (
        ds.DynamicLoadPolicy(resources, capacity=2, submit_timeout=0.05) as policy,
        await asyncio.start_server(functools.partial(serve, policy), "127.0.0.1", 0) as server,
    ):
        address = server.sockets[0].getsockname()
        for load, clients, deadline_seconds in (
            ("calm", 2, 30),
            ("a rush", 80, 30),
            ("impatient", 20, 0.002),
        ):
            replies = await asyncio.gather(*(ask(address, i, deadline_seconds) for i in range(clients)))
            print(f"{load}: {dict(Counter(reply['status'] for reply in replies))}")
            for sample, reply in enumerate(replies):
                if reply["status"] == "ok":
                    expected = np.maximum(features_of(sample) @ hidden_weights, 0) @ class_weights
                    np.testing.assert_allclose(reply["best_score"], expected.max(), rtol=1e-4)
    for name, stats in policy.stats().items():
        print(
            f"{name}: {stats.completed} completed, {stats.cancelled} cancelled, {stats.in_flight} in flight"
        )


resources = ds.discover()
for resource in resources.values():
    score.run(resource, features_of(0))  # Builds the kernels before the first client is waiting.
asyncio.run(main(resources))
