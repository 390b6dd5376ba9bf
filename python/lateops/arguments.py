"""Turns single arguments, as users have them, into tensors, or says what is wrong with them."""

from array import array
from collections.abc import Sequence
from numbers import Real
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_list(value: Any) -> bool:
    """Data frames hold ragged columns as arrays of objects."""
    if isinstance(value, np.ndarray):
        return value.dtype == object and value.ndim > 0
    return isinstance(value, (list, tuple, range))


def axes_of(value: Any) -> int:
    """How deep the numbers lie in nested lists, tensors and arrays. 0 if there are none."""
    if not is_list(value):
        return getattr(value, "ndim", 0)
    for item in value:
        if isinstance(item, Real):
            return 1
        axes = axes_of(item)
        if axes > 1 or (axes and len(item)):
            return 1 + axes
    return 0


def is_ragged_list(value: Any) -> bool:
    """Whether it lists `[length, D]` items, rather than one item's rows, or groups of items."""
    return is_list(value) and axes_of(value) in (0, 3)


def as_tensor(name: str, value: Any, device: torch.device | None = None) -> Tensor:
    """Arrays and lists move to `device`. A tensor must be there already: moving it would stall."""
    if isinstance(value, Tensor):
        if device is not None and value.device != device:
            raise ValueError(f"{name} is on {value.device}, expected {device} like the embeddings")
        if value.layout is not torch.strided or value.is_nested:
            raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
        return value.resolve_neg()  # kernels read the memory, and would miss a lazy negation
    if is_list(value):
        value = list(value)
    elif not isinstance(value, np.ndarray):
        raise TypeError(f"{name} must be a tensor, an array or a list, got {type(value).__name__}")
    try:
        if isinstance(value, np.ndarray):
            # torch takes no negative strides, read-only memory or foreign byte order.
            runs_forward = min(value.strides, default=0) >= 0
            if not (runs_forward and value.flags.writeable and value.dtype.isnative):
                value = value.astype(value.dtype.newbyteorder("="), order="C")
            tensor = torch.from_numpy(value)
        elif len(value) and isinstance(value[0], (Tensor, np.ndarray)):
            tensor = torch.stack([as_tensor(name, row) for row in value])
        else:
            tensor = torch.tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must hold numbers in rows of equal length: {error}") from error
    return tensor if device is None else tensor.to(device)


def as_integers(name: str, value: Any, device: torch.device | None) -> Tensor:
    tensor = as_tensor(name, value, device)
    if tensor.dtype is not torch.int64:
        inexact = tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool
        if inexact and tensor.numel():
            raise TypeError(f"{name} must hold integers, got {tensor.dtype}")
        tensor = tensor.long()
    return tensor.contiguous()


def as_reals(name: str, value: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    if dtype is torch.float64 and isinstance(value, (list, tuple)) and all(map(np.isscalar, value)):
        value = np.array(value)  # torch would round the numbers to float32 on the way
    tensor = as_tensor(name, value, device)
    if tensor.dtype is not dtype:
        if tensor.is_complex():
            raise TypeError(f"{name} must be real, got {tensor.dtype}")
        tensor = tensor.to(dtype)
    return tensor.contiguous()


def as_mask(name: str, value: Any, shape: Sequence[int], device: torch.device) -> Tensor:
    mask = as_tensor(name, value, device)
    require_shape(name, mask, shape)
    return (mask if mask.dtype is torch.bool else mask.bool()).contiguous()


def require_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def as_number(name: str, value: Any) -> float:
    if type(value) is not float and not isinstance(value, (Real, torch.SymFloat)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    return float(value)


def as_items(name: str, items: Sequence[Any]) -> tuple[list[Tensor], list[int]]:
    """A list's `[length, D]` tensors, on one device and of one dtype, and their lengths.

    Lists run to many thousands of items, so each check is one tight pass.
    """
    tensors = list(items)
    if set(map(type, tensors)) != {Tensor}:
        tensors = [as_tensor(f"{name}[{n}]", item) for n, item in enumerate(tensors)]
        tensors = _with_empty_items_shaped(tensors)
    lengths = _lengths(name, tensors)
    if not all(map(attrgetter("is_cpu"), tensors)):
        devices = set(map(attrgetter("device"), tensors))
        if len(devices) > 1:
            raise ValueError(f"{name} must be on one device, got {sorted(map(str, devices))}")
    dtypes = set(map(attrgetter("dtype"), tensors))
    if len(dtypes) > 1:
        dtype = dtypes.pop()
        for other in dtypes:
            dtype = torch.promote_types(dtype, other)
        tensors = [tensor.to(dtype) for tensor in tensors]
    return tensors, lengths


def _with_empty_items_shaped(tensors: list[Tensor]) -> list[Tensor]:
    """An item given as `[]` has no D and no dtype of its own."""
    like = next((tensor for tensor in tensors if tensor.ndim == 2), None)
    if like is None:
        return tensors
    return [like.new_empty(0, like.shape[1]) if t.shape == (0,) else t for t in tensors]


def _lengths(name: str, tensors: list[Tensor]) -> list[int]:
    wanted = tensors[0].shape[1:] if tensors and tensors[0].ndim == 2 else None
    dim = wanted[0] if wanted else None
    # No shape is kept: thousands of them would set the garbage collector off.
    lengths = [s[0] for t in tensors if len(s := t.shape) == 2 and s[1] == dim]
    if len(lengths) < len(tensors):
        n = next(n for n, t in enumerate(tensors) if t.shape[1:] != wanted)
        raise ValueError(
            f"every item of {name} must have shape [length, D] with one D, got "
            f"{list(tensors[0].shape)} first and {list(tensors[n].shape)} at index {n}"
        )
    return lengths


def offsets_of(lengths: list[int] | Tensor) -> Tensor:
    if isinstance(lengths, Tensor):
        return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return as_int64([0, *lengths]).cumsum(0)


def as_int64(numbers: list[int]) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.tensor(numbers)
    return torch.frombuffer(array("q", numbers), dtype=torch.int64)  # ten times as fast
