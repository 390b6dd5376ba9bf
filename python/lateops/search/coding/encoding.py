"""Turns documents into Tables, in one pass and in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lateops._core import codecs
from lateops._core.padding import compacted, offsets_of
from lateops._core.parts import sliced
from lateops._core.problem import Side
from lateops._core.rows import PackedRows, with_values
from lateops.search.coding import codes
from lateops.search.coding.centroids import Centroids, Report
from lateops.search.coding.sketches import largest_of, owners_of, sketched
from lateops.search.coding.tables import Encoding, Tables
from lateops.search.sides import even_ranges

PIECE_ELEMENTS = 1 << 20  # at a time, which bounds the temporaries; more on a GPU
WAITING_ELEMENTS = 80 << 20  # are gathered before centroids are chosen for them


def encode(
    sides: Iterable[Side],
    encoding: Encoding,
    earlier: Sequence[Tables] = (),
    on_training: Report | None = None,
) -> Iterator[Tables]:
    """The sides' documents, in order and in pieces, for a corpus that already holds `earlier`.

    `on_training` is told how many rounds of k-means are done, and how many there are.
    """
    pieces = map(_joined, _gathered(_pieces(sides, encoding.dim), PIECE_ELEMENTS // 4))
    if not encoding.centroids:
        yield from (_encoded(piece, encoding) for piece in pieces)
        return
    centroids = None
    for waiting in _gathered(pieces, WAITING_ELEMENTS):
        centroids = centroids or Centroids(encoding, earlier, waiting[0].values.device, on_training)
        tokens = codes.joined_directions([codes.directions_of(piece.values) for piece in waiting])
        for ids in centroids.assign(tokens).split([len(piece.values) for piece in waiting]):
            yield _encoded(waiting.popleft(), encoding, centroids, ids)


def _pieces(sides: Iterable[Side], dim: int) -> Iterator[Side]:
    """Packed copies of the real tokens, in a float type, a few documents at a time."""
    first = 0
    for side in sides:
        rows = side.rows
        lengths = np.full(rows.count, rows.length)
        if rows.offsets is not None:
            lengths = rows.offsets.diff().cpu().numpy()
        elements = PIECE_ELEMENTS if rows.like.is_cpu else 4 * PIECE_ELEMENTS
        for begin, end in even_ranges(lengths, elements // dim):
            piece = _as_floats(compacted(sliced(side, begin, end)), dim)
            _check_finite(piece, first + begin)
            yield piece
        first += rows.count


def _as_floats(piece: Side, dim: int) -> Side:
    values = piece.values.detach()
    if not piece.codec.has_gradient:  # int8, float8 and bits are all exact in bfloat16
        values = piece.codec.decode(values, piece.tables, dim, torch.bfloat16)
    signs = None if piece.weight is None else piece.weight.detach().float()
    rows = with_values(piece.rows, values.contiguous())
    return Side(rows, codecs.OF_DTYPE[values.dtype], None, signs)


def _check_finite(piece: Side, first: int) -> None:
    finite = piece.values.abs().amax(1).float().isfinite()
    finite = finite if piece.weight is None else finite & piece.weight.isfinite()
    if not finite.all():
        assert piece.rows.offsets is not None
        document = first + int(owners_of(piece.rows.offsets)[~finite][0])
        raise ValueError(f"d and d_sign must be finite, but document {document} has NaN or Inf")


def _gathered(pieces: Iterator[Side], enough: int) -> Iterator[deque[Side]]:
    waiting: deque[Side] = deque()
    elements = 0
    for piece in pieces:
        waiting.append(piece)
        elements += piece.values.numel() + piece.rows.count
        if elements >= enough:
            yield waiting
            waiting, elements = deque(), 0
    if waiting:
        yield waiting


def _joined(pieces: deque[Side]) -> Side:
    """Encoding has a cost for each piece, so small ones go together."""
    if len(pieces) == 1:
        return pieces[0]
    values = torch.cat(
        [piece.values for piece in pieces if len(piece.values)] or [pieces[0].values]
    )
    lengths = torch.cat([piece.rows.offsets.diff() for piece in pieces])  # type: ignore[union-attr]
    signs = [piece.weight for piece in pieces if piece.weight is not None]
    rows = PackedRows(values, offsets_of(lengths), len(lengths), max(p.rows.length for p in pieces))
    return Side(rows, codecs.OF_DTYPE[values.dtype], None, torch.cat(signs) if signs else None)


def _encoded(piece: Side, encoding: Encoding, centroids: Any = None, ids: Any = None) -> Tables:
    offsets, signs, codec = piece.rows.offsets, piece.weight, encoding.codec
    assert offsets is not None
    rows = codes.normalized(piece.values) if encoding.normalize else piece.values
    found: dict[str, Any] = {"offsets": offsets, "signs": signs}
    if encoding.has_residuals:
        found["codes"], found["factors"] = codes.to_residuals(rows, centroids.rows[ids], codec)
        found["centroid_ids"] = ids.to(torch.int16)
    else:
        to_codes = codes.to_sign_bits if codec.bits == 1 else codes.to_int8
        found["codes"], found["scales"] = to_codes(rows)
    if encoding.is_exact:
        near = found["codes"] * found["scales"][:, None]
        found["values"], found["bounds"] = piece.values, _bounds(rows, near, signs, offsets)
    if encoding.centroids:
        sketches = sketched(offsets, ids, codes.norms(rows).float(), signs)
        found |= {f"sketch_{name}": tensor for name, tensor in sketches._asdict().items()}
        found["centroids"], found["least_fit"] = centroids.rows, centroids.least_fit
    return Tables(encoding, **found)


def _bounds(rows: Tensor, near: Tensor, signs: Tensor | None, offsets: Tensor) -> Tensor:
    errors, lengths = codes.norms(rows - near).float(), codes.norms(rows).float()
    per_token = errors, lengths, torch.ones_like(errors) if signs is None else signs.abs()
    owners = owners_of(offsets)
    return torch.stack([largest_of(sizes, owners, len(offsets) - 1) for sizes in per_token], 1)
