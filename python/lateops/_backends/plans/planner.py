"""Runs each job on the first of its plans that has passed its trial on that device."""

from collections.abc import Hashable, Iterator
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from lateops._backends.plans import orders, trust
from lateops._backends.plans.jobs import BackwardJob, ForwardJob, Job, plans_of
from lateops._backends.plans.plan import REFERENCE, Plan, ReferencePlan, name_of
from lateops._backends.plans.trials import Trial
from lateops._core.passes import Launch
from lateops._core.problem import Gradients, Problem, Results, Side

# What each trial found, by device, plan and variant. All planners share it.
_faults: dict[Hashable, str | None] = {}


class Planner:
    """A `passes.Backend` made of the plans of some GPU backends.

    The first backend must take every problem that it is given, and its variant must imply those of
    the others, since a choice is remembered by that alone.
    """

    CHECKS_CONTENTS = False

    def __init__(self, *backends: ModuleType, ends_in_reference: bool) -> None:
        self.backends, self.first = backends, backends[0]
        self.ends_in_reference = ends_in_reference
        self._chosen: dict[Hashable, Plan | ReferencePlan] = {}

    def reads(self, side: Side, problem: Problem) -> bool:
        return self.first.reads(side, problem)

    def forward(self, problem: Problem, results: Results) -> None:
        call = self.first.forward_call(problem, results)
        plan = self._forward_plan(problem, results, call.variant)
        if plan.backend is self.first:
            call.run(plan.tile)
        else:
            plan.forward(problem, results)

    def launcher(self, problem: Problem, results: Results) -> Launch | None:
        variant = self.first.forward_call(problem, results).variant
        plan = self._chosen.get((problem.q.values.get_device(), variant))
        return None if plan is None else plan.launcher(problem, results)

    def _forward_plan(
        self, problem: Problem, results: Results, variant: Hashable
    ) -> Plan | ReferencePlan:
        key = problem.q.values.get_device(), variant
        return self._chosen.get(key) or self._choose(
            ForwardJob(problem, results), self.backends, key
        )

    def backward(
        self, problem: Problem, saved: Results, upstream: Tensor, wanted: Gradients
    ) -> Gradients:
        call, backends = self.first.backward_call(problem, saved, upstream, wanted), self.backends
        if problem.fold.needs_values:  # and so the very similarities that those were made from
            results = saved._replace(scores=saved.token_values)  # only its variant is asked for
            variant = self.first.forward_call(problem, results).variant
            backend = self._forward_plan(problem, results, variant).backend
            backends = () if backend is None else (backend,)
        key = upstream.get_device(), call.variant, backends
        plan = self._chosen.get(key)
        plan = plan or self._choose(BackwardJob(problem, saved, upstream, wanted), backends, key)
        if plan.backend is self.first:
            return call.run(plan.tile)
        return plan.backward(problem, saved, upstream, wanted)

    def _choose(
        self, job: Job, backends: tuple[ModuleType, ...], key: Hashable
    ) -> Plan | ReferencePlan:
        if not backends:  # the forward pass fell to the reference, and has said so
            return REFERENCE
        device, work = job.problem.q.values.device, orders.work_of(job)
        can_try, passed_over = not trust.is_capturing(device), []
        with trust.trying(device):
            for plan in _in_order(job, backends):
                tried = device, job.name, plan, job.call(plan.backend).variant
                if tried not in _faults and not can_try:
                    trust.warn_of_capture(work)
                    return REFERENCE
                if tried not in _faults:
                    _faults[tried] = trust.fault_in(partial(_trial, job, plan))
                if (fault := _faults[tried]) is None:
                    self._chosen[key] = plan
                    return plan
                trust.warn_of_fault(f"{plan} for {work}", device, fault)
                passed_over.append(f"{plan} {fault}")
        if not self.ends_in_reference:
            raise RuntimeError(
                f'backend="{name_of(self.first)}" has no plan that works on {device} for {work}: '
                + "; ".join(passed_over)
            )
        warn_of_reference(f"no plan works on {device} for {work}")
        self._chosen[key] = REFERENCE
        return REFERENCE


def _trial(job: Job, plan: Plan) -> str | None:
    return Trial(job, plan.backend).fault(plan)


def _in_order(job: Job, backends: tuple[ModuleType, ...]) -> Iterator[Plan]:
    """A backend is loaded only when those before it have failed, or the chip has been tuned."""
    plans = (plan for backend in backends for plan in plans_of(job, backend))
    is_tuned = orders.work_of(job) in orders.measured(job.problem.q.values.device)
    return iter(orders.ordered(job, list(plans))) if is_tuned else plans


def warn_of_reference(reason: str) -> None:
    if not torch.compiler.is_compiling():
        message = f"lateops is using its slow reference path: {reason}"
        trust.warn_once(message)
