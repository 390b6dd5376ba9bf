"""Whether anything in torch is watching the ops. The private torch names for that are all here."""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling


def is_plain_eager() -> bool:
    """False under torch.compile, export, jit.trace, dispatch modes and torch.func transforms."""
    return not (
        is_compiling()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_func_grad() -> bool:
    """Whether torch.func.grad, vjp or jacrev is running."""
    if is_compiling() or not _are_functorch_transforms_active():
        return False
    transforms = torch._C._functorch.get_interpreter_stack()
    return any(each.key() == torch._C._functorch.TransformType.Grad for each in transforms)


def is_traced(tensor: Tensor) -> bool:
    """Whether it stands in for a tensor while a graph is recorded."""
    from torch._subclasses.fake_tensor import is_fake

    return not is_plain_eager() and is_fake(tensor)


def has_storage(tensor: Tensor) -> bool:
    """False for the batched and tracked tensors of vmap and torch.func."""
    return torch._C._has_storage(tensor)


def is_lazy_zero(tensor: Tensor) -> bool:
    """Autograd's zeros, which have no memory."""
    return tensor._is_zerotensor()


def any_autocast() -> bool:
    return torch._C._is_any_autocast_enabled()
