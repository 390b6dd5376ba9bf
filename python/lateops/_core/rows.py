"""Rows: where the tokens of a side's items lie. Their last stride is 1.

Each kind has `count` items of at most `length` tokens. W is the number of stored columns, which is
D unless the codec packs several elements into a byte.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Addressing(NamedTuple):
    """What native code needs to find a row. Strides are in bytes."""

    first: int  # the address of the first row
    tokens: int
    group_size: int
    group_stride: int
    item_stride: int
    row_stride: int


class PaddedRows(NamedTuple):
    values: Tensor  # [N, L, W], or [Nq, C, L, W]
    count: int  # type: ignore[assignment]
    length: int

    @property
    def offsets(self) -> None:
        return None

    @property
    def addresses(self) -> None:
        return None

    @property
    def like(self) -> Tensor:
        """A tensor with the rows' dtype, device and W."""
        return self.values

    @property
    def token_shape(self) -> tuple[int, ...]:
        """The shape of a mask."""
        return self.values.shape[:-1]

    def addressing(self) -> Addressing:
        values, count, length = self
        strides, size = values.stride(), values.itemsize
        group_size = count if len(strides) == 3 else values.shape[1]
        return Addressing(
            values.data_ptr(),
            count * length,
            group_size,
            strides[0] * size,
            strides[-3] * size,
            strides[-2] * size,
        )


class PackedRows(NamedTuple):
    values: Tensor  # [T, W]
    offsets: Tensor  # int64 [N + 1], not yet checked against T and `length`
    count: int  # type: ignore[assignment]
    length: int

    @property
    def addresses(self) -> None:
        return None

    @property
    def like(self) -> Tensor:
        return self.values

    @property
    def token_shape(self) -> tuple[int, ...]:
        return self.values.shape[:1]

    def addressing(self) -> Addressing:
        values = self.values
        row_stride = values.stride()[0] * values.itemsize
        return Addressing(values.data_ptr(), values.shape[0], self.count, 0, 0, row_stride)


class TableRows(NamedTuple):
    """Items in allocations of their own, such as a list's or a column's.

    Masks and weights are `[T]`, as if the items lay end to end.
    """

    items: Sequence[Tensor]  # [length, W] each
    offsets: Tensor  # int64 [N + 1], valid, and on the CPU whatever the items' device
    count: int  # type: ignore[assignment]
    length: int
    tokens: int
    like: Tensor  # [0, W], in the dtype that the items promote to
    # Where each item starts. None unless all are on the CPU, with one dtype and one `row_stride`.
    addresses: Tensor | None
    row_stride: int

    @property
    def token_shape(self) -> tuple[int, ...]:
        return (self.tokens,)

    @property
    def trainable(self) -> Sequence[Tensor]:
        """The items that could have gradients. A column's, which are made on demand, cannot."""
        return self.items if isinstance(self.items, list) else ()

    def addressing(self) -> Addressing:
        return Addressing(0, self.tokens, self.count, 0, 0, self.row_stride)

    def joined(self) -> PackedRows:
        """A copy, through which gradients reach the items."""
        like = self.like
        parts = [item if item.dtype is like.dtype else item.to(like.dtype) for item in self.items]
        values = torch.cat(parts) if parts else like
        offsets = self.offsets.to(like.device, non_blocking=True)
        return PackedRows(values, offsets, self.count, self.length)


Rows = PaddedRows | PackedRows | TableRows


def with_values(rows: Rows, values: Tensor) -> Rows:
    """Padded or packed rows in the same layout, over another tensor."""
    assert not isinstance(rows, TableRows)
    return rows._replace(values=values)
