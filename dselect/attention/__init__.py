"""Scaled dot-product attention that never stores its scores: causal, block-sparse, or with a score function.

Importing this package starts no driver. Every module in it is private.
"""

from dselect.attention.task import attention, sdpa

__all__ = ["attention", "sdpa"]
