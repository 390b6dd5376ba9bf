"""Gives every plan of a job its trial, and times those that pass: for check, tune and the sweep."""

from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

import torch

from lateops._backends.plans import orders
from lateops._backends.plans.jobs import BackwardJob, Job, plans_of
from lateops._backends.plans.plan import Plan
from lateops._backends.plans.samples import laid_out_like, sample_like
from lateops._backends.plans.trials import Trial
from lateops._backends.plans.works import Work
from lateops._core import passes

TIMING_SECONDS = 0.2  # for each plan


class Outcome(NamedTuple):
    plan: Plan
    fault: str | None
    seconds: float | None = None


def tried(job: Job, plans: Iterable[Plan]) -> Iterator[Outcome]:
    trials: dict[ModuleType, Trial] = {}
    for plan in plans:
        if plan.backend not in trials:
            trials[plan.backend] = Trial(job, plan.backend)
        yield Outcome(plan, trials[plan.backend].fault(plan))


def seconds(job: Job, plan: Plan) -> float:
    """Of calls back to back, so it includes Python's share when that is the limit."""
    from torch.utils.benchmark import Timer

    timer = Timer("job.run(plan)", globals={"job": job, "plan": plan})
    return timer.blocked_autorange(min_run_time=TIMING_SECONDS).median


def raced(job: Job, plans: Iterable[Plan]) -> list[Outcome]:
    """Fastest first, and last those with a fault."""
    outcomes = list(tried(job, plans))
    timed = [o._replace(seconds=seconds(job, o.plan)) for o in outcomes if not o.fault]
    return sorted(timed, key=lambda o: o.seconds or 0) + [o for o in outcomes if o.fault]


def tuned(
    works: Iterable[Work], backends: Sequence[ModuleType], device: torch.device
) -> Iterator[tuple[Job, list[Outcome]]]:
    """Stores each order as soon as it is measured. Of works that share one, the first decides."""
    winners: dict[str, Plan | None] = {}
    for work in works:
        outline = work.outline(device)
        problem = laid_out_like(sample_like(outline, work.sizes), outline)
        forward_plan = None
        for job in work.jobs(problem):
            if isinstance(job, BackwardJob):
                if forward_plan is None:
                    continue
                saved = passes.forward(forward_plan, problem, True)._replace(scores=None)
                job = job._replace(saved=saved, upstream=job.upstream.fill_(1))
            if (kind := orders.work_of(job)) not in winners:
                outcomes = raced(job, [plan for b in backends for plan in plans_of(job, b)])
                winners[kind] = next((o.plan for o in outcomes if not o.fault), None)
                if winners[kind]:
                    orders.store(job, [outcome.plan for outcome in outcomes])
                yield job, outcomes
            forward_plan = winners[kind]
