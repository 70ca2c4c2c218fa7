"""The types that the orchestrator, the architectures and the kernels share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import DTypeLike

from dselect.opencl import limits
from dselect.opencl.integers import whole_number
from dselect.opencl.limits import Hardware

if TYPE_CHECKING:
    import pyopencl as cl

MAX_ELEMENTS = 2**48  # More than any processor can address.
DTYPES = (np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.float16))


@dataclass(frozen=True, init=False)
class GemmDesc:
    """One product, (batch, m, k) @ (batch, k, n), and the hardware to plan it for.

    `hardware` is a `Hardware`, an architecture's name, or a `pyopencl.Device`.
    """

    m: int
    n: int
    k: int
    dtype: np.dtype[Any]
    hardware: Hardware
    batch: int
    a_transposed: bool  # Its columns, not its rows, are contiguous.
    b_transposed: bool
    a_bfloat16: bool  # `dtype` is then float32.
    b_bfloat16: bool
    b_resident: bool  # b is packed once, ahead of time.
    accumulate: bool  # c is read: beta is not zero.
    gated: bool  # The epilogue combines the two halves of the columns.
    mask_block: int  # 0 without masks.

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        dtype: DTypeLike = np.float32,
        hardware: "Hardware | str | cl.Device" = "generic",
        *,
        batch: int = 1,
        a_transposed: bool = False,
        b_transposed: bool = False,
        a_bfloat16: bool = False,
        b_bfloat16: bool = False,
        b_resident: bool = False,
        accumulate: bool = False,
        gated: bool = False,
        mask_block: int = 0,
    ) -> None:
        vars(self).update(
            m=whole_number("m", m),
            n=whole_number("n", n),
            k=whole_number("k", k),
            dtype=np.dtype(dtype),
            hardware=limits.hardware(hardware),
            batch=whole_number("batch", batch),
            a_transposed=a_transposed,
            b_transposed=b_transposed,
            a_bfloat16=a_bfloat16,
            b_bfloat16=b_bfloat16,
            b_resident=b_resident,
            accumulate=accumulate,
            gated=gated,
            mask_block=whole_number("mask_block", mask_block, 0, 2**63),
        )
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype must be float16, float32 or float64, not {self.dtype}")
        if self.batch * self.m * self.n > MAX_ELEMENTS or (self.m + self.n) * self.k > MAX_ELEMENTS:
            raise ValueError(f"a {m} x {n} x {k} product is too large: the limit is 2^48 elements an array")

    @property
    def accumulator_bytes(self) -> int:
        """The size of the type that sums are kept in: float16 accumulates in float32."""
        return max(4, self.dtype.itemsize)


@dataclass(frozen=True)
class Layout:
    """One way to cut up a product: what an architecture chooses between."""

    kernel: str  # The form: "pipelined", "single", "direct", "mfma", or one that starts with "cpu".
    block_m: int  # What one work-group computes,
    block_n: int
    block_k: int  # and how deep it goes in one step.
    tile_m: int  # What one thread keeps in registers.
    tile_n: int
    split_k: int = 1  # Work-groups that share one block, each summing a part of k.
    panel_n: int = 0  # Processors only: columns of b that are packed at a time.
    transposed: bool = False  # Processors only: compute (b.T @ a.T).T.


@dataclass(frozen=True)
class LayoutInfo:
    """What an architecture's model expects of a layout."""

    layout: Layout
    cycles: float  # Modelled, to rank layouts by. Not a prediction of run time.
    waves: int = 1  # Rounds in which the device works through the work-groups.
    last_wave_fill: float = 1.0  # The share of the device that the last round uses.
    bound: str = ""  # What the cycles are spent on, such as "L2 traffic".
    occupancy: float = 1.0
    traffic_bytes: int = 0  # Between the compute units and memory, in all.
    excess: float = 0.0  # Cycles beyond the fewest of any candidate, as a share. Filled in for `compare`.


@dataclass(frozen=True)
class StorageConfig:
    vector_width: int  # Elements in one load.
    registers: int  # Per thread, estimated.


@dataclass(frozen=True)
class PipelineConfig:
    stages: int  # Copies of the operands' tiles in local memory.
    local_bytes: int


@dataclass(frozen=True)
class LaunchConfig:
    threads_m: int
    threads_n: int
    occupancy: float  # Resident warps over the most that a compute unit holds.


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """All that is needed to build and launch a kernel: a layout, with its storage, pipeline and launch."""

    kernel: str
    block_m: int
    block_n: int
    block_k: int
    tile_m: int
    tile_n: int
    split_k: int = 1
    panel_n: int = 0
    transposed: bool = False
    threads_m: int
    threads_n: int
    vector_width: int
    stages: int
    local_bytes: int = 0
    registers: int = 0
    occupancy: float = 0.0

    def __post_init__(self) -> None:
        # Configurations come from users and from the store, and their values end up in kernel source.
        if not isinstance(self.kernel, str):
            raise TypeError(f"kernel must be the name of a kernel form, not {self.kernel!r}")
        if not isinstance(self.transposed, bool):
            raise TypeError(f"transposed must be True or False, not {self.transposed!r}")
        if not isinstance(self.occupancy, int | float):
            raise TypeError(f"occupancy must be a number, not {self.occupancy!r}")
        for name, value in vars(self).items():
            if name not in ("kernel", "transposed", "occupancy"):
                least = 0 if name in ("panel_n", "stages", "local_bytes", "registers") else 1
                object.__setattr__(self, name, whole_number(name, value, least))


@runtime_checkable
class ArchSpec(Protocol):
    """What `get_best_config` asks of an architecture. A plain module with these functions will do."""

    def get_layout_candidates(self, desc: GemmDesc, /) -> Iterable[Layout]:
        """The layouts worth considering. All must fit `desc.hardware`."""

    def get_layout_info(self, desc: GemmDesc, layout: Layout, /) -> LayoutInfo:
        """Model one layout."""

    def compare(self, a: LayoutInfo, b: LayoutInfo, /) -> bool:
        """Whether `a` is better than `b`. Among equals, the earlier candidate wins."""

    def get_storage_config(self, desc: GemmDesc, layout: Layout, /) -> StorageConfig:
        """How wide the loads are, and the registers that a thread needs."""

    def get_pipeline_config(
        self, desc: GemmDesc, layout: Layout, storage: StorageConfig, /
    ) -> PipelineConfig:
        """How many tiles are staged in local memory, and the room that they take."""

    def get_launch_config(
        self, desc: GemmDesc, layout: Layout, storage: StorageConfig, pipeline: PipelineConfig, /
    ) -> LaunchConfig:
        """The work-group's shape, and the occupancy that follows."""
