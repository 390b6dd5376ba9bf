"""Sketches documents again, once the corpus has centroids that they have never met.

Only the sketches change. Codes and residuals stay as they are, and so do all scores.
"""

import dataclasses
from collections.abc import Sequence

import torch

from lateops._core.padding import offsets_of
from lateops.search.coding import codes
from lateops.search.coding.centroids import nearest
from lateops.search.coding.encoding import PIECE_ELEMENTS
from lateops.search.coding.sketches import TOP_GAIN, Sketches, sketched
from lateops.search.coding.tables import Part, Tables, with_most_centroids
from lateops.search.sides import even_ranges

# Tables with more tokens are only worth the work once the centroids have grown by that factor.
FEW_TOKENS, MUCH_GROWTH = 1 << 16, 1.1


def refreshed(parts: Sequence[Part]) -> list[Part]:
    """The parts, ready for a merge, after which nothing would tell which of them were behind."""
    encoding = parts[0].tables.encoding
    # Sign bits are too coarse to find a token's centroid from.
    if not encoding.centroids or encoding.codec.bits == 1:
        return list(parts)
    latest = with_most_centroids(part.tables for part in parts)
    return [Part(_refreshed(tables, latest), removed) for tables, removed in parts]


def _refreshed(tables: Tables, latest: Tables) -> Tables:
    assert tables.centroids is not None and latest.centroids is not None
    enough = len(tables.centroids) * (MUCH_GROWTH if tables.tokens > FEW_TOKENS else 1)
    if not tables.tokens or len(latest.centroids) <= enough:
        return tables
    centroids = codes.Directions(*(t.to(tables.device) for t in latest.centroid_directions))
    pieces = []
    for begin, end in even_ranges(tables.lengths, PIECE_ELEMENTS // tables.encoding.dim):
        offsets = tables.offsets[begin : end + 1]
        tokens = slice(int(offsets[0]), int(offsets[-1]))
        rows = tables.decoded(tokens)
        rows = codes.normalized(rows) if tables.encoding.normalize else rows
        ids = nearest(codes.directions_of(rows), centroids).ids
        signs = None if tables.signs is None else tables.signs[tokens]
        pieces.append(sketched(offsets - offsets[0], ids, codes.norms(rows).float(), signs))
    # Decoding makes lengths uneven that were not, so the documents keep their own scales.
    new = _joined(pieces, tables.sketch_gains is not None)._replace(scales=tables.sketches.scales)
    changes = {f"sketch_{name}": tensor for name, tensor in new._asdict().items()}
    return dataclasses.replace(
        tables, centroids=latest.centroids, least_fit=latest.least_fit, **changes
    )


def _joined(pieces: list[Sketches], with_gains: bool) -> Sketches:
    offsets = offsets_of(torch.cat([piece.offsets.diff() for piece in pieces]))
    gains = [
        torch.full_like(p.ids, TOP_GAIN, dtype=torch.uint8) if p.gains is None else p.gains
        for p in pieces
    ]
    signs = [piece.signs for piece in pieces if piece.signs is not None]
    return Sketches(
        offsets,
        torch.cat([piece.ids for piece in pieces]),
        torch.cat(gains) if with_gains else None,
        torch.cat(signs) if signs else None,
        torch.cat([piece.scales for piece in pieces]),
    )
