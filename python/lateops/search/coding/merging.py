"""Merges Tables of one corpus and drops their removed documents. No token is encoded again."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lateops.search.coding.sketches import TOP_GAIN
from lateops.search.coding.tables import Part, Tables, expected, with_most_centroids
from lateops.search.sides import even_ranges, tokens_in

PIECE_ELEMENTS = 1 << 22
# The first axis of a tensor, and the offsets that divide it among the documents.
OFFSETS_OF = {"T": "offsets", "U": "sketch_offsets"}

Shapes = dict[str, tuple[torch.dtype, tuple[int, ...]]]


def merged_shapes(parts: Sequence[Part]) -> Shapes:
    """The dtype and shape of each tensor of the merged Tables."""
    runs = [part.tables for part in parts]
    held, sizes = [tables.tensors for tables in runs], Counter[Any]()
    for tensors, part in zip(held, parts, strict=True):
        removed = torch.tensor(() if part.removed is None else part.removed, dtype=torch.int64)
        removed = removed.to(part.tables.device)
        sizes["N"] += len(part.tables) - len(removed)
        for axis, name in OFFSETS_OF.items():
            if (offsets := tensors.get(name)) is not None:
                sizes[axis] += int(offsets[-1] - (offsets[removed + 1] - offsets[removed]).sum())
        sizes["K"] = max(sizes["K"], len(tensors.get("centroids", ())))
    sizes["N + 1"] = sizes["N"] + 1
    shapes = {}
    for name, (_, shape) in expected(runs[0].encoding).items():
        having = [tensors[name] for tensors in held if name in tensors]
        if dtypes := [t.dtype for t in having if t.numel()] or [t.dtype for t in having]:
            dtype = reduce(torch.promote_types, dtypes)
            shapes[name] = dtype, tuple(sizes[n] if isinstance(n, str) else n for n in shape)
    return shapes


def merged_pieces(parts: list[Part]) -> Iterator[dict[str, Tensor]]:
    """The merged tensors, in pieces to append along their first axis. It empties the list."""
    shapes, encoding = merged_shapes(parts), parts[0].tables.encoding
    axes = {name: shape[0] for name, (_, shape) in expected(encoding).items() if name in shapes}
    latest = with_most_centroids(part.tables for part in parts).tensors
    first = {name: latest[name] for name, axis in axes.items() if axis in ("K", 1)}
    yield first | {name: latest[name][:1] for name, axis in axes.items() if axis == "N + 1"}
    del latest
    ends = Counter[str]()
    while parts:
        tables, removed = parts.pop(0)
        kept = np.delete(np.arange(len(tables)), [] if removed is None else removed)
        for begin, end in even_ranges(tables.lengths[kept], PIECE_ELEMENTS // encoding.dim):
            if begin < end:
                piece = _piece(tables, kept[begin:end], axes, ends)
                yield {name: tensor.to(shapes[name][0]) for name, tensor in piece.items()}


def _piece(
    tables: Tables, kept: np.ndarray, axes: dict[str, Any], ends: Counter[str]
) -> dict[str, Tensor]:
    tensors, piece = tables.tensors, {}
    documents = torch.from_numpy(kept).to(tables.device)
    index: dict[Any, Any] = {"N": documents}
    for axis, name in OFFSETS_OF.items():
        if name in tensors:
            index[axis], offsets = tokens_in(tensors[name], documents)
            piece[name] = offsets[1:] + ends[name]
            ends[name] += int(offsets[-1])
    for name, axis in axes.items():
        if axis in index and name in tensors:
            piece[name] = tensors[name][index[axis]]
    if "sketch_gains" in axes and "sketch_gains" not in piece:
        piece["sketch_gains"] = torch.full_like(piece["sketch_ids"], TOP_GAIN)
    return piece


def filled(tensors: dict[str, Tensor], pieces: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The tensors, with the pieces written into them one after another."""
    ends = Counter[str]()
    for piece in pieces:
        for name, rows in piece.items():
            tensors[name][ends[name] : ends[name] + len(rows)] = rows
            ends[name] += len(rows)
    return tensors


def merged(parts: Sequence[Part]) -> Tables:
    """The live documents of all the parts, in order, on the first one's device."""
    first = parts[0].tables
    tensors = {
        name: torch.empty(shape, dtype=dtype, device=first.device)
        for name, (dtype, shape) in merged_shapes(parts).items()
    }
    return Tables(first.encoding, **filled(tensors, merged_pieces(list(parts))))
