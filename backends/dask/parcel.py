"""Values and exceptions, packed for the trip to or from a Dask worker.

We pickle them ourselves, so that Dask never reads an argument as a task graph, a failure to pickle is told
from a failure of the cluster, and pinned arguments can be taken out to travel on their own.
"""

import io
import pickle
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import cloudpickle
import numpy as np
from distributed.protocol import dask_deserialize, dask_serialize
from numpy.typing import NDArray

from dselect.core.pinned import Pinned


class Parcel:
    """A pickled value, whose arrays Dask can send without copying them into the pickle."""

    def __init__(self, data: bytes, buffers: Sequence[NDArray[np.uint8]]) -> None:
        self._data = data
        self._buffers = buffers
        self.nbytes = len(data) + sum(buffer.nbytes for buffer in buffers)
        self._opening = threading.Lock()
        self._contents: list[Any] = []

    def open(self, pinned: Sequence[Any] = ()) -> Any:
        """The value, with the `pinned` that `pack` took out put back. Every call gives the same object."""
        with self._opening:
            if not self._contents:
                self._buffers = [_usable(buffer) for buffer in self._buffers]
                self._contents.append(_Unpickler(self._data, self._buffers, pinned).load())
            return self._contents[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (self._data, self._buffers)

    def __sizeof__(self) -> int:  # For the worker's memory accounting.
        return self.nbytes


@dask_serialize.register(Parcel)  # type: ignore[untyped-decorator]
def _to_frames(parcel: Parcel) -> tuple[dict[str, Any], list[Any]]:
    """Left to itself, Dask would pickle a result with protocol 4, which copies every buffer twice."""
    return {}, [parcel._data, *(buffer.data for buffer in parcel._buffers)]


@dask_deserialize.register(Parcel)  # type: ignore[untyped-decorator]
def _from_frames(header: dict[str, Any], frames: list[Any]) -> Parcel:
    return Parcel(bytes(frames[0]), [np.frombuffer(frame, np.uint8) for frame in frames[1:]])


def _usable(buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Off the wire, a buffer may be read-only, and start at any address. 16 bytes suit every dtype."""
    return buffer if buffer.flags.writeable and buffer.ctypes.data % 16 == 0 else buffer.copy()


def pack(value: Any, pinned: list[Pinned] | None = None) -> Parcel:
    """Pickle `value`. Given a list, move any pinned values into that instead."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file, protocol=5, buffer_callback=buffers.append)
    pickler.pinned = pinned
    pickler.dump(value)
    # As arrays, unlike memory views, the buffers can be pickled again under any protocol that Dask picks.
    return Parcel(file.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers])


def _pinned_value(index: int) -> NoReturn:
    raise pickle.UnpicklingError("only Parcel.open can put a pinned value back")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    pinned: list[Pinned] | None

    def reducer_override(self, value: Any) -> Any:
        if self.pinned is None or not isinstance(value, Pinned):
            return super().reducer_override(value)
        self.pinned.append(value)
        return _pinned_value, (len(self.pinned) - 1,)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, buffers: Sequence[Any], pinned: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._pinned = pinned

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _pinned_value.__name__):
            return self._pinned.__getitem__
        return super().find_class(module, name)
