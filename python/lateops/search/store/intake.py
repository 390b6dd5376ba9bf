"""Holds new documents against a corpus's D, signs and ids."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch

from lateops._core import codecs
from lateops._core.problem import Side
from lateops._input.sides import dim_of, with_dim
from lateops.search.sides import on_device
from lateops.search.store.batches import Batch
from lateops.search.store.ids import LARGEST_ID
from lateops.search.store.memory import Store
from lateops.search.store.state import UNUSED, Numbering, State


class Intake:
    """Checks each batch of one `add` against the corpus, and gives its documents their ids."""

    def __init__(self, store: Store, before: State, ids: np.ndarray | None) -> None:
        self.store, self.before, self.given = store, before, ids
        self.encoding, self.numbering = before.encoding, before.numbering
        self.is_settled = not before.is_new
        self.count = 0
        self.device: torch.device | None = None  # the first batch's, where all are encoded
        self.waiting: deque[np.ndarray] = deque()  # ids, until their documents are encoded
        if ids is not None:
            require_distinct(ids)
            self._admit(ids)

    @property
    def state(self) -> State:
        return replace(self.before, encoding=self.encoding, numbering=self.numbering)

    def sides(self, batches: Iterable[Batch]) -> Iterator[Side]:
        """The encoding is settled by the time that the first is yielded."""
        blanks: list[Side] = []  # which take their D and signs from the corpus
        for side, ids in batches:
            if side.rows.count:
                self.waiting.append(self._ids_for(side.rows.count, ids))
            if dim_of(side):
                self._check(side)
            elif side.rows.count:
                blanks.append(side)
            if self.is_settled and self.device:
                yield from map(self._filled_in, blanks)
                blanks.clear()
            if dim_of(side) and side.rows.count:
                yield self._moved(side)
        if blanks and not self.encoding.dim:
            raise ValueError("no document of d has a token to tell D; pass [0, D] tensors")
        yield from map(self._filled_in, blanks)
        if self.given is not None and len(self.given) != self.count:
            raise ValueError(f"d has {self.count} documents, and there are {len(self.given)} ids")

    def _check(self, side: Side) -> None:
        dim, signed = dim_of(side), side.weight is not None
        expected = self.encoding
        if dim != (expected.dim or dim) or (self.is_settled and signed != expected.signed):
            raise ValueError(
                f"batches must agree in D and in having signs: the corpus has D = {expected.dim} "
                f"and {'' if expected.signed else 'no '}signs, and d has D = {dim} and "
                f"{'' if signed else 'no '}d_sign"
            )
        self.encoding = expected._replace(dim=dim, signed=signed)
        self.is_settled = self.is_settled or side.rows.count > 0
        self.device = self.device or side.rows.like.device
        self.store.device = self.store.device or self.device

    def _moved(self, side: Side) -> Side:
        if self.device is None or side.rows.like.device == self.device:
            return side
        return on_device(side.joined(), self.device)

    def _filled_in(self, blank: Side) -> Side:
        like = torch.empty(0, self.encoding.dim, dtype=torch.float32, device=self.device)
        signs = like.new_empty(0) if self.encoding.signed else None
        return with_dim(blank, like, codecs.FLOAT32)._replace(weight=signs)

    def _ids_for(self, count: int, own: np.ndarray | None) -> np.ndarray:
        first, self.count = self.count, self.count + count
        if self.given is not None:
            if own is not None:
                raise ValueError("give ids either as an argument or with each batch, not both")
            if self.count > len(self.given):
                raise ValueError(f"d has more documents than the {len(self.given)} ids")
            return self.given[first : self.count]
        if own is not None:
            self._admit(own)
            return own
        kind, next_id = self.numbering
        if kind == "string":
            raise ValueError("the corpus's ids are strings, so new documents need ids")
        if next_id + count > LARGEST_ID:
            raise ValueError("no default ids are left in int64, so new documents need ids")
        self.numbering = Numbering(kind, next_id + count)
        return np.arange(next_id, next_id + count)

    def _admit(self, ids: np.ndarray) -> None:
        if not len(ids):
            return
        are_strings, (kind, next_id) = ids.dtype == object, self.numbering
        if self.numbering != UNUSED and are_strings != (kind == "string"):
            expected = "integers" if are_strings else "strings"
            raise TypeError(f"the corpus's ids are {expected}, got {ids[:1].tolist()[0]!r}")
        if len(taken := ids[self.before.positions_of(ids) >= 0]):
            raise ValueError(f"the corpus already has a document {taken.tolist()[0]!r}")
        if are_strings:
            self.numbering = Numbering("string")
        else:
            self.numbering = Numbering("integer", max(next_id, int(ids.max()) + 1))

    def take_ids(self, count: int) -> np.ndarray:
        taken = []
        while count:
            ids = self.waiting.popleft()
            if len(ids) > count:
                self.waiting.appendleft(ids[count:])
            taken.append(ids[:count])
            count -= len(taken[-1])
        return np.concatenate(taken)


def require_distinct(ids: np.ndarray) -> None:
    listed = ids.tolist()
    if len(set(listed)) < len(listed):
        repeated, times = Counter(listed).most_common(1)[0]
        raise ValueError(f"ids must be distinct, got {repeated!r} {times} times")
