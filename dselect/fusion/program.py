"""An epilogue as a straight-line program."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dselect.fusion.operations import OPERATIONS, Step
from dselect.fusion.source import render
from dselect.fusion.views import Array, broadcast

Upload = Callable[[Array], tuple[Any, int, tuple[int, ...]]]


@dataclass(frozen=True, eq=False)
class Fused:
    """A traced epilogue. Its last step is the result.

    `steps` is its structure, and all that `source` depends on. `values` is what it captured: scalars of
    the accumulator's type, and arrays broadcast to the shape of the result.
    """

    steps: tuple[Step, ...]
    values: tuple[Any, ...] = ()
    gated: bool = False

    @property
    def arrays(self) -> list[Array]:
        return [value for value in self.values if isinstance(value, np.ndarray)]

    @property
    def source(self) -> str:
        """OpenCL C to put before a kernel; epilogue.cl says what it needs and defines."""
        return render(self.steps, self.gated)

    def arguments(self, upload: Upload) -> list[Any]:
        """The kernel arguments for EPILOGUE_PARAMS.

        `upload(array)` gives a buffer, the offset of the first element and the three strides, in elements.
        The arrays may be boolean, and need not have the product's dtype.
        """
        arguments: list[Any] = []
        for value in self.values:
            if isinstance(value, np.ndarray):
                buffer, offset, strides = upload(value)
                arguments += [buffer, np.int64(offset), *map(np.int64, strides)]
            else:
                arguments.append(value)
        return arguments

    def map_arrays(self, view: Callable[[Array], Array]) -> Fused:
        """The same program on other views of its arrays."""
        return replace(self, values=tuple(view(v) if isinstance(v, np.ndarray) else v for v in self.values))

    def __call__(self, z: Array) -> Array:
        """Run the program in NumPy. The result may be `z` itself, or a view of it."""
        half = z.shape[-1] // 2
        inputs = {"z": z[..., :half], "z2": z[..., half:]} if self.gated else {"z": z}
        results: list[Array] = []
        for operation, operands, dtype in self.steps:
            if operation in OPERATIONS:
                result = OPERATIONS[operation].numpy(*[results[i] for i in operands])
            else:
                result = self.values[operands[0]] if operands else inputs[operation]
            results.append(np.asarray(result, dtype))
        return broadcast(results[-1], inputs["z"].shape)


# With no dtype it rounds nothing: the store that follows does.
IDENTITY = Fused((Step("z", (), ""),))
