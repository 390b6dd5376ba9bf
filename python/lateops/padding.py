"""Moves per-token values between a side's own layout and a padded `[N, length]` one.

All of it is index arithmetic on the side's device, safe for any offsets.
"""

import torch
from torch import Tensor

from lateops.arguments import offsets_of
from lateops.problem import Side


def token_numbers(side: Side) -> tuple[Tensor, Tensor]:
    """Each position's row in the flattened side, `[N, length]`, and which items are well formed.

    A position past its item's end gets the number of rows, one past the last.
    """
    device = side.values.device
    positions = torch.arange(side.length, device=device)
    if side.offsets is None:
        starts = torch.arange(side.size, device=device) * side.length
        return starts[:, None] + positions, torch.ones_like(starts, dtype=torch.bool)
    rows, starts, ends = side.values.shape[0], side.offsets[:-1], side.offsets[1:]
    valid = (starts >= 0) & (starts <= ends) & (ends <= rows) & (ends - starts <= side.length)
    numbers = starts[:, None] + positions
    return torch.where(valid[:, None] & (numbers < ends[:, None]), numbers, rows), valid


def padded(side: Side, per_token: Tensor) -> Tensor:
    """`[N, length]`, with zeros past each item's end."""
    if side.offsets is None:
        return per_token.reshape(side.size, side.length)
    return torch.cat([per_token, per_token.new_zeros(1)])[token_numbers(side)[0]]


def unpadded(side: Side, per_position: Tensor) -> Tensor:
    """The inverse of `padded`. Rows outside every item get zero."""
    if side.offsets is None:
        return per_position.reshape(side.values.shape[:-1])
    # Every position past an end lands in the spare last entry.
    per_token = per_position.new_zeros(side.values.shape[0] + 1)
    return per_token.index_put((token_numbers(side)[0],), per_position)[:-1]


def real_tokens(side: Side) -> Tensor:
    """`[N, length]`: which positions hold a real token."""
    if side.mask is not None:
        return padded(side, side.mask)
    return padded(side, side.values.new_ones(side.values.shape[:-1], dtype=torch.bool))


def compacted(side: Side) -> Side:
    """A copy of the real tokens alone, packed. It waits for the GPU, and keeps gradients."""
    real = real_tokens(side)
    offsets = offsets_of(real.sum(1))
    kept = real if side.offsets is None else token_numbers(side)[0][real]
    weight = None if side.weight is None else side.weight[kept]
    return Side(side.values[kept], offsets, None, weight, side.length)
