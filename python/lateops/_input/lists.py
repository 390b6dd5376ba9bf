"""A list of `[length, W]` items as a table. Lists are long, so each check is one tight pass."""

from collections.abc import Sequence
from functools import reduce
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from lateops._core.codecs import FLOAT8, OF_DTYPE, product_of
from lateops._core.door import SURELY_ALLOCATED, has_memory
from lateops._core.padding import as_int64, offsets_of
from lateops._core.rows import TableRows
from lateops._core.tracing import is_plain_eager
from lateops._input.arguments import as_tokens


def read_list(name: str, value: Sequence[Any]) -> TableRows | None:
    """None if it has no item that tells W."""
    items, eager = list(value), is_plain_eager()
    addresses = _addresses_if_plain(items) if eager else None
    if addresses is None:
        items = _admitted(name, items)
    if not items or (items[0].shape == (0,) and not any(map(Tensor.numel, items))):
        return None
    lengths, dtypes = _lengths(name, items), set(map(attrgetter("dtype"), items))
    _require_one_device(name, items)
    if dtypes == {FLOAT8.dtype}:  # which gets no gradients
        items = [item.detach() for item in items]
    like = items[0].new_empty(0, items[0].shape[1], dtype=reduce(_promoted, dtypes))
    row_stride = _row_stride(items, like) if eager and like.is_cpu and len(dtypes) == 1 else None
    if row_stride is not None and addresses is None:
        addresses = list(map(Tensor.data_ptr, items))
    offsets = offsets_of(lengths)
    table = None if row_stride is None or addresses is None else as_int64(addresses)
    return TableRows(
        items, offsets, len(items), max(lengths), sum(lengths), like, table, row_stride or 0
    )


def _addresses_if_plain(items: list[Any]) -> list[int] | None:
    """None if any item must be looked at by the door."""
    if set(map(type, items)) != {Tensor} or any(map(Tensor.is_neg, items)):
        return None
    try:
        addresses = list(map(Tensor.data_ptr, items))
    except RuntimeError:  # one is sparse, or has no storage
        return None
    if min(addresses) > SURELY_ALLOCATED:
        return addresses
    without = (item for item, at in zip(items, addresses, strict=True) if not has_memory(item, at))
    return None if any(map(Tensor.numel, without)) else addresses


def _admitted(name: str, items: list[Any]) -> list[Tensor]:
    """An item given as `[]`, or as a data frame's None, has no W and no dtype of its own."""
    tensors = [as_tokens(f"{name}[{n}]", [] if t is None else t) for n, t in enumerate(items)]
    shaped = [tensor for tensor in tensors if tensor.shape != (0,)]
    if not shaped or len(shaped) == len(tensors):
        return tensors
    empty = shaped[0].new_empty(0, *shaped[0].shape[1:])
    return [empty if tensor.shape == (0,) else tensor for tensor in tensors]


def _lengths(name: str, items: list[Tensor]) -> list[int]:
    wanted = items[0].shape[1:] if items[0].ndim == 2 else None
    columns = wanted[0] if wanted else None
    # No shape is kept: thousands of them would set the garbage collector off.
    lengths = [s[0] for t in items if len(s := t.shape) == 2 and s[1] == columns]
    if len(lengths) < len(items):
        n = next(n for n, t in enumerate(items) if t.shape[1:] != wanted)
        raise ValueError(
            f"every item of {name} must have shape [length, D] with one D, got "
            f"{list(items[0].shape)} first and {list(items[n].shape)} at index {n}"
        )
    return lengths


def _require_one_device(name: str, items: list[Tensor]) -> None:
    if not all(map(attrgetter("is_cpu"), items)):
        devices = set(map(attrgetter("device"), items))
        if len(devices) > 1:
            raise ValueError(f"{name} must be on one device, got {sorted(map(str, devices))}")


def _promoted(one: torch.dtype, other: torch.dtype) -> torch.dtype:
    if one in OF_DTYPE and other in OF_DTYPE:
        return product_of(OF_DTYPE[one], OF_DTYPE[other], False).dtype
    raise TypeError(f"a list's items cannot mix {one} and {other}")


def _row_stride(items: list[Tensor], like: Tensor) -> int | None:
    """In bytes, if all items have the same, and a last stride of 1."""
    if all(map(Tensor.is_contiguous, items)):
        return like.shape[1] * like.itemsize
    strides = {item.stride() for item in items if item.numel()}
    row_stride, last_stride = strides.pop()
    return row_stride * like.itemsize if last_stride == 1 and not strides else None
