"""Reads the queries or the documents, in any layout and codec, as a side."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lateops._core import codecs
from lateops._core.codecs import Codec
from lateops._core.door import admit
from lateops._core.limits import MAX_DIM, MAX_LENGTH
from lateops._core.padding import offsets_of
from lateops._core.problem import Side
from lateops._core.rows import PackedRows, PaddedRows, Rows, TableRows, with_values
from lateops._input import arrow, columns
from lateops._input.arguments import as_integers, as_tensor, as_tokens, axes_of, is_list
from lateops._input.arrays import torch_can_view
from lateops._input.lists import read_list
from lateops.bits import Bits
from lateops.packed import Packed


def is_one_batch(value: Any) -> bool:
    """Whether `read_side` takes it, as opposed to an iterable of things that it takes."""
    if is_list(value):
        return axes_of(value) in (0, 2, 3)
    return isinstance(value, (Tensor, np.ndarray, Packed, Bits)) or columns.is_column(value)


def read_side(
    name: str, value: Any, most_axes: int = 3, ids: np.ndarray | None = None
) -> tuple[Side, bool]:
    """The side without mask or weight, and whether it was a single `[L, D]` item.

    If no token tells D, as in `[]`, then `dim_of(side)` is 0; `with_dim` settles it. For a value
    that has a `listed_count`, `ids` picks items, and the others are never looked at.
    """
    of_dtype, single = codecs.OF_DTYPE, False
    rows: Rows
    if type(value) is not Tensor or value.is_nested:
        value, are_bits = _without_bits(name, value)
        value, of_dtype = _plainest(name, value), codecs.BITS_OF_DTYPE if are_bits else of_dtype
    if isinstance(value, Tensor):
        values = admit(name, value)
        shape = values.shape
        axes = len(shape)
        if not 2 <= axes <= most_axes:
            shapes = "[L, D] or [N, L, D]" + (" or [Nq, C, L, D]" if most_axes == 4 else "")
            raise ValueError(f"{name} must have shape {shapes}, got {list(shape)}")
        single = axes == 2
        count = shape[0] if axes == 3 else 1 if single else shape[0] * shape[1]
        rows = PaddedRows(values.unsqueeze(0) if single else values, count, shape[-2])
    else:
        rows = _read_packed(name, value) if isinstance(value, Packed) else _table(name, value, ids)
        values, shape = rows.like, rows.like.shape
        if isinstance(rows, TableRows) and not rows.tokens and not shape[-1]:
            return Side(rows, codecs.FLOAT32), False

    codec = of_dtype.get(values.dtype)
    if codec is None:
        raise TypeError(_dtype_refusal(name, values.dtype, of_dtype))
    if not 0 <= rows.length <= MAX_LENGTH:
        raise ValueError(f"{name} may have 0 to {MAX_LENGTH} tokens per item, got {rows.length}")
    if not 1 <= codec.dim(shape[-1]) <= MAX_DIM:
        raise ValueError(f"{name} may have D from 1 to {MAX_DIM}, got {codec.dim(shape[-1])}")
    if values.stride()[-1] != 1 and type(rows) is not TableRows:
        rows = with_values(rows, rows.like.contiguous())
    if not codec.has_gradient and values.requires_grad:  # which float8 can
        rows = with_values(rows, rows.like.detach())
    return Side(rows, codec), single


def dim_of(side: Side) -> int:
    return side.codec.dim(side.rows.like.shape[-1])


def with_dim(side: Side, like: Tensor, codec: Codec) -> Side:
    """A side without tokens, given the dtype, device and W of `like`."""
    offsets = torch.zeros(side.rows.count + 1, dtype=torch.int64, device=like.device)
    return Side(PackedRows(like.new_empty(0, like.shape[-1]), offsets, side.rows.count, 0), codec)


def listed_count(value: Any) -> int | None:
    """The number of items of a list or column, which costs time per item to read. Else None."""
    value = value.packed if isinstance(value, Bits) else value
    if isinstance(value, (Tensor, Packed)):
        return None
    if columns.is_column(value) or _is_array_of_items(value):
        return len(value)
    return len(value) if is_list(value) and axes_of(value) == 3 else None


def _is_array_of_items(value: Any) -> bool:
    """An `[N, L, D]` array that torch can view item by item at best, such as a reversed one."""
    is_array = isinstance(value, np.ndarray) and not torch.compiler.is_compiling()
    return is_array and value.ndim == 3 and value.size > 0 and not torch_can_view(value)


def _without_bits(name: str, value: Any) -> tuple[Any, bool]:
    if isinstance(value, Bits):
        return value.packed, True
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], Bits):
        if not all(isinstance(item, Bits) for item in value):
            raise TypeError(f"either all items of {name} are Bits, or none is")
        return [item.packed for item in value], True
    return value, False


def _plainest(name: str, value: Any) -> Any:
    """A tensor, `Packed`, an Arrow column or a sequence of items."""
    if isinstance(value, Tensor):
        return _unnested(name, value) if value.is_nested else value
    if isinstance(value, Packed) or _is_array_of_items(value):
        return value
    if not isinstance(value, (np.ndarray, list, tuple)) and columns.is_column(value):
        if column := columns.arrow_column(value):
            return column
        value = columns.as_array(value)
    return value if is_list(value) and axes_of(value) in (0, 3) else as_tokens(name, value)


def _unnested(name: str, nested: Any) -> Any:
    if nested.layout is not torch.jagged:
        return nested.unbind()
    if nested.ndim != 3 or not isinstance(nested.shape[2], int):
        raise ValueError(f"a jagged {name} must have shape [N, ragged, D], got {nested.shape}")
    if nested.lengths() is not None:
        return nested.unbind()
    return Packed(nested.values(), nested.offsets())


def _read_packed(name: str, packed: Packed) -> PackedRows:
    values = as_tensor(f"{name}.values", packed.values)
    offsets = as_integers(f"{name}.offsets", packed.offsets, values.device)
    if values.ndim != 2 or offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(
            f"a packed {name} must have values [T, D] and offsets [N + 1], "
            f"got {list(values.shape)} and {list(offsets.shape)}"
        )
    if not isinstance(packed.max_length, (int, torch.SymInt)):
        raise TypeError(f"{name}.max_length must be an int, got {type(packed.max_length).__name__}")
    return PackedRows(values, offsets, offsets.shape[0] - 1, packed.max_length)


def _table(name: str, value: Any, ids: np.ndarray | None) -> TableRows:
    if isinstance(value, columns.Column):
        return arrow.read_column(name, value, ids)
    items = value if ids is None else [value[n] for n in ids.tolist()]
    if rows := read_list(name, items):
        return rows
    count, like = len(items), torch.empty(0, 0, dtype=torch.float32, device="cpu")
    return TableRows([], offsets_of([0] * count), count, 0, 0, like, None, 0)


def _dtype_refusal(name: str, dtype: torch.dtype, of_dtype: dict[torch.dtype, Codec]) -> str:
    if of_dtype is codecs.BITS_OF_DTYPE:
        return f"Bits must wrap uint8 or int8 rows of packed bits, but {name} is {dtype}"
    if dtype is torch.uint8:
        return f"{name} is uint8; if it holds packed bits, pass lateops.Bits({name})"
    kinds = "float32, float16, bfloat16, float64, float8_e4m3fn or int8"
    return f"{name} must be {kinds}, got {dtype}"
