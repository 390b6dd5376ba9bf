"""The plans themselves. Both kinds follow `passes.Backend`."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lateops._backends import reference
from lateops._core.folds import CEILING, Backward
from lateops._core.passes import Launch
from lateops._core.problem import Gradients, Problem, Results, Side
from lateops._core.rows import TableRows, with_values


def name_of(backend: ModuleType) -> str:
    return backend.__name__.rpartition(".")[2]


@dataclass(frozen=True)
class Plan:
    """A GPU backend and its tile.

    The backend has `forward_call` and `backward_call`, which take the arguments of its passes. A
    call has a hashable `variant`, which with a tile decides every compiled kernel; `tiles()`, best
    first; and `run(tile, multiprocessors)`.
    """

    backend: ModuleType
    tile: Any
    multiprocessors: int | None = None  # in place of the chip's own count

    CHECKS_CONTENTS = False

    def __str__(self) -> str:
        sizes = [f"{name}={n}" for name, n in self.tile._asdict().items() if n is not None]
        return f"{name_of(self.backend)}({', '.join(sizes)})"

    def reads(self, side: Side, problem: Problem) -> bool:
        return self.backend.reads(side, problem)

    def forward(self, problem: Problem, results: Results) -> None:
        self.backend.forward_call(problem, results).run(self.tile, self.multiprocessors)

    def backward(
        self, problem: Problem, saved: Results, upstream: Tensor, wanted: Gradients
    ) -> Gradients:
        call = self.backend.backward_call(problem, saved, upstream, wanted)
        return call.run(self.tile, self.multiprocessors)

    def launcher(self, problem: Problem, results: Results) -> Launch | None:
        return self.backend.launcher(problem, results, self.tile)

    def with_few_programs(self) -> "Plan":
        """The same compiled kernels, with so few programs that each gets many documents."""
        tile = self.tile._replace(programs=1) if "programs" in self.tile._fields else self.tile
        return Plan(self.backend, tile, multiprocessors=1)


class ReferencePlan:
    """Plain torch in a backend's place, so that it also serves inside the torch ops."""

    CHECKS_CONTENTS = False
    backend = None

    def __str__(self) -> str:
        return "the reference"

    def reads(self, side: Side, problem: Problem) -> bool:
        return type(side.rows) is not TableRows

    def launcher(self, problem: Problem, results: Results) -> None:
        return None

    @torch.no_grad()
    def forward(self, problem: Problem, results: Results) -> None:
        if problem.fold is CEILING:  # it has no formula, and this bound is never too low
            results.scores.fill_(torch.inf)
            return
        if results.scores is not None:
            results.scores.copy_(reference.evaluate(problem).scores)
        if results.token_values is not None or results.winners is not None:
            found = reference.evaluate(problem._replace(per_token=True))
            if results.token_values is not None:
                results.token_values.copy_(found.token_values)
            if results.winners is not None:
                results.winners.copy_(found.winners)

    def backward(
        self, problem: Problem, saved: Results, upstream: Tensor, wanted: Gradients
    ) -> Gradients:
        per_token = problem.per_token or problem.fold.backward is Backward.DENSE
        # Inside a torch op autograd is shut out, and leaving inference mode lets it back in.
        with torch.inference_mode(False), torch.enable_grad():
            inputs = zip(problem.differentiable, wanted, strict=True)
            leaves = Gradients(*(_leaf(tensor, want) for tensor, want in inputs))
            found = reference.evaluate(_over(problem, leaves)._replace(per_token=per_token))
            result = found.token_values if per_token else found.scores
            asked = [leaf for leaf, want in zip(leaves, wanted, strict=True) if want]
            gradients = iter(torch.autograd.grad(result, asked, upstream, materialize_grads=True))
        return Gradients(*(next(gradients).contiguous() if want else None for want in wanted))


def _leaf(tensor: Tensor | None, is_wanted: bool) -> Tensor | None:
    if tensor is None:
        return None
    return (tensor.clone() if tensor.is_inference() else tensor).detach().requires_grad_(is_wanted)


def _over(problem: Problem, tensors: Gradients) -> Problem:
    def side(like: Side, values: Tensor, weight: Tensor | None) -> Side:
        rows = with_values(like.rows, values)
        return like._replace(rows=rows, weight=weight)

    return problem._replace(
        q=side(problem.q, tensors.q, tensors.q_weight),
        d=side(problem.d, tensors.d, tensors.d_weight),
        fold=problem.fold.replaced(mu=tensors.mu, sigma=tensors.sigma),
    )


REFERENCE = ReferencePlan()
