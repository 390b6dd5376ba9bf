"""Turns single arguments, as users have them, into tensors, or says what is wrong with them."""

import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lateops._core.door import admit
from lateops._input import columns
from lateops._input.arrays import from_array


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
    """Arrays and lists move to `device`. A tensor must be there already: moving it would stall.

    Python's floats become float64, whatever torch's default dtype.
    """
    if isinstance(value, Tensor):
        if device is not None and value.device != device:
            raise ValueError(f"{name} is on {value.device}, expected {device} like the embeddings")
        return admit(name, value)
    if not isinstance(value, (np.ndarray, list, tuple, range)):
        if not columns.is_column(value):
            kind = type(value).__name__
            raise TypeError(f"{name} must be a tensor, an array or a list, got {kind}")
        value = columns.as_array(value)
    holds_tensors = is_list(value) and _holds_tensors(value)
    rows = [as_tensor(name, row) for row in value] if holds_tensors else []
    try:
        if holds_tensors:
            tensor = torch.stack(rows)
        elif is_list(value):
            tensor = torch.from_numpy(np.array(_unboxed(value)))
        else:
            tensor = from_array(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must hold numbers in rows of equal length: {error}") from error
    return tensor if device is None else tensor.to(device)


def _holds_tensors(items: Any) -> bool:
    if not len(items) or (is_list(items[0]) and _holds_tensors(items[0])):
        return len(items) > 0
    return any([issubclass(kind, Tensor) for kind in set(map(type, items))])


def _unboxed(items: Any) -> list[Any]:
    """Without the arrays of objects, which NumPy would not look into."""
    if len(items) and is_list(items[0]):
        return [_unboxed(item) if is_list(item) else item for item in items]
    return list(items)


def as_tokens(name: str, value: Any) -> Tensor:
    """As `as_tensor`, but Python's numbers are float32."""
    tensor = as_tensor(name, value)
    while is_list(value) and len(value):
        value = value[0]
    return tensor.float() if type(value) in (float, int) or is_list(value) else tensor


def as_integers(name: str, value: Any, device: torch.device | None) -> Tensor:
    tensor = as_tensor(name, value, device)
    if tensor.dtype is not torch.int64:
        inexact = tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool
        if inexact and tensor.numel():
            raise TypeError(f"{name} must hold integers, got {tensor.dtype}")
        tensor = tensor.long()
    return tensor.contiguous()


def as_reals(name: str, value: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    # Cast where it is, since not every device has float64.
    tensor = as_tensor(name, value, device if isinstance(value, Tensor) else None)
    if tensor.is_complex():
        raise TypeError(f"{name} must be real, got {tensor.dtype}")
    return tensor.to(dtype).to(device).contiguous()


def as_mask(name: str, value: Any, shape: Sequence[int], device: torch.device) -> Tensor:
    mask = as_tensor(name, value, device if isinstance(value, Tensor) else None)
    require_shape(name, mask, shape)
    mask = mask if mask.dtype is torch.bool else mask.bool()
    return (mask if isinstance(value, Tensor) else mask.to(device)).contiguous()


def require_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def as_count(name: str, value: Any, least: int = 0) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return operator.index(value)


def as_number(name: str, value: Any) -> float:
    if type(value) is not float and not isinstance(value, (Real, torch.SymFloat)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    return float(value)
