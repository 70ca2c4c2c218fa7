"""Names that have moved. This goes once nothing imports it."""

from dselect.fusion.views import Array, broadcast, broadcasts_to, compact, conform
from dselect.operations.masks import Mask, mask_shape, zero_dead_blocks

__all__ = [
    "Array",
    "Mask",
    "broadcast",
    "broadcasts_to",
    "compact",
    "conform",
    "mask_shape",
    "zero_dead_blocks",
]
