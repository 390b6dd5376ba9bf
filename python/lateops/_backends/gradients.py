"""What backends need to set up a backward pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from lateops._core.problem import Gradients, Problem, Side


class PairsByDocument(NamedTuple):
    """Document n is in the pairs `order[starts[n]:starts[n + 1]]`. Only candidates need it."""

    order: Tensor | None = None
    starts: Tensor | None = None


def allocate_gradients(problem: Problem, wanted: Gradients) -> Gradients:
    """Space for the sides' gradients, of which kernels write every row that is in an item."""

    def allocate(side: Side, like: Tensor | None) -> Tensor:
        assert like is not None
        return (like.new_empty if side.rows.offsets is None else like.new_zeros)(like.shape)

    q, d = problem.q, problem.d
    return Gradients(
        q=allocate(q, q.values) if wanted.q else None,
        q_weight=allocate(q, q.weight) if wanted.q_weight else None,
        d=allocate(d, d.values) if wanted.d else None,
        d_weight=allocate(d, d.weight) if wanted.d_weight else None,
    )


def with_kernel_gradients(out: Gradients, both: Tensor | None, wanted: Gradients) -> Gradients:
    """Adds the wanted rows of a `[2, K]` gradient of mu and sigma."""
    if both is None:
        return out
    mu, sigma = both[0].clone() if wanted.mu else None, both[1].clone() if wanted.sigma else None
    return out._replace(mu=mu, sigma=sigma)


def pairs_by_document(problem: Problem, is_needed: bool = True) -> PairsByDocument:
    candidates = problem.pairing.candidates
    if candidates is None or not is_needed:
        return PairsByDocument()
    ids, order = candidates.flatten().sort(stable=True)
    documents = torch.arange(problem.d.rows.count + 1, device=ids.device)
    return PairsByDocument(order, torch.searchsorted(ids, documents))
