"""One immutable state of a corpus. A search reads it without a lock, and a write makes the next.

Positions count through all the segments, in the order added, removed documents included.
"""

import warnings
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np

from lateops.search.coding.tables import Encoding, Part
from lateops.search.store.ids import ABSENT, as_collection, as_integer_ids, is_one_id, read_ids
from lateops.search.store.segments import Segment


class Numbering(NamedTuple):
    """`kind` is "default" until the user gives an id."""

    kind: Literal["default", "integer", "string"] = "default"
    next_id: int = 0  # above every integer id so far


UNUSED = Numbering()


@dataclass(frozen=True, eq=False)
class State:
    encoding: Encoding  # whose `dim` is 0 until documents tell it
    numbering: Numbering = UNUSED
    segments: tuple[Segment, ...] = ()  # each with a live document

    @property
    def is_new(self) -> bool:
        """Whether it never held a document. The first settles the kind of ids, and signs."""
        return self.numbering == UNUSED

    @property
    def has_strings(self) -> bool:
        return self.numbering.kind == "string"

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        return tuple(segment.part for segment in self.segments)

    @cached_property
    def starts(self) -> list[int]:
        return [0, *accumulate(segment.count for segment in self.segments)]

    @cached_property
    def ids_are_positions(self) -> bool:
        return not self.has_strings and all(
            segment.ids.are_consecutive and segment.ids.values[0] == start
            for segment, start in zip(self.segments, self.starts, strict=False)
        )

    def require_unchanged_files(self) -> None:
        for segment in self.segments:
            if segment.file is not None:
                segment.file.require_unchanged()

    def positions_of(self, ids: np.ndarray) -> np.ndarray:
        """With -1 for an id that is not there."""
        ids = ids if self.has_strings else as_integer_ids(ids)
        if len(self.segments) == 1:
            return self.segments[0].find(ids)
        positions, wanted = np.full(len(ids), ABSENT), np.arange(len(ids))
        for segment, start in zip(self.segments, self.starts, strict=False):
            if len(wanted):
                found = segment.find(ids[wanted])
                is_there = found >= 0
                positions[wanted[is_there]] = found[is_there] + start
                wanted = wanted[~is_there]
        return positions

    def ids_at(self, positions: np.ndarray) -> np.ndarray:
        """Position -1 gives -1, or among strings None."""
        if self.ids_are_positions:
            return positions
        ids = np.full(positions.shape, None if self.has_strings else ABSENT)
        for segment, start in zip(self.segments, self.starts, strict=False):
            inside = (positions >= start) & (positions < start + segment.count)
            ids[inside] = segment.ids.values[positions[inside] - start]
        return ids

    def by_segment(self, ids: np.ndarray) -> list[np.ndarray]:
        """For each segment, the positions within it of those ids, which must all be there."""
        positions = self.positions_of(ids)
        if (positions < 0).any():
            raise KeyError(f"the corpus has no document {ids[positions < 0].tolist()[0]!r}")
        positions = _distinct(positions)
        groups = np.split(positions, positions.searchsorted(self.starts[1:-1]))
        return [group - start for group, start in zip(groups, self.starts[:-1], strict=False)]

    def locate(self, id: Any) -> tuple[Segment, int]:
        if not is_one_id(id):
            raise TypeError(f"an id is an integer or a string, got {type(id).__name__}")
        found = zip(self.segments, self.by_segment(read_ids("id", id)), strict=True)
        return next((segment, int(positions[0])) for segment, positions in found if len(positions))

    def read_filter(self, name: str, value: Any, queries: int) -> np.ndarray | list[np.ndarray]:
        """The sorted positions that it names: one array for all queries, or one for each."""
        items = as_collection(name, value)
        first = next((item for item in items if item is not None), None)
        if first is None or is_one_id(first):
            return self._named_by(name, items)
        if len(items) != queries:
            raise ValueError(
                f"{name} must be one collection of ids, or one for each of the {queries} queries, "
                f"got {len(items)}"
            )
        return [self._named_by(name, item) for item in items]

    def _named_by(self, name: str, value: Any) -> np.ndarray:
        ids = read_ids(name, value)
        positions = self.positions_of(ids)
        positions = positions[positions >= 0]
        if not len(positions) and len(ids) and self.segments:
            self._warn_of_other_kind(name, ids[0])
        return _distinct(positions)

    def _warn_of_other_kind(self, name: str, first: Any) -> None:
        if first not in (None, ABSENT) and isinstance(first, str) != self.has_strings:
            kind = "strings" if self.has_strings else "integers"
            warnings.warn(f"{name} names no document: the corpus's ids are {kind}", stacklevel=1)


def _distinct(positions: np.ndarray) -> np.ndarray:
    """Sorted. `numpy.unique` hashes first, which takes several times as long."""
    positions = np.sort(positions)
    is_first = np.ones(len(positions), bool)
    is_first[1:] = positions[1:] != positions[:-1]
    return positions[is_first]
