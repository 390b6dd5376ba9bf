"""The documents that one search may return."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lateops.search.coding.tables import Part


class Allowed:
    """Positions that count through all the parts. Listing a few costs no time for the others."""

    def __init__(
        self,
        parts: Sequence[Part],
        include: np.ndarray | None,
        exclude: np.ndarray | None,
        with_empty: bool,
    ) -> None:
        """`include` is sorted, distinct, and holds no removed document."""
        self.starts, barred = [0], [] if exclude is None or not len(exclude) else [exclude]
        for tables, removed in parts:
            start = self.starts[-1]
            self.starts.append(start + len(tables))
            if include is None and removed is not None and len(removed):
                barred.append(removed + start)
            if not with_empty and len(tables.empty_documents):
                barred.append(tables.empty_documents + start)
        self.count = self.total = self.starts[-1]
        self._positions: Any = include
        self._mask: Any = None
        if include is not None:
            if barred and len(include):
                others = np.concatenate(barred)
                places = np.searchsorted(include, others).clip(max=len(include) - 1)
                self._positions = np.delete(include, places[include[places] == others])
            self.count = len(self._positions)
        elif barred:
            self._mask = np.ones(self.total, bool)
            self._mask[np.concatenate(barred)] = False
            self.count = int(np.count_nonzero(self._mask))

    def mask(self) -> np.ndarray | None:
        """A bool for each document, or None if all are allowed."""
        if self._mask is None and self.count < self.total:
            self._mask = np.zeros(self.total, bool)
            self._mask[self._positions] = True
        return self._mask

    def of_part(self, n: int) -> range | np.ndarray:
        """Positions within that part."""
        start, end = self.starts[n : n + 2]
        if self.count == self.total:
            return range(end - start)
        if self._positions is None:
            found = np.flatnonzero(self._mask[start:end])
        else:
            first, last = np.searchsorted(self._positions, (start, end))
            found = self._positions[first:last] - start
        return range(end - start) if len(found) == end - start else found
