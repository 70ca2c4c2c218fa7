"""A Dask worker's memory, as a space whose arrays are futures.

A worker's devices share it. What lies on which of them is the business of the worker's own dselect.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import distributed
import numpy as np

from dselect.backends.dask.connection import Connection
from dselect.backends.dask.pickling import pack
from dselect.data import MemorySpace, Resident
from dselect.data.space import Array


@dataclass(frozen=True, eq=False)
class RemoteArray:
    """One `Resident`, pickled or kept on a worker. Dask frees it once the future is dropped."""

    space: WorkerSpace
    future: distributed.Future
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class WorkerSpace(MemorySpace):
    """It has no capacity, since a worker that runs short spills to its disk."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def holds(self, value: Any) -> bool:
        # The scheduler cancels a future whose data went with its worker.
        return isinstance(value, RemoteArray) and value.space is self and value.future.status == "finished"

    def upload(self, array: Array) -> RemoteArray:
        pickled, _ = pack(Resident.wrap(array.view(), ""))
        return RemoteArray(self, self.connection.scatter(pickled), array.shape, array.dtype)

    def download(self, value: RemoteArray) -> Array:
        resident: Resident = self.connection.read(value.future).open()
        return resident.get()

    def can_fetch(self, source: MemorySpace) -> bool:
        return isinstance(source, WorkerSpace) and source.connection.client is self.connection.client

    def fetch(self, source: MemorySpace, value: RemoteArray) -> RemoteArray:
        return replace(value, space=self, future=self.connection.fetch(value.future))

    def __str__(self) -> str:
        return f"Dask worker {self.connection.worker.name}"
