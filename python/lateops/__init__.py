"""Fused kernels for late-interaction retrieval, as autograd torch ops."""

from lateops import distributed, geometry, nn, reference, sparse, xtr
from lateops.bits import Bits
from lateops.ops import (
    kernel_counts,
    kernel_pool,
    matches,
    maxsim,
    signed_maxsim,
    smooth_maxsim,
    token_scores,
)
from lateops.packed import Packed, pack
from lateops.search.corpus import Corpus
from lateops.search.results import Explanation, Hit
from lateops.search.streaming import topk
from lateops.xtr import xtr_maxsim

__version__ = "0.2.0"
__all__ = [
    "Bits",
    "Corpus",
    "Explanation",
    "Hit",
    "Packed",
    "distributed",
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
    "token_scores",
    "topk",
    "xtr",
    "xtr_maxsim",
]
