"""A job is the arguments of one pass, so that the rest need not tell forward from backward."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lateops._backends.plans.plan import REFERENCE, Plan
from lateops._backends.plans.samples import placed
from lateops._core import passes
from lateops._core.folds import CEILING, MAX, Backward
from lateops._core.problem import Gradients, Problem, Results, allocate_results


def _results_like(results: Results, problem: Problem) -> Results:
    pairs = zip(allocate_results(problem, True), results, strict=True)
    return Results(*(None if given is None else fresh for fresh, given in pairs))


class ForwardJob(NamedTuple):
    problem: Problem
    results: Results

    @property
    def name(self) -> str:
        return "forward"

    @property
    def tolerance(self) -> float:
        """In a trial, as a fraction of the largest result."""
        return 1e-3

    def call(self, backend: ModuleType) -> Any:
        return backend.forward_call(*self)

    def over(self, problem: Problem) -> "ForwardJob":
        """The same request of another problem."""
        return ForwardJob(problem, _results_like(self.results, problem))

    def prepare(self, source: "ForwardJob | None" = None) -> None:
        """Fills what the pass reads besides the problem, as `source` has it if that is given."""

    def run(self, plan: passes.Backend) -> Results:
        plan.forward(*self)
        return self.results

    def spoil(self) -> None:
        """So that a result which is not written cannot pass for right."""
        for result in self.results:
            if result is not None:
                result.fill_(torch.nan if result.is_floating_point() else -2)

    def expected(self) -> Results:
        # In a sample all of a document's tokens have one weight, so the ceiling is the score.
        fold = MAX if self.problem.fold is CEILING else self.problem.fold
        return self.over(self.problem._replace(fold=fold)).run(REFERENCE)


class BackwardJob(NamedTuple):
    problem: Problem
    saved: Results
    upstream: Tensor
    wanted: Gradients

    @property
    def name(self) -> str:
        return "backward"

    @property
    def tolerance(self) -> float:
        """It is wider, since gradients are rounded to 16 bits."""
        return 2e-2

    @classmethod
    def of(cls, problem: Problem, wanted: Gradients) -> "BackwardJob":
        """With nothing filled in."""
        scores, token_values, winners = allocate_results(problem, True)
        is_per_token = problem.per_token or problem.fold.backward is Backward.DENSE
        upstream = torch.empty_like(token_values if is_per_token else scores)
        saved = Results(None, None if problem.per_token else token_values, winners)
        return cls(problem, saved, upstream, wanted)

    def call(self, backend: ModuleType) -> Any:
        return backend.backward_call(*self)

    def over(self, problem: Problem) -> "BackwardJob":
        upstream = placed(BackwardJob.of(problem, self.wanted).upstream, self.upstream, problem)
        return BackwardJob(problem, _results_like(self.saved, problem), upstream, self.wanted)

    def prepare(self, source: "BackwardJob | None" = None) -> None:
        if source is None:
            REFERENCE.forward(self.problem, self.saved)
            self.upstream.normal_(generator=torch.Generator(self.upstream.device).manual_seed(0))
            return
        self.upstream.copy_(source.upstream)
        for own, given in zip(self.saved, source.saved, strict=True):
            if own is not None:
                own.copy_(given)

    def run(self, plan: passes.Backend) -> Gradients:
        return plan.backward(*self)

    def spoil(self) -> None:
        """The backend allocates the gradients."""

    def expected(self) -> Gradients:
        return self.run(REFERENCE)


Job = ForwardJob | BackwardJob


def plans_of(job: Job, backend: ModuleType) -> list[Plan]:
    """In the backend's own order. It has none for a job that it cannot take as it is."""
    problem = job.problem
    if backend.MISSING or backend.declines(problem):
        return []
    if not (backend.reads(problem.q, problem) and backend.reads(problem.d, problem)):
        return []
    return [Plan(backend, tile) for tile in job.call(backend).tiles()]
