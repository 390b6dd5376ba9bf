"""Scores from codes, and the proven ceiling on the exact scores that follows from them.

With q' and d' the decoded tokens, |<q, d> - <q', d'>| <= |q'| |d - d'| + |q - q'| |d|. A maximum
moves by no more than its largest argument does, so a document's largest |d - d'| and |d| bound the
error of each query token's term.
"""

import torch
from torch import Tensor

from lateops import backends, passes
from lateops.backends import reference
from lateops.ops import EMPTY_SCORE
from lateops.padding import padded
from lateops.problem import CEILING, MAX, Options, Problem, Side
from lateops.search import codes

# Of |q| |d|: five times the ops' own bound, which leaves room for the rounding of the scan and of
# the ceiling itself. The second is for products that underflow.
ROUNDING, UNDERFLOW = 1e-4, 1e-36


def pairing(q: Side, d: Side, candidates: Tensor | None, fold: str = MAX) -> Problem:
    slots = d.size if candidates is None else candidates.shape[1]
    options = Options(fold, empty_score=EMPTY_SCORE)
    return Problem(q, d, candidates is not None, slots, candidates, None, None, options)


class Scanner:
    """Queries as int8 codes, ready to meet documents' codes."""

    def __init__(self, q: Side, backend: str) -> None:
        self.rows = q.values if q.mask is None else q.values.where(q.mask[..., None], 0)
        code, scales = codes.to_int8(self.rows)
        weight = None if q.weight is None else q.weight.float()
        if weight is not None and q.mask is not None:
            weight = weight.where(q.mask, 0)
        self.q = Side(
            code.contiguous(), q.offsets, q.mask, weight, q.length, None, scales.contiguous()
        )
        self.backend = backends.choose(backend, pairing(self.q, self.q, None))

    def scores(self, d: Side, candidates: Tensor | None = None) -> Tensor:
        """The scores of the decoded queries and documents."""
        if self.backend:
            return passes.forward(self.backend, pairing(self.q, d, candidates), False).scores
        return reference.evaluate(
            pairing(self._decoded(self.q), self._decoded(d), candidates)
        ).scores

    def _decoded(self, side: Side) -> Side:
        assert side.scale is not None
        return side._replace(
            values=codes.decoded(side.values, side.scale, self.rows.shape[-1]), scale=None
        )

    def ceilings(self, d: Side, reach: Tensor) -> Tensor:
        """`[Nq, Nd]`, never below the exact scores. `reach` is that of `Tables`."""
        assert self.backend and self.q.scale is not None
        q, near = self.q, self._decoded(self.q).values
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
            in_margins = q._replace(scale=self.q.scale / margins, weight=q.weight * margins)
            problem = pairing(in_margins, d, None, CEILING)
            estimates = passes.forward(self.backend, problem, False).scores
            weighted, reach = slopes * q.weight.abs(), reach * reach[2]
        for slope, size in zip(weighted, reach, strict=False):
            estimates.addcmul_(padded(q, slope).sum(1, keepdim=True), size)
        return estimates.add_(UNDERFLOW * q.length)
