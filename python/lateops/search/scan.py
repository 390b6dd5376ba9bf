"""Scores from codes, and the proven ceiling on the exact scores that follows from them.

With q' and d' the decoded tokens, |<q, d> - <q', d'>| <= |q'| |d - d'| + |q - q'| |d|. A maximum
moves by no more than its largest argument does, so a document's largest |d - d'| and |d| bound the
error of each query token's term.
"""

import torch
from torch import Tensor

from lateops import _backends
from lateops._backends import reference
from lateops._core import passes
from lateops._core.codecs import INT8, CodecTables, product_of
from lateops._core.folds import CEILING, MAX, Fold
from lateops._core.padding import padded
from lateops._core.problem import Pairing, Problem, Side
from lateops._input.sides import dim_of
from lateops.ops import EMPTY_SCORE
from lateops.search import codes

# Of |q| |d|: five times the ops' own bound, which leaves room for the rounding of the scan and of
# the ceiling itself. The second is for products that underflow.
ROUNDING, UNDERFLOW = 1e-4, 1e-36


def pairing(q: Side, d: Side, candidates: Tensor | None, fold: Fold = MAX) -> Problem:
    slots = d.rows.count if candidates is None else candidates.shape[1]
    pairs, product = (
        Pairing(candidates is not None, slots, candidates),
        product_of(q.codec, d.codec, True),
    )
    return Problem(q, d, pairs, fold, product, dim_of(q), empty_score=EMPTY_SCORE)


class Scanner:
    """Queries as int8 codes, ready to meet documents' codes."""

    def __init__(self, q: Side, backend: str) -> None:
        self.rows = q.values if q.mask is None else q.values.where(q.mask[..., None], 0)
        code, scales = codes.to_int8(self.rows)
        weight = None if q.weight is None else q.weight.float()
        if weight is not None and q.mask is not None:
            weight = weight.where(q.mask, 0)
        rows = q.rows._replace(values=code.contiguous())
        self.q = Side(rows, INT8, q.mask, weight, CodecTables(scales.contiguous()))
        self.backend = _backends.choose(backend, pairing(self.q, self.q, None))

    def scores(self, d: Side, candidates: Tensor | None = None) -> Tensor:
        """The scores of the decoded queries and documents."""
        if self.backend:
            return passes.forward(self.backend, pairing(self.q, d, candidates), False).scores
        return reference.evaluate(pairing(self.q, d, candidates)).scores

    def ceilings(self, d: Side, reach: Tensor) -> Tensor:
        """`[Nq, Nd]`, never below the exact scores. `reach` is that of `Tables`."""
        assert self.backend and self.q.tables.scale is not None
        q, near = self.q, self.q.values * self.q.tables.scale[..., None]
        sizes = codes.norms(torch.stack([near, self.rows - near])).float()
        # A query token's error is at most slopes . (|d - d'|, |d|).
        slopes = torch.stack([sizes[0], sizes[1] + ROUNDING * sizes.sum(0)])
        if q.weight is None:
            estimates, weighted = self.scores(d), slopes
        else:
            # Only tokens within twice the error of the best can win. Measured in that margin, they
            # lie within 1 of it, which is what the fold looks for.
            errors = slopes[0] * reach[0].max() + slopes[1] * reach[1].max()
            margins = (2 * errors).clamp_(min=UNDERFLOW)
            in_margins = q._replace(
                tables=CodecTables(self.q.tables.scale / margins), weight=q.weight * margins
            )
            problem = pairing(in_margins, d, None, CEILING)
            estimates = passes.forward(self.backend, problem, False).scores
            weighted, reach = slopes * q.weight.abs(), reach * reach[2]
        for slope, size in zip(weighted, reach, strict=False):
            estimates.addcmul_(padded(q.rows, slope).sum(1, keepdim=True), size)
        return estimates.add_(UNDERFLOW * q.rows.length)
