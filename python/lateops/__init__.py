"""Fused kernels for late-interaction retrieval, as autograd torch ops."""

from lateops import reference
from lateops.ops import kernel_counts, kernel_pool, matches, maxsim, signed_maxsim, smooth_maxsim
from lateops.packed import Packed, pack

__all__ = [
    "Packed",
    "kernel_counts",
    "kernel_pool",
    "matches",
    "maxsim",
    "pack",
    "reference",
    "signed_maxsim",
    "smooth_maxsim",
]
