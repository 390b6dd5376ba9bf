"""A collection of documents, prepared once for many searches."""

import os
from pathlib import Path
from typing import Any

import torch

from lateops import ops
from lateops._core import codecs
from lateops._core.contents import check_candidates
from lateops._core.problem import Side
from lateops._core.rows import PackedRows
from lateops._input.calls import read_candidates
from lateops._input.per_token import attach, require_both_signs
from lateops._input.sides import dim_of, read_side, with_dim
from lateops.search import storage
from lateops.search.pruning import Search
from lateops.search.selection import TopK, best_of, read_k
from lateops.search.tables import PRECISIONS, Tables, batches_of, encode, joined, read_batch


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
                if not dim_of(side):  # which tells nothing of D
                    continue
                dim = dim_of(side)
                kinds.add((dim, str(side.rows.like.device), side.weight is not None))
                if len(kinds) > 1:
                    raise ValueError(
                        f"batches must agree in D, device and having signs, got {sorted(kinds)}"
                    )
                for piece in encode(side, precision, count):
                    pieces.append(piece)
                    progress.update(len(piece.offsets) - 1)
                count += side.rows.count
        if dim is None:
            raise ValueError("d has no documents; for an empty corpus pass a [0, L, D] tensor")
        self._set(joined(pieces), precision, dim)

    def _set(self, tables: Tables, precision: str, dim: int) -> "Corpus":
        self._tables, self.precision, self.dim = tables, precision, dim
        offsets, signs = tables.offsets, tables.signs
        length = int(offsets.diff().max()) if len(self) else 0
        codec = codecs.LOW_FIRST_BITS if precision == "binary" else codecs.INT8
        rows = PackedRows(tables.codes, offsets, len(self), length)
        self._codes = Side(rows, codec, None, signs, codecs.CodecTables(tables.scales))
        self._values = None
        if tables.values is not None:
            codec = codecs.OF_DTYPE[tables.values.dtype]
            self._values = Side(rows._replace(values=tables.values), codec, None, signs)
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
        search = Search(queries, self._codes, self._values, self._tables.reach, backend)
        if candidates is None:
            found = search.top(k)
        else:
            ids = read_candidates(candidates, queries, single)
            check_candidates(ids, len(self))
            found = best_of(search.listed_scores(ids), ids, k)
        return TopK(found.values[0], found.ids[0]) if single else found

    def _read_queries(self, q: Any, q_mask: Any, q_sign: Any) -> tuple[Side, bool]:
        side, single = read_side("q", q, 3)
        if not dim_of(side):
            side = with_dim(side, torch.empty(0, self.dim, device=self.device), codecs.FLOAT32)
        if dim_of(side) != self.dim:
            raise ValueError(f"q has D = {dim_of(side)}, expected {self.dim} like the corpus")
        return attach("q", side.joined(), single, q_mask, q_sign, "sign"), single
