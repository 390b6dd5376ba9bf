"""What backends need to set up a backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from lateops.problem import Gradients, Problem, Side


def allocate_gradients(
    problem: Problem, wanted: Gradients, prepare: Callable[[Tensor], Tensor] = lambda fresh: fresh
) -> Gradients:
    """Space for the sides' gradients, of which kernels write every row that is in an item."""

    def allocate(side: Side, like: Tensor | None, want: bool) -> Tensor | None:
        if like is None or not want:
            return None
        fresh = prepare(like.new_empty(like.shape))
        return fresh if side.offsets is None else fresh.zero_()

    q, d = problem.q, problem.d
    return Gradients(*map(allocate, (q, q, d, d), problem.tensors, wanted))


def with_kernel_gradients(out: Gradients, both: Tensor | None, wanted: Gradients) -> Gradients:
    """Adds the wanted rows of a `[2, K]` gradient of mu and sigma."""
    if both is None:
        return out
    mu, sigma = both[0].clone() if wanted.mu else None, both[1].clone() if wanted.sigma else None
    return out._replace(mu=mu, sigma=sigma)


def pairs_by_document(problem: Problem) -> tuple[Tensor | None, Tensor | None]:
    """Inverts `candidates`: document n is in the pairs `order[starts[n]:starts[n + 1]]`."""
    if problem.candidates is None:
        return None, None
    ids, order = problem.candidates.flatten().sort(stable=True)
    return order, torch.searchsorted(ids, torch.arange(problem.d.size + 1, device=ids.device))
