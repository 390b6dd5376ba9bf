"""Sketches: each document as the set of its tokens' centroids, and the shortlist that they give.

A query token's cosines with all centroids make one column of an 8-bit table. A document's estimate
is MaxSim with each of its tokens replaced by that token's row of the table.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lateops._core.padding import offsets_of
from lateops._core.parts import picked
from lateops._core.problem import Side
from lateops.search.coding.codes import TINY, Directions, directions_of, norms, to_int8

TOP_LEVEL, TOP_GAIN, TOP_SIGN = 127, 255, 127
EVEN_GAIN = 243  # tokens at least this long all count as the longest
REFERENCE_ELEMENTS = 1 << 22


class Sketches(NamedTuple):
    """N documents with U entries in all. Tokens with one centroid and one sign are one entry."""

    offsets: Tensor  # [N + 1] int64
    ids: Tensor  # [U] int16, read as unsigned
    # [U] uint8: the token's length, where the document's longest is TOP_GAIN. None if all are that.
    gains: Tensor | None
    signs: Tensor | None  # [U] int8, where the document's largest is TOP_SIGN; only with gains
    scales: Tensor  # [N] float32: that longest length, times that largest sign


def owners_of(offsets: Tensor) -> Tensor:
    """The document of each token."""
    return torch.repeat_interleave(offsets.diff())


def largest_of(per_token: Tensor, owners: Tensor, documents: int) -> Tensor:
    """Each document's largest value, or zero."""
    return per_token.new_zeros(documents).scatter_reduce_(0, owners, per_token, "amax")


def sketched(offsets: Tensor, ids: Tensor, lengths: Tensor, signs: Tensor | None) -> Sketches:
    """From each token's centroid (int64), length and sign."""
    owners, count = owners_of(offsets), len(offsets) - 1
    scales = largest_of(lengths, owners, count)
    gains = (lengths / scales[owners].clamp(min=TINY) * TOP_GAIN).round_().long()
    keys = owners << 32 | ids << 16 | gains
    if signs is not None:
        largest = largest_of(signs.abs(), owners, count)
        levels = (signs / largest[owners].clamp(min=TINY) * TOP_SIGN).round_().long()
        keys, scales = keys | (levels & 0xFF) << 8, scales * largest
    keys = keys.sort().values
    is_longest = torch.ones_like(keys, dtype=torch.bool)
    is_longest[:-1] = keys[1:] >> 8 != keys[:-1] >> 8
    keys = keys[is_longest]
    is_even = signs is None and bool((gains >= EVEN_GAIN).all())
    return Sketches(
        offsets_of(torch.bincount(keys >> 32, minlength=count)),
        (keys >> 16).to(torch.int16),
        None if is_even else keys.to(torch.uint8),
        None if signs is None else (keys >> 8).to(torch.int8),
        scales,
    )


def reference_shortlist(
    q: Side, centroids: Directions, runs: Sequence[Sketches], allowed: Tensor | None, size: int
) -> Tensor:
    """`[Nq, size]`: the positions of the documents with the best estimates, best first.

    The queries are float32. Positions count through all the runs, and `allowed` has a bool for
    each. At least `size` are allowed. Of equal estimates the earliest win.
    """
    found = q.values.new_empty(q.rows.count, size, dtype=torch.int64)
    for n, query in enumerate(torch.arange(q.rows.count, device=found.device)):
        estimates = reference_estimates(picked(q, query[None])[0], centroids, runs)
        order = estimates.sort(descending=True, stable=True).indices
        found[n] = (order if allowed is None else order[allowed[order]])[:size]
    return found


def reference_estimates(q: Side, centroids: Directions, runs: Sequence[Sketches]) -> Tensor:
    """One masked query's estimate of each document's score. An empty document's is -inf."""
    assert q.mask is not None
    counts = q.mask & q.values.isfinite().all(-1)  # any other token ranks all documents alike
    rows = q.values[counts]
    near = directions_of(rows)
    weights = norms(near.codes.float()).float() * to_int8(rows)[1] / TOP_LEVEL
    weights = weights if q.weight is None else weights * q.weight[counts]
    products = centroids.codes.float() @ near.codes.float().T
    table = (products * (near.scales * TOP_LEVEL) * centroids.scales[:, None]).round_().int()
    return torch.cat([_estimates(table, weights, sketches) for sketches in runs])


def _estimates(table: Tensor, weights: Tensor, sketches: Sketches) -> Tensor:
    owners, lanes, gains = owners_of(sketches.offsets), len(weights), sketches.gains
    best = table.new_full((len(sketches.scales), lanes), -1 << 15)
    flips = torch.where(weights < 0, 0x7F, 0x80).int()  # the most favourable sign is the highest
    step = REFERENCE_ELEMENTS // max(lanes, 1)
    for begin in range(0, len(owners), step):
        entries = slice(begin, begin + step)
        keys = table[sketches.ids[entries].int() & 0xFFFF]
        keys = keys * (TOP_GAIN if gains is None else gains[entries, None])
        if sketches.signs is not None:  # the low byte carries the winner's sign through the maximum
            keys = keys & ~0xFF | (sketches.signs[entries, None].int() & 0xFF) ^ flips
        best.scatter_reduce_(0, owners[entries, None].expand_as(keys), keys, "amax")
    terms = best.float()
    if sketches.signs is not None:
        terms = (best & ~0xFF | 0x80).float() * (best ^ flips).to(torch.int8) / TOP_SIGN
    estimates = (terms * weights).sum(1) / TOP_GAIN * sketches.scales
    return estimates.where(sketches.offsets.diff() > 0, -torch.inf)
