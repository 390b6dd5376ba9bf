"""Small made-up searches, on which a GPU's search kernels must agree with plain torch."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lateops._core.codecs import FLOAT32
from lateops._core.problem import Side
from lateops._core.rows import PackedRows, PaddedRows
from lateops.search.coding.codes import directions_of
from lateops.search.coding.encoding import encode
from lateops.search.coding.merging import merged
from lateops.search.coding.sketches import sketched
from lateops.search.coding.tables import Encoding, Part, Tables

DOCUMENTS, LENGTH, CENTROIDS = 600, 6, 300


def _random(device: torch.device, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def outline(dim: int, signed: bool, device: torch.device) -> Side:
    """No queries at all, in float32."""
    rows = PaddedRows(torch.empty(0, 0, dim, dtype=torch.float32, device=device), 0, 0)
    return Side(rows, FLOAT32, None, rows.values if signed else None)


def queries(like: Side, length: int = 9) -> Side:
    """Two queries with the dtype and layout of `like`, and its having a mask or weights."""
    device = like.values.device
    values = _random(device, 2, length, like.values.shape[-1]).to(like.values.dtype)
    rows: Any = PaddedRows(values, 2, length)
    if like.rows.offsets is not None:
        rows = PackedRows(values.flatten(0, 1), torch.arange(3, device=device) * length, 2, length)
    noise = _random(device, *rows.token_shape)
    mask, weight = None if like.mask is None else noise > -1, None if like.weight is None else noise
    return Side(rows, like.codec, mask, weight)


def tables(encoding: Encoding, device: torch.device) -> Tables:
    rows = PaddedRows(_random(device, DOCUMENTS, LENGTH, encoding.dim), DOCUMENTS, LENGTH)
    signs = _random(device, DOCUMENTS, LENGTH) if encoding.signed else None
    pieces = encode([Side(rows, FLOAT32, None, signs)], encoding._replace(centroids=False))
    return merged([Part(piece) for piece in pieces])


def centroid_scan(
    like: Side, kinds: Iterable[tuple[bool, bool]], has_filter: bool
) -> tuple[Any, ...]:
    """Arguments for a shortlist, with sketches for each (has gains, has signs)."""
    device, dim, runs = like.values.device, like.values.shape[-1], []
    for n, (has_gains, has_signs) in enumerate(kinds):
        noise = _random(device, 3, DOCUMENTS * LENGTH + n)[:, n:]
        ids, lengths = (noise[0] * 1e4).long() % CENTROIDS, 1 + noise[1].abs() * has_gains
        offsets = torch.arange(DOCUMENTS + 1, device=device) * LENGTH
        runs.append(sketched(offsets, ids, lengths, noise[2] if has_signs else None))
    allowed = _random(device, DOCUMENTS * len(runs)) > 0 if has_filter else None
    return queries(like, 40), directions_of(_random(device, CENTROIDS, dim)), runs, allowed, 20
