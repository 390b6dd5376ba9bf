"""K-NRM's eleven kernels: one for exact matches, and ten soft ones across the cosine's range."""

from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor

from lateops._core.tracing import is_plain_eager

DEFAULT_MU = (1.0, 0.9, 0.7, 0.5, 0.3, 0.1, -0.1, -0.3, -0.5, -0.7, -0.9)
DEFAULT_SIGMA = (0.001,) + (0.1,) * 10


def default_kernels(like: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    make = _kept if type(like) is Tensor and is_plain_eager() else _fresh
    return make(like.device, dtype)


def _fresh(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    both = torch.tensor((DEFAULT_MU, DEFAULT_SIGMA), dtype=dtype, device="cpu")
    both = both.to(device, non_blocking=True)
    return both[0], both[1]


@cache
def _kept(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    # Any stream may read them, so they are copied on their own, which alone is waited for.
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    # Autograd could not save an inference tensor in a later call.
    with torch.inference_mode(False), torch.cuda.stream(stream) if stream else nullcontext():
        kernels = _fresh(device, dtype)
    if stream:
        stream.record_event().synchronize()
    return kernels
