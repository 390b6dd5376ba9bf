"""Ragged batches without padding."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lateops._core.contents import check_rows
from lateops._core.padding import compacted, offsets_of
from lateops._core.rows import PaddedRows
from lateops._input.arguments import as_integers, as_tensor, as_tokens
from lateops.bits import Bits


@dataclass(frozen=True, eq=False)
class Packed:
    """N items laid end to end: item n is `values[offsets[n]:offsets[n + 1]]`.

    It has a length, and can be iterated and indexed. An integer gives that item's `[length, D]`
    rows. A slice, a list of indices or a bool mask gives a `Packed` of those items.

    Args:
        values: `[T, D]`, all the items' tokens.
        offsets: `[N + 1]` integers, rising.
        max_length: A bound on the items' lengths. Left out, it is read from `offsets`, which waits
            for the GPU once, here.

    Example:
        >>> import torch, lateops
        >>> packed = lateops.Packed(torch.randn(9, 16), [0, 2, 9])
        >>> [len(item) for item in packed]
        [2, 7]
    """

    values: Tensor
    offsets: Tensor
    max_length: int

    def __init__(self, values: Any, offsets: Any, max_length: int | None = None) -> None:
        if max_length is None or not (isinstance(values, Tensor) and isinstance(offsets, Tensor)):
            values = as_tokens("values", values)
            offsets = as_integers("offsets", offsets, None)
            if offsets.ndim != 1 or offsets.shape[0] == 0:
                raise ValueError(f"offsets must have shape [N + 1], got {list(offsets.shape)}")
            if max_length is None:
                max_length = max(int(offsets.diff().max()), 0) if offsets.shape[0] > 1 else 0
        if isinstance(max_length, (np.integer, Tensor)):
            max_length = operator.index(max_length)
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "offsets", offsets.to(values.device))
        object.__setattr__(self, "max_length", max_length)

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    def __iter__(self) -> Iterator[Tensor]:
        return (self.values[begin:end] for begin, end in pairwise(self.offsets.tolist()))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            ids = range(len(self))[index]
            if ids.step == 1:  # a view
                offsets = self.offsets[ids.start : ids.start + len(ids) + 1]
                first, end = int(offsets[0]), int(offsets[-1])
                return Packed(self.values[first:end], offsets - first, self.max_length)
            index = ids
        if np.ndim(index) == 0 if not isinstance(index, Tensor) else index.ndim == 0:
            item = range(len(self))[index]
            begin, end = self.offsets[item : item + 2].tolist()
            return self.values[begin:end]
        chosen = as_tensor("the index", index).to(self.offsets.device)
        chosen = chosen if chosen.dtype is torch.bool else as_integers("the index", chosen, None)
        starts = self.offsets[:-1][chosen]
        lengths = self.offsets[1:][chosen] - starts
        offsets = offsets_of(lengths)
        shifts = (starts - offsets[:-1]).repeat_interleave(lengths)
        rows = shifts + torch.arange(len(shifts), device=shifts.device)
        return Packed(self.values[rows], offsets, self.max_length)

    def to(self, *args: Any, **kwargs: Any) -> "Packed":
        """The same items with `values.to(*args, **kwargs)`, and the offsets on the same device.

        Example:
            >>> import torch, lateops
            >>> lateops.pack([torch.randn(3, 8)]).to(torch.float16).values.dtype
            torch.float16
        """
        return Packed(self.values.to(*args, **kwargs), self.offsets, self.max_length)


def pack(items: Any, mask: Any = None) -> Any:
    """Lays the real tokens of some items end to end. Gradients flow back to the input.

    Args:
        items: `[N, L, D]`, or N items in any ragged layout that the ops take.
        mask: Non-zero for a real token, shaped as the ops take it. By default all are real.

    Returns:
        A `Packed` of N items. If `items` are `Bits`, it is wrapped in `Bits` too.

    Example:
        >>> import torch, lateops
        >>> lateops.pack([torch.randn(2, 16), torch.randn(7, 16)]).offsets
        tensor([0, 2, 9])
    """
    from lateops._input import per_token, sides  # they read `Packed`

    side, single = sides.read_side("items", items)
    if single:
        shape = list(side.values.shape[1:])
        raise ValueError(f"items must be a list or have shape [N, L, D], got {shape}")
    if not sides.dim_of(side):
        raise ValueError("items must hold at least one [length, D] tensor, got an empty list")
    rows = side.rows
    if mask is not None:
        check_rows("items", rows)
        side = compacted(per_token.attach("items", side, False, mask, None))
        packed = Packed(side.values, side.rows.offsets)
    elif isinstance(rows, PaddedRows):
        offsets = torch.arange(rows.count + 1, device=rows.values.device) * rows.length
        packed = Packed(rows.values.flatten(0, 1), offsets, rows.length)
    else:
        side = side.joined()
        packed = Packed(side.values, side.rows.offsets, rows.length)
    return Bits(packed) if side.codec.bits == 1 else packed


torch.export.register_dataclass(Packed, serialized_type_name="lateops.Packed")
