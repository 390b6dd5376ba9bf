"""Fused kernels for late-interaction retrieval, as autograd torch ops."""

from lateops import geometry, nn, reference, sparse
from lateops.ops import kernel_counts, kernel_pool, matches, maxsim, signed_maxsim, smooth_maxsim
from lateops.packed import Packed, pack

__all__ = [
    "Packed",
    "geometry",
    "kernel_counts",
    "kernel_pool",
    "matches",
    "maxsim",
    "nn",
    "pack",
    "reference",
    "signed_maxsim",
    "smooth_maxsim",
    "sparse",
]
