"""Whether anything in torch is watching the ops. The private torch names for that are all here."""

import torch
from torch.autograd import forward_ad


def is_plain_eager() -> bool:
    """False under torch.compile, export, jit.trace, dispatch modes and torch.func transforms."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0
