"""Adding, removing and compacting, for either store."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np

from lateops._core.problem import Side
from lateops.search.coding.encoding import encode
from lateops.search.store.batches import Batch
from lateops.search.store.ids import indexed
from lateops.search.store.intake import Intake, require_distinct
from lateops.search.store.memory import Store, trim_heap
from lateops.search.store.segments import MOST_REMOVED, Segment, merge, neighbours_to_merge
from lateops.search.store.state import State

MOST_PIECES = 32  # that wait in the heap, however small
PIECES_PER_TRIM = 16  # after which the temporaries' pages have to be mapped again
MOST_SPILLS = 32  # of one size, which bounds the files that are open


def add(store: Store, batches: Iterable[Batch], ids: np.ndarray | None, bar: Any) -> np.ndarray:
    """The new documents' ids."""
    with store.writing() as before:
        intake = Intake(store, before, ids)
        new = _encoded(intake, batches, bar)
        if not new:
            if intake.encoding != before.encoding:
                store.commit(intake.state, {})
            return np.empty(0, np.int64)
        added = np.concatenate([segment.ids.values for segment in new])
        if ids is None and intake.numbering.kind != "default":
            require_distinct(added)

        kept, state = list(before.segments), intake.state
        for _ in range(neighbours_to_merge(kept, sum(segment.size for segment in new))):
            if store.may_rewrite(kept[-1]):
                new.insert(0, kept.pop())
        store.commit(replace(state, segments=(*kept, store.keep(merge(new), state))), {})
    return added


def _encoded(intake: Intake, batches: Iterable[Batch], bar: Any) -> list[Segment]:
    """The new documents, of which all but the last few have been spilled."""
    sides = intake.sides(batches)
    first = list(islice(sides, 1))  # which settles the encoding
    if not first:
        return []
    store, earlier = intake.store, [segment.tables for segment in intake.before.segments]
    pieces: list[Segment] = []
    levels: list[list[Segment]] = []  # spills of pieces, spills of those, and so on
    in_heap = 0
    encoded = encode(_drained(first, sides), intake.encoding, earlier, bar.show_training)
    for number, tables in enumerate(encoded, 1):
        if len(tables):
            pieces.append(Segment(tables, indexed(intake.take_ids(len(tables)))))
            bar.update(len(tables))
            in_heap += pieces[-1].row_bytes
        if in_heap >= store.spill_bytes or len(pieces) >= MOST_PIECES:
            _spill(store, intake.state, pieces, levels)
            in_heap = 0
        if number % PIECES_PER_TRIM == 0:
            trim_heap()
    return [segment for level in (*reversed(levels), pieces) for segment in level]


def _spill(store: Store, state: State, full: list[Segment], levels: list[list[Segment]]) -> None:
    for depth in count():
        if depth == len(levels):
            levels.append([])
        levels[depth].append(store.spill(merge(full), state))
        full = levels[depth]
        if len(full) != MOST_SPILLS or sum(s.row_bytes for s in full) > store.largest_spill_bytes:
            return


def _drained(first: list[Side], rest: Iterator[Side]) -> Iterator[Side]:
    """Unlike `chain`, it does not hold on to the first batch."""
    yield first.pop()
    yield from rest


def remove(store: Store, ids: np.ndarray) -> None:
    with store.writing() as state:
        segments, removed = [], {}
        for segment, positions in zip(state.segments, state.by_segment(ids), strict=False):
            if len(positions):
                segment = segment.without(positions)
                removed[segment.number] = positions
            if segment.live:
                segments.append(segment)
        if removed:
            purged = tuple(_purged(store, state, segment) for segment in segments)
            store.commit(replace(state, segments=purged), removed)


def _purged(store: Store, state: State, segment: Segment) -> Segment:
    if len(segment.removed) <= MOST_REMOVED * segment.count or not store.may_rewrite(segment):
        return segment
    try:
        return store.keep(merge([segment]), state)
    except OSError:  # a disk too full for the copy must not stop documents from being removed
        return segment


def compact(store: Store) -> None:
    with store.writing() as state:
        if len(state.segments) > 1 or any(len(segment.removed) for segment in state.segments):
            segment = store.keep(merge(list(state.segments)), state)
            store.commit(replace(state, segments=(segment,)), {})
