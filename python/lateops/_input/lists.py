"""A list of `[length, W]` items as a table."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from lateops._core.codecs import FLOAT8, OF_DTYPE, product_of
from lateops._core.door import SURELY_ALLOCATED, has_memory
from lateops._core.padding import as_int64, offsets_of
from lateops._core.rows import TableRows
from lateops._core.tracing import is_plain_eager
from lateops._input.arguments import as_tokens


class _Alike(NamedTuple):
    """Items that differ only in where they start and how long they are."""

    lengths: list[int]
    addresses: list[int]
    row_stride: int  # in bytes


def read_list(name: str, value: Sequence[Any]) -> TableRows | None:
    """None if it has no item that tells W."""
    items = list(value)
    alike = _as_alike(items)
    if alike is None:
        items = _admitted(name, items)
        if not items or (items[0].shape == (0,) and not any(map(Tensor.numel, items))):
            return None
        alike = _as_alike(items)
    if alike is None:
        lengths, dtype = _lengths(name, items), reduce(_promoted, {item.dtype for item in items})
        _require_one_device(name, items)
    else:
        lengths, dtype = alike.lengths, items[0].dtype
    if dtype is FLOAT8.dtype:  # which gets no gradients
        items = [item.detach() for item in items]
    like = items[0].new_empty(0, items[0].shape[1], dtype=dtype)
    addresses, row_stride = None, 0
    if alike is not None and like.is_cpu:
        addresses, row_stride = as_int64(alike.addresses), alike.row_stride
    offsets, longest = offsets_of(lengths), max(lengths)
    return TableRows(items, offsets, len(items), longest, sum(lengths), like, addresses, row_stride)


def _as_alike(items: list[Any]) -> _Alike | None:
    """None if the items are not alike, or if the door must look at one.

    The tensors of a long list lie far apart in memory, so each is visited once.
    """
    if not is_plain_eager() or not items or set(map(type, items)) - {Tensor, Parameter}:
        return None
    lengths, addresses, first = [], [], items[0]
    dtype, device = first.dtype, first.get_device()
    try:
        _, columns = first.shape
        strides = (columns, 1) if first.is_contiguous() else first.stride()
        for item in items:
            length, own_columns = item.shape
            address = item.data_ptr()
            if own_columns != columns or item.dtype is not dtype or item.get_device() != device:
                return None
            is_allocated = address > SURELY_ALLOCATED or has_memory(item, address)
            if length and (item.stride() != strides or item.is_neg() or not is_allocated):
                return None
            lengths.append(length)
            addresses.append(address)
    except (ValueError, RuntimeError):  # an item is not a matrix, or is sparse, or has no storage
        return None
    return _Alike(lengths, addresses, strides[0] * dtype.itemsize) if strides[1] == 1 else None


def _admitted(name: str, items: list[Any]) -> list[Tensor]:
    """An item given as `[]`, or as a data frame's None, has no W and no dtype of its own."""
    tensors = [as_tokens(f"{name}[{n}]", [] if t is None else t) for n, t in enumerate(items)]
    shaped = [tensor for tensor in tensors if tensor.shape != (0,)]
    if not shaped or len(shaped) == len(tensors):
        return tensors
    empty = shaped[0].new_empty(0, *shaped[0].shape[1:])
    return [empty if tensor.shape == (0,) else tensor for tensor in tensors]


def _lengths(name: str, items: list[Tensor]) -> list[int]:
    for n, item in enumerate(items):
        if item.ndim != 2 or item.shape[1] != items[0].shape[1]:
            raise ValueError(
                f"every item of {name} must have shape [length, D] with one D, got "
                f"{list(items[0].shape)} first and {list(item.shape)} at index {n}"
            )
    return [item.shape[0] for item in items]


def _require_one_device(name: str, items: list[Tensor]) -> None:
    if len(devices := {item.device for item in items}) > 1:
        raise ValueError(f"{name} must be on one device, got {sorted(map(str, devices))}")


def _promoted(one: torch.dtype, other: torch.dtype) -> torch.dtype:
    if one in OF_DTYPE and other in OF_DTYPE:
        return product_of(OF_DTYPE[one], OF_DTYPE[other], False).dtype
    raise TypeError(f"a list's items cannot mix {one} and {other}")
