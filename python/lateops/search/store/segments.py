"""Segments: immutable runs of documents with their ids, and when neighbours are merged."""

import mmap
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lateops.search.coding import merging
from lateops.search.coding.refreshing import refreshed
from lateops.search.coding.tables import Part, Tables
from lateops.search.store.files import MappedFile, Stream, release_pages
from lateops.search.store.ids import ABSENT, Ids

# A segment stays this many times as large as the next. More means fewer segments to search, and
# more copying: a document is copied about GROWTH / 2 times for each GROWTH-fold growth.
GROWTH = 8
SMALLEST_SIZE = 256  # in tokens; copying so few costs less than searching one more segment
MOST_REMOVED = 1 / 3  # of a segment's documents, before it is rewritten without them
RESIDENT_BYTES = 1 << 26  # of mapped files, while they are merged


@dataclass(frozen=True, eq=False)
class Tombstones:
    """The positions of removed documents, in sorted runs that at least halve in length.

    A removal makes new tombstones without copying the earlier ones, but for amortised merges.
    """

    runs: tuple[np.ndarray, ...] = ()

    def __len__(self) -> int:
        return sum(map(len, self.runs))

    def plus(self, positions: np.ndarray) -> "Tombstones":
        runs = [*self.runs, np.sort(positions)]
        while len(runs) > 1 and len(runs[-2]) < 2 * len(runs[-1]):
            runs[-2:] = [_sorted_union(runs[-2:])]
        return Tombstones(tuple(runs)) if len(positions) else self

    def hide(self, positions: np.ndarray) -> None:
        for run in self.runs:
            positions[run[run[:-1].searchsorted(positions)] == positions] = ABSENT

    @cached_property
    def positions(self) -> np.ndarray | None:
        return _sorted_union(self.runs) if self.runs else None


NO_TOMBSTONES = Tombstones()


def _sorted_union(runs: Sequence[np.ndarray]) -> np.ndarray:
    return np.sort(np.concatenate(runs), kind="stable")


@dataclass(frozen=True, eq=False)
class Segment:
    tables: Tables
    ids: Ids
    file: MappedFile | None = None  # if the tables lie in it
    number: int = 0  # which names its file in a folder
    removed: Tombstones = NO_TOMBSTONES

    @property
    def count(self) -> int:
        """Removed documents keep their positions, and so they count."""
        return len(self.ids.values)

    @property
    def live(self) -> int:
        return self.count - len(self.removed)

    @property
    def size(self) -> float:
        """About what copying its live documents costs."""
        return (self.tables.tokens + self.count) * self.live / self.count

    @property
    def row_bytes(self) -> int:
        """Most of its memory, and none that it shares with other segments."""
        return self.tables.side.values.nbytes

    @property
    def part(self) -> Part:
        return Part(self.tables, self.removed.positions)

    @property
    def live_ids(self) -> np.ndarray:
        removed = self.removed.positions
        return self.ids.values if removed is None else np.delete(self.ids.values, removed)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Each id's position, or -1 if it is absent or removed."""
        positions = self.ids.find(ids)
        self.removed.hide(positions)
        return positions

    def without(self, positions: np.ndarray) -> "Segment":
        return replace(self, removed=self.removed.plus(positions))


class Merge(NamedTuple):
    """The live documents of some segments, on their way to becoming one."""

    ids: np.ndarray
    stream: Stream


def merge(segments: list[Segment]) -> Merge:
    """It empties the list, so that each segment's memory can be freed once it is copied."""
    ids = np.concatenate([segment.live_ids for segment in segments])
    parts = refreshed([segment.part for segment in segments])
    files = weakref.WeakSet(segment.file.data for segment in segments if segment.file)
    segments.clear()
    shapes = merging.merged_shapes(parts)
    return Merge(ids, Stream(shapes, _releasing(merging.merged_pieces(parts), files)))


def _releasing(
    pieces: Iterable[Mapping[str, Tensor]], mappings: "weakref.WeakSet[mmap.mmap]"
) -> Iterator[Mapping[str, Tensor]]:
    read = 0
    for piece in pieces:
        yield piece
        read += sum(tensor.nbytes for tensor in piece.values())
        if read > RESIDENT_BYTES:
            read = 0
            for mapping in mappings:
                release_pages(mapping)


def neighbours_to_merge(segments: Sequence[Segment], size: float) -> int:
    """How many of the last segments are merged with new documents of that size."""
    for merged, segment in enumerate(reversed(segments)):
        if segment.size >= GROWTH * max(size, SMALLEST_SIZE):
            return merged
        size += segment.size
    return len(segments)
