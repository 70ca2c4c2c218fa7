"""Finds the workers of a Dask cluster, and their devices."""

import distributed

from dselect.backends.dask.connection import Connection
from dselect.backends.dask.resource import DaskResource
from dselect.backends.dask.space import WorkerSpace
from dselect.backends.dask.worker import describe
from dselect.core.errors import NoResourceError, warn


def resources(client: distributed.Client) -> dict[str, DaskResource]:
    """The CPU and the OpenCL devices of each worker that the cluster has now, by names such as "dask:0/cpu".

    Any policy takes them, alone or merged with `dselect.discover()`. The client stays the caller's to close.
    """
    if not isinstance(client, distributed.Client):
        raise TypeError(
            f"client must be a distributed.Client, not {client!r}: pass Client(cluster_or_address)"
        )
    if client.asynchronous:
        raise TypeError("client is asynchronous: make it without asynchronous=True; submit_async still works")
    if client.status != "running":
        raise RuntimeError(f"client is {client.status}: pass one that is connected to its scheduler")

    answers = client.run(describe, on_error="return")
    failures = [
        f"{address} ({error!r})" for address, error in answers.items() if isinstance(error, Exception)
    ]
    described = [answer for answer in answers.values() if not isinstance(answer, Exception)]
    if failures:
        message = f"cannot use Dask workers {', '.join(failures)}: each needs dselect installed and working"
        if not described:
            raise NoResourceError(message)
        warn(message)
    if not described:
        raise ValueError("the Dask cluster has no workers yet: call client.wait_for_workers(n) first")

    found = {}
    # Shorter names first, so that worker 2 comes before worker 10.
    for worker, devices in sorted(described, key=lambda answer: (len(answer[0].name), answer[0].name)):
        space = WorkerSpace(Connection(client, worker, answers))
        for device in devices:
            name = f"dask:{worker.name.rpartition('://')[2]}/{device.name}"
            found[name] = DaskResource(name, space, device)
    return found
