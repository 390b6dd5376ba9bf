"""Queries as int8 codes, and the proven ceiling on the exact scores that their scan gives.

With q' and d' the decoded tokens, |<q, d> - <q', d'>| <= |q'| |d - d'| + |q - q'| |d|. A maximum
moves by no more than its largest argument does, so a document's largest |d - d'| and |d| bound the
error of each query token's term.
"""

from functools import cached_property

import torch
from torch import Tensor

from lateops import _backends
from lateops._core import passes
from lateops._core.codecs import INT8, CodecTables
from lateops._core.folds import CEILING, MAX, Fold
from lateops._core.padding import padded
from lateops._core.problem import Pairing, Problem, Side
from lateops._core.rows import with_values
from lateops.ops import EMPTY_SCORE
from lateops.search.coding import codes

# Of |q| |d|: five times the ops' own bound, which leaves room for the rounding of the scan and of
# the ceiling itself. The second is for products that underflow.
ROUNDING, UNDERFLOW = 1e-4, 1e-36


def pairing_of(d: Side, candidates: Tensor | None) -> Pairing:
    """Candidates are None for all documents, `[C]` if queries share them, or `[Nq, C]`."""
    if candidates is None:
        return Pairing(False, d.rows.count)
    return Pairing(candidates.ndim == 2, candidates.shape[-1], candidates)


class Scanner:
    """Queries as int8 codes, ready to meet documents' codes."""

    def __init__(self, q: Side, backend: str) -> None:
        self.rows = q.values if q.mask is None else q.values.where(q.mask[..., None], 0)
        self.codes, self.scales = (t.contiguous() for t in codes.to_int8(self.rows))
        weight = q.weight
        if weight is not None and q.mask is not None:
            weight = weight.where(q.mask, 0)
        rows = with_values(q.rows, self.codes)
        self.q = Side(rows, INT8, q.mask, weight, CodecTables(self.scales))
        self.backend = _backends.choose(backend, self.problem(self.q, None))

    def problem(self, d: Side, candidates: Tensor | None, fold: Fold = MAX) -> Problem:
        """That of the decoded queries and documents."""
        pairing, dim = pairing_of(d, candidates), self.codes.shape[-1]
        return Problem(self.q, d, pairing, fold, INT8, dim, empty_score=EMPTY_SCORE)

    @cached_property
    def slopes(self) -> tuple[Tensor, Tensor]:
        """A query token's error is at most the first times |d - d'|, plus the second times |d|."""
        near = self.codes * self.scales[..., None]
        size, error = codes.norms(torch.stack([near, self.rows - near])).float()
        return size, error + ROUNDING * (size + error)

    def ceilings(self, d: Side, candidates: Tensor | None, bounds: Tensor) -> Tensor:
        """`[Nq, C]`, never below the exact scores. `bounds` has those documents' rows."""
        assert self.backend
        q, problem = self.q, self.problem(d, candidates)
        (of_error, of_length), (errors, lengths, signs) = self.slopes, bounds.unbind(1)
        if d.weight is not None:
            assert q.weight is not None
            # Only tokens within twice the error of the best can win. Measured in that margin, they
            # lie within 1 of it, which is what the fold looks for.
            margins = 2 * (of_error * errors.max() + of_length * lengths.max())
            margins.clamp_(min=UNDERFLOW)
            scaled = q._replace(
                tables=CodecTables(self.scales / margins), weight=q.weight * margins
            )
            problem = problem._replace(q=scaled, fold=CEILING)
            errors, lengths = errors * signs, lengths * signs
        estimates = passes.forward(self.backend, problem, False).scores
        for slope, sizes in ((of_error, errors), (of_length, lengths)):
            slope = slope if q.weight is None else slope * q.weight.abs()
            estimates.addcmul_(padded(q.rows, slope).sum(1, keepdim=True), sizes)
        return estimates.add_(UNDERFLOW * q.rows.length)
