"""Ragged batches without padding."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lateops.arguments import as_integers, as_items, as_mask, as_tensor, is_list, offsets_of


@dataclass(frozen=True, eq=False)
class Packed:
    """N items laid end to end: item n is `values[offsets[n]:offsets[n + 1]]`.

    `max_length` bounds the items' lengths. Left out, it is read from `offsets`, which waits for
    the GPU once, here.
    """

    values: Tensor
    offsets: Tensor
    max_length: int

    def __init__(self, values: Tensor, offsets: Any, max_length: int | None = None) -> None:
        if max_length is None or not isinstance(offsets, Tensor):
            values = as_tensor("values", values)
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

    def to(self, *args: Any, **kwargs: Any) -> "Packed":
        """The same items with `values.to(...)`, and the offsets on the same device."""
        return Packed(self.values.to(*args, **kwargs), self.offsets, self.max_length)


def pack(items: Sequence[Any] | Tensor, mask: Any = None) -> Packed:
    """Packs a list of `[length, D]` tensors or arrays, or the real rows of an `[N, L, D]` tensor.

    Gradients flow back to the input.
    """
    if mask is None and is_list(items):
        tensors, lengths = as_items("items", list(items))
        if not tensors:
            raise ValueError("items must hold at least one [length, D] tensor, got an empty list")
        return Packed(torch.cat(tensors), offsets_of(lengths), max(lengths))
    padded = as_tensor("items", items)
    if padded.ndim != 3:
        raise ValueError(f"items must be a list or have shape [N, L, D], got {list(padded.shape)}")
    count, length, _ = padded.shape
    if mask is None:
        return Packed(padded.flatten(0, 1), torch.arange(count + 1) * length, length)
    real = as_mask("mask", mask, padded.shape[:2], padded.device)
    return Packed(padded[real], offsets_of(real.sum(1)))


torch.export.register_dataclass(Packed, serialized_type_name="lateops.Packed")
