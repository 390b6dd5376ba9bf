"""Moves per-token values between a side's own layout and a padded `[N, length]` one.

All of it is index arithmetic on the side's device, safe for any offsets and ids.
"""

from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from lateops._core.problem import Side
from lateops._core.rows import PackedRows, Rows


class Tokens(NamedTuple):
    """Some items' tokens, padded to the side's length."""

    numbers: Tensor  # [..., length]: each one's place among the side's tokens, or 0 if outside
    inside: Tensor  # [..., length]: whether the item has that position
    valid: Tensor  # [...]: whether the item's id and offsets are in range


def as_int64(numbers: list[int]) -> Tensor:
    if torch.compiler.is_compiling() or not numbers:
        return torch.tensor(numbers, dtype=torch.int64, device="cpu")
    return torch.frombuffer(array("q", numbers), dtype=torch.int64)  # ten times as fast


def offsets_of(lengths: list[int] | Tensor) -> Tensor:
    if isinstance(lengths, Tensor):
        return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return as_int64([0, *lengths]).cumsum(0)


def tokens_of(rows: Rows, ids: Tensor | None = None) -> Tokens:
    """The tokens of the items `ids`, by default of all. Id -1 is an empty item."""
    device = rows.like.device
    positions = torch.arange(rows.length, device=device)
    ids = torch.arange(rows.count, device=device) if ids is None else ids
    exists = (ids >= 0) & (ids < rows.count)
    known = ids.where(exists, 0)
    if rows.offsets is None:
        starts = known * rows.length
        ends = starts + rows.length
    else:
        offsets = rows.offsets.to(device, non_blocking=device.type != "cpu")
        starts, ends = offsets[known], offsets[known + exists]
        in_order = (starts >= 0) & (starts <= ends) & (ends <= rows.token_shape[0])
        exists = exists & in_order & (ends - starts <= rows.length)
    numbers = starts[..., None] + positions
    inside = exists[..., None] & (numbers < ends[..., None])
    return Tokens(numbers.where(inside, 0), inside, exists | (ids == -1))


def taken(per_token: Tensor, tokens: Tokens) -> Tensor:
    """The entries of `[T, ...]` for those tokens. Positions outside an item get the first one."""
    if not per_token.shape[0]:
        per_token = torch.cat([per_token, per_token.new_zeros(1, *per_token.shape[1:])])
    return per_token[tokens.numbers]


def padded(rows: Rows, per_token: Tensor) -> Tensor:
    """`[N, length]`, with zeros past each item's end."""
    if rows.offsets is None:
        return per_token.reshape(rows.count, rows.length)
    tokens = tokens_of(rows)
    return taken(per_token, tokens).masked_fill(~tokens.inside, 0)


def unpadded(rows: Rows, per_position: Tensor) -> Tensor:
    """The inverse of `padded`, which keeps any further axes. Rows outside every item get zero."""
    further = per_position.shape[2:]
    if rows.offsets is None:
        return per_position.reshape(*rows.token_shape, *further)
    tokens, spare = tokens_of(rows), rows.token_shape[0]
    per_token = per_position.new_zeros(spare + 1, *further)
    return per_token.index_put((tokens.numbers.where(tokens.inside, spare),), per_position)[:-1]


def real_tokens(side: Side) -> Tensor:
    """`[N, length]`: which positions hold a real token."""
    return tokens_of(side.rows).inside if side.mask is None else padded(side.rows, side.mask)


def padded_weights(side: Side) -> Tensor:
    """`[N, length]`, with zeros where there is no real token."""
    assert side.weight is not None
    return padded(side.rows, side.weight).where(real_tokens(side), 0)


def has_real_tokens(side: Side) -> Tensor:
    """`[N]`, in memory that follows the tokens and not the longest item."""
    rows, mask, device = side.rows, side.mask, side.rows.like.device
    if rows.offsets is None:
        if mask is None:
            return torch.full((rows.count,), rows.length > 0, device=device)
        return mask.reshape(rows.count, rows.length).any(1)
    offsets = rows.offsets.to(device, non_blocking=device.type != "cpu")
    if mask is not None:
        offsets = offsets_of(mask)[offsets.clamp(0, mask.shape[0])]
    return offsets.diff() > 0


def compacted(side: Side) -> Side:
    """A copy of the real tokens alone, packed. Offsets must be valid.

    It waits for the GPU, and keeps gradients.
    """
    side = side.joined()
    rows = side.rows
    if rows.offsets is None:
        kept = real_tokens(side).view(rows.token_shape)
        offsets = offsets_of(kept.view(rows.count, rows.length).sum(1))
    else:
        first, end = rows.offsets[[0, -1]].tolist()
        kept, offsets = torch.arange(first, end, device=rows.like.device), rows.offsets - first
        if side.mask is not None:
            real = side.mask[first:end]
            kept, offsets = kept[real], offsets_of(real)[offsets]
    packed = PackedRows(side.values[kept], offsets, rows.count, rows.length)
    weight = None if side.weight is None else side.weight[kept]
    return Side(packed, side.codec, None, weight, side.tables.of_tokens(kept))
