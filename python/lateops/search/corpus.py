"""A collection of documents, prepared once for many searches."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lateops import ops
from lateops.dispatch import run
from lateops.layouts import attach, read_candidates, read_side
from lateops.problem import Side, check_candidates
from lateops.search import storage
from lateops.search.scan import Scanner, pairing
from lateops.search.selection import TopK, best_of, merged, read_k
from lateops.search.streaming import chunks, require_both_signs, sliced
from lateops.search.tables import PRECISIONS, Tables, batches_of, encode, joined, read_batch

COPY_BYTES = 1 << 28  # of documents, when they have to move to the queries' device or dtype
# Past this share of a chunk's pairs, scoring all of them is faster than picking the survivors out.
MOST_SURVIVORS = 0.6


class Corpus:
    """Documents in any layout that `maxsim` takes, or an iterable of such batches.

    A batch with a mask or signs is a dict of "d", "d_mask" and "d_sign". Ids count documents in the
    order given. The corpus keeps its own copy of the real tokens.

    "exact" scans int8 codes and rescores the documents that could be in the top k, so it returns
    what sorting the full scores would. "int8" and "binary" keep only codes, and are approximate.
    """

    @torch.no_grad()
    def __init__(
        self, d: Any, d_mask: Any = None, *, d_sign: Any = None, precision: str = "exact"
    ) -> None:
        from tqdm import tqdm  # which would double the time that importing lateops takes

        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {PRECISIONS}, got {precision!r}")
        batches = batches_of(d, d_mask, d_sign)
        pieces, kinds, count, dim = [], set(), 0, None
        with tqdm(desc="Building the corpus", unit=" documents", delay=1) as progress:
            for side in map(read_batch, batches):
                if side.items == []:  # which tells nothing of D
                    continue
                dim = side.values.shape[-1]
                kinds.add((dim, str(side.values.device), side.weight is not None))
                if len(kinds) > 1:
                    raise ValueError(
                        f"batches must agree in D, device and having signs, got {sorted(kinds)}"
                    )
                for piece in encode(side, precision, count):
                    pieces.append(piece)
                    progress.update(len(piece.offsets) - 1)
                count += side.size
        if dim is None:
            raise ValueError("d has no documents; for an empty corpus pass a [0, L, D] tensor")
        self._set(joined(pieces), precision, dim)

    def _set(self, tables: Tables, precision: str, dim: int) -> "Corpus":
        self._tables, self.precision, self.dim = tables, precision, dim
        offsets, signs = tables.offsets, tables.signs
        length = int(offsets.diff().max()) if len(self) else 0
        self._codes = Side(tables.codes, offsets, None, signs, length, None, tables.scales)
        self._values = (
            None if tables.values is None else Side(tables.values, offsets, None, signs, length)
        )
        return self

    def __len__(self) -> int:
        return len(self._tables.offsets) - 1

    def __repr__(self) -> str:
        return f"Corpus({len(self)} documents, D={self.dim}, {self.precision!r}, on {self.device})"

    @property
    def device(self) -> torch.device:
        return self._tables.offsets.device

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self._tables if table is not None)

    def to(self, device: torch.device | str) -> "Corpus":
        """The corpus on that device. This one stays where it is."""
        return Corpus.__new__(Corpus)._set(self._tables.to(device), self.precision, self.dim)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file. An earlier one is only replaced once it is whole."""
        storage.save(Path(path), self._tables, self.precision, self.dim)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> "Corpus":
        """On the CPU the file is mapped, not read, so it may be larger than memory."""
        tables, precision, dim = storage.load(Path(path))
        return cls.__new__(cls)._set(tables.to(device), precision, dim)

    @torch.no_grad()
    def topk(
        self,
        q: ops.Tokens,
        k: int,
        q_mask: ops.Numbers | None = None,
        *,
        q_sign: ops.Numbers | None = None,
        candidates: ops.Numbers | None = None,
        backend: str = "auto",
    ) -> TopK:
        """As `lateops.topk`. The work is done on the queries' device, to which documents stream."""
        k = read_k(k)
        require_both_signs(q_sign, self._tables.signs)
        queries, single = self._read_queries(q, q_mask, q_sign)
        if candidates is None:
            found = self._search(queries, k, backend)
        else:
            ids = read_candidates(candidates, queries, single)
            check_candidates(ids, len(self))
            found = best_of(self._score_listed(queries, ids, backend), ids, k)
        return TopK(found.values[0], found.ids[0]) if single else found

    def _read_queries(self, q: Any, q_mask: Any, q_sign: Any) -> tuple[Side, bool]:
        side, single = read_side("q", q, 3)
        if side.items == []:
            side = Side(torch.empty(0, 0, self.dim, device=self.device), None, None, None, 0)
        if side.values.shape[-1] != self.dim:
            raise ValueError(
                f"q has D = {side.values.shape[-1]}, expected {self.dim} like the corpus"
            )
        side = side.concatenated()
        if self._values is not None:
            side = side._replace(
                values=side.values.to(
                    torch.promote_types(side.values.dtype, self._values.values.dtype)
                )
            )
        return attach("q", side, single, q_mask, q_sign, "sign"), single

    def _search(self, q: Side, k: int, backend: str) -> TopK:
        scanner, device, found = Scanner(q, backend), q.values.device, None
        stored = self._values or self._codes
        copies = (
            self.device != device
            or not scanner.backend
            or (self._values and stored.values.dtype != q.values.dtype)
        )
        most = max(COPY_BYTES // max(4 * self.dim * stored.length, 1), 1) if copies else None
        for begin, end in chunks(len(self), q.size, most):
            ids = torch.arange(begin, end, device=device)
            if self._values is None:
                scores = scanner.scores(_moved(sliced(self._codes, begin, end), q))
            elif (survivors := self._prune(scanner, q, begin, end, k, found, backend)) is None:
                scores = run(
                    pairing(q, _moved(sliced(self._values, begin, end), q), None), backend
                ).scores
            else:
                # Rows are filled up with -1, which must lose even to a score of -inf.
                scores = self._score_listed(q, survivors, backend).masked_fill_(
                    survivors < 0, -torch.inf
                )
                ids = survivors.masked_fill(survivors < 0, len(self))
            found = merged(found, best_of(scores, ids, k), k)
        assert found is not None
        return found

    def _prune(
        self,
        scanner: Scanner,
        q: Side,
        begin: int,
        end: int,
        k: int,
        found: TopK | None,
        backend: str,
    ) -> Tensor | None:
        """The ids in [begin, end) that could reach each query's top k, or None for all."""
        if not scanner.backend or not q.size or not 0 < 4 * k < end - begin:
            return None
        assert self._tables.reach is not None
        reach = self._tables.reach[:, begin:end].to(q.values.device)
        ceilings = scanner.ceilings(_moved(sliced(self._codes, begin, end), q), reach)
        # Any k exact scores are a floor under the kth best. The highest ceilings give a high one.
        known = self._score_listed(q, ceilings.topk(k, sorted=False).indices + begin, backend)
        known = known if found is None else torch.cat([known, found.values], 1)
        floor = known.topk(k).values[:, -1:]
        rows, columns = (ceilings < floor).logical_not_().nonzero(as_tuple=True)  # NaN survives
        if len(rows) > MOST_SURVIVORS * ceilings.numel():
            return None
        places = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
        survivors = rows.new_full((q.size, int(places.max()) + 1 if len(rows) else 0), -1)
        return survivors.index_put_((rows, places), columns + begin)

    def _score_listed(self, q: Side, ids: Tensor, backend: str) -> Tensor:
        d = self._values or self._codes
        if self.device != q.values.device or (self._values and d.values.dtype != q.values.dtype):
            d, ids = _gathered(d, ids)
            d = _moved(d, q)
        if self._values is None:
            return Scanner(q, backend).scores(d, ids)
        return run(pairing(q, d, ids), backend).scores


def _moved(d: Side, q: Side) -> Side:
    """On the queries' device, and unless they are codes, in the queries' dtype."""
    like = q.values
    if d.values.device == like.device and (d.scale is not None or d.values.dtype is like.dtype):
        return d
    offsets, weight, scale = (
        None if t is None else t.to(like.device) for t in (d.offsets, d.weight, d.scale)
    )
    values = d.values.to(like.device, like.dtype if scale is None else None)
    return Side(values, offsets, None, weight, d.length, None, scale)


def _gathered(d: Side, ids: Tensor) -> tuple[Side, Tensor]:
    """A copy of just the listed documents, and their ids in it."""
    assert d.offsets is not None
    kept = ids[ids >= 0].unique()
    renumbered = torch.searchsorted(kept, ids).where(ids >= 0, -1)
    kept = kept.to(d.offsets.device)
    starts, lengths = d.offsets[kept], d.offsets[kept + 1] - d.offsets[kept]
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    rows = (starts - offsets[:-1]).repeat_interleave(lengths)
    rows += torch.arange(len(rows), device=rows.device)
    weight, scale = (None if t is None else t[rows] for t in (d.weight, d.scale))
    return Side(d.values[rows], offsets, None, weight, d.length, None, scale), renumbered
