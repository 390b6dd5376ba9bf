"""The problem: every op and layout, in the one form that backends see."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lateops._core.codecs import NO_TABLES, Codec, CodecTables
from lateops._core.folds import Backward, Fold
from lateops._core.limits import MAX_LENGTH
from lateops._core.rows import Rows, TableRows


class Side(NamedTuple):
    """The queries or the documents.

    `mask` (bool) and `weight` (float) are contiguous, and shaped `rows.token_shape`. Query weights,
    signs and the mean are all that one weight.
    """

    rows: Rows
    codec: Codec
    mask: Tensor | None = None
    weight: Tensor | None = None
    tables: CodecTables = NO_TABLES

    @property
    def values(self) -> Tensor:
        """The stored rows of a side that is not a table."""
        return self.rows.values  # type: ignore[union-attr]

    def joined(self) -> "Side":
        """The side in one tensor, which for a table is a copy."""
        rows = self.rows
        return self._replace(rows=rows.joined()) if isinstance(rows, TableRows) else self


class Pairing(NamedTuple):
    """Each query meets `slots` documents. Candidates are contiguous int64, and -1 is empty.

    | listed | candidates    | Query n meets                                 |
    | False  | None          | all documents                                 |
    | False  | `[slots]`     | those, like every other query; no gradients   |
    | True   | None          | the documents from n * slots on               |
    | True   | `[Nq, slots]` | `candidates[n]`                               |
    """

    listed: bool
    slots: int
    candidates: Tensor | None = None


class Gradients(NamedTuple):
    """Tensors or None. As a request, whether each is wanted."""

    q: Any = None
    q_weight: Any = None
    d: Any = None
    d_weight: Any = None
    mu: Any = None
    sigma: Any = None


class Problem(NamedTuple):
    """The queries are never a table. Kernels round both sides to `product` as they load them."""

    q: Side
    d: Side
    pairing: Pairing
    fold: Fold
    product: Codec
    dim: int
    normalize: bool = False
    per_token: bool = False  # give each query token's values, not their weighted sum
    empty_score: float = 0.0

    @property
    def differentiable(self) -> Gradients:
        """The tensors that can have gradients. The documents must not be a table."""
        q, d, fold = self.q, self.d, self.fold
        return Gradients(q.values, q.weight, d.values, d.weight, fold.mu, fold.sigma)


class Results(NamedTuple):
    """The first two end with the fold's axes."""

    scores: Any  # float32 [Nq, slots], or None when `per_token`
    token_values: Any  # float32 [Nq, slots, Lq], or None
    winners: Any  # int16 [Nq, slots, Lq] holding unsigned positions, -1 for none; or None


def winner_positions(winners: Tensor) -> Tensor:
    """`Results.winners` as int64, where -1 is still none."""
    return (winners.long() + 1) % (MAX_LENGTH + 1) - 1


def allocate_results(problem: Problem, for_backward: bool) -> Results:
    """Uninitialised results, with what the backward pass needs if asked."""
    rows, fold, per_token = problem.q.rows, problem.fold, problem.per_token
    new, queries, slots = rows.like.new_empty, rows.count, problem.pairing.slots
    scores = token_values = winners = None
    if not per_token:
        scores = new(queries, slots, *fold.axes, dtype=torch.float32)
    if per_token or (for_backward and fold.backward is Backward.DENSE):
        token_values = new(queries, slots, rows.length, *fold.axes, dtype=torch.float32)
    if (per_token or for_backward) and fold.backward is Backward.SPARSE:
        winners = new(queries, slots, rows.length, dtype=torch.int16)
    return Results(scores, token_values, winners)
