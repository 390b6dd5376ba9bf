"""Holds plans to the reference, on a sample that takes the same compiled kernels as a job."""

import itertools
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from lateops._backends import reference
from lateops._backends.plans.jobs import BackwardJob, Job
from lateops._backends.plans.plan import Plan
from lateops._backends.plans.samples import Sizes, laid_out_like, sample_like
from lateops._backends.plans.trust import DISAGREES, close, fault_in
from lateops._core import passes
from lateops._core.folds import Backward
from lateops._core.parts import document_ids
from lateops._core.problem import winner_positions

SLOTS = 5
# Enough tiles to fill any pipeline, and for a backend to split a document between programs.
LONG_DOCUMENT = 530
# The sparse backward pass streams the query tokens that a few document rows have won.
LONG_QUERY, SHORT_DOCUMENT = 700, 40
NEGLIGIBLE = 1e-3  # samples have results of about 1, so this is the rounding of one that cancels


def _sizes_to_try(job: Job) -> Iterator[Sizes]:
    """The problem's own come last, in case its variant depends on them."""
    q, d, pairing = job.problem.q.rows, job.problem.d.rows, job.problem.pairing
    if isinstance(job, BackwardJob) and job.problem.fold.backward is Backward.SPARSE:
        yield Sizes(2, SLOTS, LONG_QUERY, SHORT_DOCUMENT)
    queries = [(3, 45), (3, 37), (2, 140), (2, 13), (q.count, max(q.length, 1))]
    d_lengths = [LONG_DOCUMENT, SHORT_DOCUMENT, max(d.length, 1)]
    for slots, d_length, (count, q_length) in itertools.product(
        (SLOTS, pairing.slots), d_lengths, queries
    ):
        yield Sizes(count, slots, q_length, d_length)


class Trial:
    """A sample of a job, with the reference's answer. That is computed on the CPU."""

    def __init__(self, job: Job, backend: ModuleType | None = None) -> None:
        """With a GPU backend, the sample has the job's variant there."""
        for sizes in _sizes_to_try(job):
            sample = sample_like(job.problem, sizes)
            self.job = job.over(laid_out_like(sample, job.problem))
            if backend is None or self.job.call(backend).variant == job.call(backend).variant:
                break
        else:
            raise RuntimeError("no sample takes the same kernels as this call")
        on_host = job.over(sample)
        on_host.prepare()
        self.job.prepare(on_host)  # type: ignore[arg-type]
        self.sample, self.expected = sample, on_host.expected()

    def fault(self, plan: passes.Backend) -> str | None:
        """Why the plan cannot be used, as the end of a sentence; or None if it can."""
        ways = [plan, plan.with_few_programs()] if isinstance(plan, Plan) else [plan]
        return fault_in(lambda: next(filter(None, map(self._disagreement, ways)), None))

    def _disagreement(self, plan: passes.Backend) -> str | None:
        self.job.spoil()
        found = self.job.run(plan)
        results = zip(found._fields, found, self.expected, strict=True)
        wrong = [name for name, own, expected in results if not self._agrees(own, expected)]
        return f"{DISAGREES} in {', '.join(wrong)}" if wrong else None

    def _agrees(self, found: Tensor | None, expected: Tensor | None) -> bool:
        if found is None or expected is None:
            return found is expected
        found, tolerance = found.cpu(), self.job.tolerance
        if not expected.is_floating_point():
            return self._are_winners(found, expected)
        # A similarity may round to the other side of a threshold, which moves a count by one.
        slack = 2 if self.sample.fold.thresholds is not None else NEGLIGIBLE * tolerance
        slack = max(slack, NEGLIGIBLE if self.sample.normalize and self.sample.dim == 1 else 0)
        return close(found, expected, tolerance) or torch.allclose(found, expected, 0, slack)

    def _are_winners(self, found: Tensor, expected: Tensor) -> bool:
        """Of two cosines that are nearly equal, either may win."""
        if torch.equal(found, expected):
            return True
        if not torch.equal(found == -1, expected == -1):
            return False
        sample = self.sample
        queries = torch.arange(sample.q.rows.count, device="cpu")
        q = reference.gather(sample, sample.q, queries, torch.float32)
        d = reference.gather(sample, sample.d, document_ids(sample), torch.float32)
        s = reference.similarities(q, d, sample.normalize)
        positions = winner_positions(torch.stack([found, expected], -1)).clamp(min=0)
        if positions.max() >= s.shape[-1]:
            return False
        at_found, at_expected = s.gather(-1, positions).unbind(-1)
        return close(at_found, at_expected, 1e-5)
