"""One search of a corpus: scan the codes, and score exactly what could still be in the top k."""

import torch
from torch import Tensor

from lateops._core.dispatch import run
from lateops._core.parts import sliced
from lateops._core.problem import Side
from lateops.search.scan import Scanner, pairing
from lateops.search.selection import TopK, best_of, merged
from lateops.search.sides import chunks, gathered, moved, must_move

COPY_BYTES = 1 << 28  # of documents, when they have to move to the queries' device or dtype
# Past this share of a chunk's pairs, scoring all of them is faster than picking the survivors out.
MOST_SURVIVORS = 0.6
CHUNKS_UNSCANNED = 3  # after a scan that did not pay


class Search:
    """`exact` and `reach` are None for an approximate corpus, whose scan is the result."""

    def __init__(
        self, q: Side, codes: Side, exact: Side | None, reach: Tensor | None, backend: str
    ) -> None:
        self.q, self.codes, self.reach, self.backend = q, codes, reach, backend
        self.scored = codes if exact is None else exact
        self.scanner = Scanner(q, backend)
        self.unscanned = 0

    def listed_scores(self, ids: Tensor) -> Tensor:
        if must_move(self.scored, self.q.values):
            return self._scores(*gathered(self.scored, ids))
        return self._scores(self.scored, ids)

    def top(self, k: int) -> TopK:
        d, like, found, most = self.scored, self.q.values, None, None
        if must_move(d, like) or not self.scanner.backend:  # the reference copies what it scores
            most = max(COPY_BYTES // max(4 * like.shape[-1] * d.rows.length, 1), 1)
        for begin, end in chunks(d.rows.count, self.q.rows.count, most):
            survivors = self._survivors(begin, end, k, found)
            if survivors is None:
                ids = torch.arange(begin, end, device=like.device)
                scores = self._scores(sliced(d, begin, end), None)
            else:  # whose filling must lose even to a score of -inf
                ids = survivors.masked_fill(survivors < 0, d.rows.count)
                scores = self.listed_scores(survivors).masked_fill_(survivors < 0, -torch.inf)
            found = merged(found, best_of(scores, ids, k), k)
        assert found is not None
        return found

    def _scores(self, d: Side, ids: Tensor | None) -> Tensor:
        d = moved(d, self.q.values)
        if d.tables.scale is not None:
            return self.scanner.scores(d, ids)
        return run(pairing(self.q, d, ids), self.backend).scores

    def _survivors(self, begin: int, end: int, k: int, found: TopK | None) -> Tensor | None:
        """Each query's ids in [begin, end) that could reach its top k, filled up with -1.

        None stands for all of them.
        """
        if self.reach is None or not (self.scanner.backend and self.q.rows.count):
            return None
        if self.unscanned or not 0 < 4 * k < end - begin:
            self.unscanned = max(self.unscanned - 1, 0)
            return None
        codes = moved(sliced(self.codes, begin, end), self.q.values)
        ceilings = self.scanner.ceilings(codes, self.reach[:, begin:end].to(codes.values.device))
        # Any k exact scores are a floor under the kth best. The highest ceilings give a high one.
        known = self.listed_scores(ceilings.topk(k, sorted=False).indices + begin)
        known = known if found is None else torch.cat([known, found.values], 1)
        survives = (ceilings < known.topk(k).values[:, -1:]).logical_not_()  # as NaN does
        if int(survives.count_nonzero()) > MOST_SURVIVORS * survives.numel():
            self.unscanned = CHUNKS_UNSCANNED
            return None
        rows, columns = survives.nonzero(as_tuple=True)
        rows = rows.contiguous()
        places = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
        survivors = rows.new_full(
            (self.q.rows.count, int(places.max()) + 1 if len(rows) else 0), -1
        )
        return survivors.index_put_((rows, places), columns + begin)
