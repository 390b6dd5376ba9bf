"""Searches of one state of a corpus, in its ids."""

from typing import Any

import numpy as np
import torch

from lateops._core.problem import Side
from lateops._input.calls import read_candidates
from lateops._input.sides import dim_of, read_side
from lateops.ops import EMPTY_SCORE
from lateops.search.query import ranking
from lateops.search.query.queries import read_queries
from lateops.search.query.selection import TopK, best_of
from lateops.search.results import Explanation, Hit
from lateops.search.store.ids import ABSENT, as_collection, read_ids
from lateops.search.store.state import State


class Search:
    """Queries that have been read and checked against a state."""

    def __init__(
        self, state: State, device: Any, q: Any, mask: Any, sign: Any, weight: Any, reduce: str
    ) -> None:
        state.require_unchanged_files()
        encoding = state.encoding
        if state.is_new:  # so any query fits, and finds nothing
            dim = encoding.dim or dim_of(read_side("q", q)[0]) or 1
            encoding = encoding._replace(dim=dim, signed=sign is not None)
        self.state = state
        self.q: Side
        self.q, self.single = read_queries(q, mask, sign, weight, reduce, encoding, device)

    def hits(self, k: int, include: Any, exclude: Any, **options: Any) -> Any:
        state, queries = self.state, self.q.rows.count
        if include is not None:
            options["include"] = state.read_filter("include", include, queries)
        if exclude is not None:
            options["exclude"] = state.read_filter("exclude", exclude, queries)
        scores, positions = ranking.best(state.parts, self.q, k, **options)
        ids = state.ids_at(positions.cpu().numpy()).tolist()
        filler = None if state.has_strings else ABSENT
        hits = [
            [Hit(*pair) for pair in zip(*row, strict=True) if pair[0] != filler]
            for row in zip(ids, scores.tolist(), strict=True)
        ]
        return hits[0] if self.single else hits

    def top(self, k: int, candidates: Any, shortlist: int | None, backend: str) -> TopK:
        state = self.state
        if candidates is None:
            scores, positions = ranking.best(
                state.parts, self.q, k, shortlist=shortlist, with_empty=True, backend=backend
            )
        else:
            listed = self._positions_of(candidates)
            if state.parts:
                scores = ranking.candidate_scores(state.parts, self.q, listed, backend)
            else:
                scores = torch.full_like(listed, EMPTY_SCORE, dtype=torch.float32)
            scores, positions = best_of(scores, listed, k)
        ids: Any = positions
        if not state.ids_are_positions:
            ids = state.ids_at(positions.cpu().numpy())
            ids = ids if state.has_strings else torch.from_numpy(ids).to(positions.device)
        return TopK(scores[0], ids[0]) if self.single else TopK(scores, ids)

    def _positions_of(self, candidates: Any) -> torch.Tensor:
        if self.state.has_strings:
            given = np.array(as_collection("candidates", candidates), dtype=object)
        else:
            given = read_candidates(candidates, self.q, self.single).cpu().numpy()
        ids = read_ids("candidates", given.ravel())
        positions = self.state.positions_of(ids)
        for unknown in ids[(positions < 0) & (ids != ABSENT)].tolist():
            if unknown is not None:
                raise ValueError(f"candidates must be ids of the corpus or -1, got {unknown!r}")
        if self.state.has_strings:
            return read_candidates(positions.reshape(given.shape), self.q, self.single)
        return torch.from_numpy(positions.reshape(given.shape)).to(self.q.values.device)

    def explanation(self, id: Any, backend: str) -> Explanation:
        segment, position = self.state.locate(id)
        terms, tokens = ranking.terms(segment.tables, self.q, position, backend)
        return Explanation(terms[0], tokens[0]) if self.single else Explanation(terms, tokens)
