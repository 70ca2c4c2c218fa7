"""Values packed for the trip to or from a Dask worker.

We pickle them ourselves, so that Dask never reads an argument as a task graph, a failure to pickle is told
from a failure of the cluster, and residents can be taken out, to travel on their own or not at all.
"""

import io
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import cloudpickle
import numpy as np
from distributed.protocol import dask_deserialize, dask_serialize
from numpy.typing import NDArray

from dselect.data import Resident

Buffers = Sequence[NDArray[np.uint8]]


class Pickled:
    """A pickled value, whose arrays Dask can send without copying them into the pickle."""

    def __init__(self, data: bytes, buffers: Buffers) -> None:
        self._data = data
        self._buffers = buffers
        self.nbytes = len(data) + sum(buffer.nbytes for buffer in buffers)
        self._opening = threading.Lock()
        self._contents: list[Any] = []

    def open(self, taken_out: Sequence[Any] = ()) -> Any:
        """The value, with these in the places of what `pack` took out. Every call gives the same object."""
        with self._opening:
            if not self._contents:
                self._buffers = [_usable(buffer) for buffer in self._buffers]
                self._contents.append(_Unpickler(self._data, self._buffers, taken_out).load())
            return self._contents[0]

    def packed(self) -> tuple[bytes, Buffers]:
        return self._data, self._buffers

    def __reduce__(self) -> tuple[Any, ...]:
        return Pickled, self.packed()

    def __sizeof__(self) -> int:  # For the worker's memory accounting.
        return self.nbytes


class KeptResult(Pickled):
    """A result on the worker that made it. It leaves its device only if Dask sends or spills it."""

    def __init__(self, result: Resident) -> None:
        self._result = result
        self.nbytes = result.nbytes

    def open(self, taken_out: Sequence[Any] = ()) -> Resident:
        return self._result

    def packed(self) -> tuple[bytes, Buffers]:
        return pack(self._result)[0].packed()


def pack(
    value: Any, takes_out: Callable[[Any], bool] = lambda value: False, *, writable: bool = False
) -> tuple[Pickled, list[Any]]:
    """The pickle, and the parts of `value` that were left out of it. With `writable`, all its arrays are."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file, buffers, takes_out, writable)
    pickler.dump(value)
    # As arrays, unlike memory views, the buffers can be pickled again under any protocol that Dask picks.
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    return Pickled(file.getvalue(), arrays), pickler.taken_out


@dask_serialize.register(Pickled)  # type: ignore[untyped-decorator]
def _to_frames(pickled: Pickled) -> tuple[dict[str, Any], list[Any]]:
    """Left to itself, Dask would pickle a result with protocol 4, which copies every buffer twice."""
    data, buffers = pickled.packed()
    return {}, [data, *(buffer.data for buffer in buffers)]


@dask_deserialize.register(Pickled)  # type: ignore[untyped-decorator]
def _from_frames(header: dict[str, Any], frames: list[Any]) -> Pickled:
    return Pickled(bytes(frames[0]), [np.frombuffer(frame, np.uint8) for frame in frames[1:]])


def _usable(buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Off the wire, a buffer may be read-only, and start at any address. 16 bytes suit every dtype."""
    return buffer if buffer.flags.writeable and buffer.ctypes.data % 16 == 0 else buffer.copy()


def _taken_out(index: int) -> NoReturn:
    raise pickle.UnpicklingError("only Pickled.open can put back what was taken out")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: io.BytesIO, buffers: list[Any], takes_out: Callable[[Any], bool], writable: bool
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.append)
        self._takes_out = takes_out
        self._writable = writable
        self.taken_out: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if self._takes_out(value):
            self.taken_out.append(value)
            return _taken_out, (len(self.taken_out) - 1,)
        if self._writable and type(value) is np.ndarray and not value.flags.writeable:
            return value.copy(order="K").__reduce_ex__(5)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, buffers: Buffers, taken_out: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._taken_out = taken_out

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _taken_out.__name__):
            return self._taken_out.__getitem__
        return super().find_class(module, name)
