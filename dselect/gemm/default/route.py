"""Sends a product to the default policy, or straight to NumPy while asking would not pay."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from dselect.gemm import host
from dselect.gemm.call import cost
from dselect.gemm.call.arguments import Call
from dselect.gemm.default.leases import Lease, Leases
from dselect.gemm.default.policy import default_policy
from dselect.gemm.views import Array

# Products that suit NumPy stay there until they have taken this long in all, as discovery takes half a
# second. So a short program starts no driver, and a long one misses a GPU only briefly.
BEFORE_DISCOVERY_SECONDS = 5.0
# On NumPy's own processor a kernel wins them by little, and may take over a second to build. Each kind
# stays until that would cost a few percent.
BEFORE_BUILD_SECONDS = 30.0

_leases = Leases()


def run_plain(a: Any, b: Any, out: Any) -> Any:
    """`numpy.matmul`, unchecked, if a call like this one has been checked and leased. Or NotImplemented."""
    if type(a) is np.ndarray and type(b) is np.ndarray:
        lease = _leases.get(_plain_kind(a, b))
        if lease is not None and lease.left_seconds > 0:
            return _leases.run(lease, np.matmul, a, b, out)
    return NotImplemented


def run(call: Call) -> Any:
    suits_numpy = call.config is None and cost.work(call).suits_numpy
    is_bare = suits_numpy and call.is_plain and call.a_resident is None and call.b_resident is None
    lease = _leases[_plain_kind(call.a, call.b) if is_bare else cost.key(call)]
    if lease.left_seconds <= 0 and suits_numpy and not _can_afford_trials(lease):
        lease.renew()
    if lease.left_seconds > 0 or (policy := default_policy()) is None:
        return _leases.run(lease, host.run, call)
    result, is_numpy = policy.multiply(call)
    lease.count_choice(is_numpy)
    return result


def _can_afford_trials(lease: Lease) -> bool:
    if _leases.used_seconds < BEFORE_DISCOVERY_SECONDS or (policy := default_policy()) is None:
        return False
    return policy.has_other_processor or lease.used_seconds >= BEFORE_BUILD_SECONDS


def _plain_kind(a: Array, b: Array) -> Hashable:
    return a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype
