"""The door that every tensor passes on its way to a pointer.

Kernels read memory, so they would miss whatever a tensor holds elsewhere: a wrapped tensor that is
still on its way from another rank, a lazy negation, or storage that sharded training has freed.
"""

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from lateops._core import tracing

# Without storage, a tensor's address is just its offset. One above this needs no closer look.
SURELY_ALLOCATED = 1 << 40

_library = torch.library.Library("lateops", "FRAGMENT")
# A wrapper hands an op the tensor that it holds, so this op finds that tensor without a copy.
_library.define("unwrap(Tensor tensor) -> Tensor")
_library.impl("unwrap", Tensor.detach, "CompositeExplicitAutograd")
torch.library.register_autograd("lateops::unwrap", lambda _, gradient: gradient, lib=_library)


def has_memory(tensor: Tensor, address: int) -> bool:
    """Given its `data_ptr()`. Heaps can lie low, as on macOS and under Debian's own Python."""
    return address > SURELY_ALLOCATED or address > tensor.storage_offset() * tensor.itemsize


def admit(name: str, tensor: Tensor) -> Tensor:
    """The same values in a tensor whose memory holds them, or an error that names it."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    if is_compiling():
        return tensor.resolve_neg()
    if type(tensor) is not Tensor and type(tensor) is not Parameter:
        if tracing.is_traced(tensor):
            return tensor
        tensor = _unwrapped(name, tensor)
    try:
        is_allocated = has_memory(tensor, tensor.data_ptr())
    except RuntimeError:  # it has no storage
        is_allocated = False
    if not is_allocated:
        tensor = _examined(name, tensor)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _unwrapped(name: str, tensor: Tensor) -> Tensor:
    if reason := getattr(tensor, "lateops_refusal", None):  # its rows are not plain tokens
        raise TypeError(f"{name} {reason}")
    refusal = (
        f"{name} is a {type(tensor).__name__}, which does not unwrap to one plain tensor; "
        "pass the plain tensor, such as a DTensor's full_tensor() or to_local()"
    )
    if _intercepts_ops(tensor):
        try:
            tensor = torch.ops.lateops.unwrap(tensor)
        except Exception as error:  # each subclass has its own way to refuse an op
            raise TypeError(refusal) from error
        if _intercepts_ops(tensor):
            raise TypeError(refusal)
    return tensor.as_subclass(Tensor)


def _intercepts_ops(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _examined(name: str, tensor: Tensor) -> Tensor:
    if tensor.is_meta or not tensor.numel():
        return tensor
    if tracing.is_lazy_zero(tensor):
        return tensor.clone()
    if not tracing.has_storage(tensor):
        if tracing.is_plain_eager():
            raise TypeError(f"{name} has no storage; it may have escaped from a torch.func call")
    elif not tensor.untyped_storage().nbytes():
        raise ValueError(f"the storage of {name} has been freed, as sharded training does")
    return tensor


def mark_borrowed(tensor: Tensor) -> Tensor:
    """Notes that its memory is a NumPy array's, whose edits autograd would not notice."""
    tensor._lateops_borrowed = True  # type: ignore[attr-defined]
    return tensor


def is_borrowed(tensor: Tensor) -> bool:
    base = tensor._base
    return "_lateops_borrowed" in (tensor if base is None else base).__dict__
