"""Where a corpus keeps its state. This store is in memory, and `Folder` is the durable one."""

import ctypes
import math
import mmap
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lateops.search.coding.merging import filled
from lateops.search.coding.tables import Tables
from lateops.search.store.ids import indexed
from lateops.search.store.segments import Merge, Segment
from lateops.search.store.state import State

CPU = torch.device("cpu")
_OWN_PAGES_BYTES = 1 << 16
_TRIM_BYTES = 16 << 20


def trim_heap() -> None:
    """Gives the heap's free pages back to the system.

    In glibc a small tensor that outlives a large temporary keeps its hole from being used again, so
    a long build would otherwise grow by a temporary for each batch.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


class Store:
    """A write changes nothing until `commit`, which replaces `state` in one step."""

    spill_bytes = 1 << 20  # of new documents, which are then copied out of the heap
    largest_spill_bytes: float = 48 << 20  # a spill is in memory twice while it is merged

    def __init__(self, state: State, device: torch.device | None) -> None:
        self.device = device  # None until documents tell it
        self.state = replace(state, segments=tuple(map(self._placed, state.segments)))
        # By process id, since a fork copies a lock but not the thread that holds it.
        self._locks: dict[int, threading.RLock] = {}
        self._busy_in: int | None = None

    def to(self, device: torch.device) -> "Store":
        return Store(self.state, device)

    def refresh(self) -> None:
        """Nothing else writes to memory."""

    @contextmanager
    def writing(self) -> Iterator[State]:
        """The latest state, which no other writer changes meanwhile."""
        with self._turn():
            self.state.require_unchanged_files()
            yield self.state

    @contextmanager
    def _turn(self) -> Iterator[None]:
        process = os.getpid()
        with self._locks.setdefault(process, threading.RLock()):
            if self._busy_in == process:
                raise RuntimeError("a corpus cannot be changed by the batches that it is adding")
            try:
                self._busy_in = process
                yield
            finally:
                self._busy_in = None

    def may_rewrite(self, segment: Segment) -> bool:
        """Unasked. A loaded file may be larger than memory."""
        return segment.file is None

    def spill(self, merged: Merge, state: State) -> Segment:
        """A segment that only lasts until this write merges it again."""
        return self.keep(merged, state)

    def keep(self, merged: Merge, state: State) -> Segment:
        shapes, pieces = merged.stream
        tensors = {name: self._allocate(*entry) for name, entry in shapes.items()}
        return Segment(Tables(state.encoding, **filled(tensors, pieces)), indexed(merged.ids))

    def commit(self, state: State, removed: Mapping[int, np.ndarray]) -> None:
        """`removed` has the new tombstones, by their segments' numbers."""
        self.state = state

    def _allocate(self, dtype: torch.dtype, shape: Any) -> Tensor:
        size = dtype.itemsize * math.prod(shape)
        if self.device != CPU or size < _OWN_PAGES_BYTES:
            return torch.empty(shape, dtype=dtype, device=self.device)
        if size >= _TRIM_BYTES:  # or the heap's holes would be resident beside a large copy
            trim_heap()
        # On the heap it would pin the holes that temporaries leave, and stay resident once freed.
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        return torch.frombuffer(pages, dtype=dtype).view(shape)

    def _placed(self, segment: Segment) -> Segment:
        if self.device is None or segment.tables.device == self.device:
            return segment
        return replace(segment, tables=segment.tables.to(self.device), file=None)
