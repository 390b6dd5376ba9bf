"""Reads a side's mask and its weights or signs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lateops._core.padding import real_tokens, tokens_of, unpadded
from lateops._core.problem import Side
from lateops._core.rows import Rows
from lateops._core.tracing import is_plain_eager
from lateops._input import columns
from lateops._input.arguments import (
    as_mask,
    as_reals,
    as_tensor,
    axes_of,
    is_list,
    is_ragged_list,
    require_shape,
)


def attach(
    name: str,
    side: Side,
    single: bool,
    mask: Any,
    weight: Any,
    weight_name: str = "weight",
    dtype: torch.dtype = torch.float32,
    candidates: Tensor | None = None,
) -> Side:
    """The side with its mask, and with its weight in `dtype`.

    Given `candidates`, entries of other items may be left unconverted, and must not be read.
    """
    rows = side.rows
    shape, device = rows.token_shape[1 if single else 0 :], rows.like.device
    few = candidates if candidates is not None and _picks_few(side, weight, candidates) else None
    if mask is not None:
        label = f"{name}_mask"
        mask = _converted_in_part(_joined(label, mask, rows), rows, few, torch.bool)
        mask = as_mask(label, mask, shape, device)
        mask = mask[None] if single else mask
    if weight is not None:
        label = f"{name}_{weight_name}"
        weight = _converted_in_part(_joined(label, weight, rows), rows, few, dtype)
        weight = as_reals(label, weight, device, dtype)
        require_shape(label, weight, shape)
        weight = weight[None] if single else weight
    return Side(rows, side.codec, mask, weight, side.tables)


def require_both_signs(q_sign: Any, d_sign: Any) -> None:
    if (q_sign is None) != (d_sign is None):
        missing = "q_sign" if q_sign is None else "the documents' d_sign"
        raise ValueError(f"signs go on both sides or on neither, and {missing} is missing")


def is_item_by_item(value: Any) -> bool:
    """Whether a ragged side's mask or weight has an entry for each item, not for each token."""
    return axes_of(value) == 2 or (is_ragged_list(value) and len(value) > 0)


def unwrapped(value: Any) -> Any:
    """A column or a nested tensor as a list, an array or a plain tensor."""
    if isinstance(value, Tensor):
        if not value.is_nested:
            return value
        is_dense = value.layout is torch.jagged and value.lengths() is None  # type: ignore[attr-defined]
        return value.values() if is_dense else value.unbind()
    is_plain = is_list(value) or isinstance(value, np.ndarray)
    return columns.as_array(value) if not is_plain and columns.is_column(value) else value


def _joined(name: str, value: Any, rows: Rows) -> Any:
    """A ragged side's mask or weight, given item by item, as one `[T]` tensor."""
    if rows.offsets is None:
        return value
    value = unwrapped(value)
    if not is_item_by_item(value):
        return value
    value = as_tensor(name, value) if isinstance(value, Tensor) else value
    parts = [as_tensor(name, [] if part is None else part) for part in value]
    if len(parts) != rows.count:
        raise ValueError(f"{name} must have {rows.count} items, got {len(parts)}")
    if rows.offsets.is_cpu and not torch.compiler.is_compiling():
        lengths = rows.offsets.diff().tolist()
    else:
        lengths = [part.numel() for part in parts]  # reading the offsets would wait for the GPU
    for n, part in enumerate(parts):
        if part.shape != (lengths[n],):
            require_shape(f"{name}[{n}]", part, (lengths[n],))
    joined = torch.cat([part for part in parts if part.numel()] or parts[:1])
    return joined if isinstance(value[0], Tensor) else joined.to(rows.like.device)


def _picks_few(side: Side, weight: Any, candidates: Tensor) -> bool:
    """A gradient of the documents visits them all, and so needs every entry."""
    trains = side.rows.like.requires_grad or getattr(weight, "requires_grad", is_list(weight))
    if not is_plain_eager() or (trains and torch.is_grad_enabled()):
        return False
    return 8 * candidates.numel() < side.rows.count


def _converted_in_part(value: Any, rows: Rows, ids: Tensor | None, dtype: torch.dtype) -> Any:
    """Converts only the entries of the items `ids`. The rest of the memory is never touched."""
    if ids is None or is_list(value) or getattr(value, "shape", None) != rows.token_shape:
        return value
    given = as_tensor("a mask or weight", value)
    is_ready = given.dtype is dtype and given.is_contiguous()
    if is_ready or given.device != ids.device or given.is_complex() or not given.numel():
        return value
    ids = ids.flatten()
    where = ids.clamp(0, rows.count - 1) if rows.offsets is None else tokens_of(rows, ids).numbers
    whole = given.new_empty(given.shape, dtype=dtype)
    whole[where] = given[where].to(dtype)
    return whole


def _weighted_for_mean(q: Side, dtype: torch.dtype = torch.float32) -> Side:
    real = real_tokens(q)
    counts = real.sum(1, keepdim=True).clamp(min=1).to(dtype)
    share = unpadded(q.rows, counts.reciprocal().expand_as(real))
    return q._replace(weight=share.contiguous() if q.weight is None else q.weight * share)


def reduced(q: Side, reduce: str, dtype: torch.dtype = torch.float32) -> Side:
    """The queries, weighted so that their sum is that reduction."""
    if reduce not in ("sum", "mean"):
        raise ValueError(f'reduce must be "sum" or "mean", got {reduce!r}')
    return q if reduce == "sum" else _weighted_for_mean(q, dtype)
