"""The parts of the forward and backward passes that all compiled backends share."""

from types import ModuleType

import torch
from torch import Tensor

from lateops.padding import padded, real_tokens, unpadded
from lateops.problem import (
    COUNTS,
    MAX,
    Gradients,
    Problem,
    Results,
    allocate_results,
    check_contents,
)


def forward(backend: ModuleType, problem: Problem, for_backward: bool) -> Results:
    _require_memory(problem)
    if problem.q.values.is_cpu:
        check_contents(problem)
    results = allocate_results(problem, for_backward)
    if problem.slots and problem.q.size:
        backend.forward(problem, results)
    return results


def backward(
    backend: ModuleType, problem: Problem, saved: Results, upstream: Tensor, wanted: Gradients
) -> Gradients:
    """The wanted gradients, given that of the scores, or of the token values if `per_token`."""
    _require_memory(problem)
    upstream = upstream.contiguous()
    weight_gradient = None
    if problem.options.fold != MAX and not problem.options.per_token:
        if wanted.q_weight:
            weight_gradient = _weight_gradient(problem, saved.token_values, upstream)
        upstream = _token_value_gradient(problem, saved.token_values, upstream)
        wanted = wanted._replace(q_weight=False)

    has_work = problem.slots and problem.q.size and problem.q.length and problem.d.length
    if has_work and problem.q.values.numel() and problem.d.values.numel() and any(wanted):
        gradients = backend.backward(problem, saved, upstream, wanted)
    else:
        inputs = zip(problem.tensors, wanted, strict=True)
        gradients = Gradients(
            *(t.new_zeros(t.shape) if t is not None and w else None for t, w in inputs)
        )
    return gradients if weight_gradient is None else gradients._replace(q_weight=weight_gradient)


def _require_memory(problem: Problem) -> None:
    for name, values in (("q", problem.q.values), ("d", problem.d.values)):
        if not values.data_ptr() and values.numel():
            raise ValueError(f"the storage of {name} has been freed, as sharded training does")


# A dense fold's score is sum_i w_i term(value_i). Its backends start from the values' gradient.


def _token_value_gradient(problem: Problem, values: Tensor, upstream: Tensor) -> Tensor:
    q, options = problem.q, problem.options
    if options.fold == COUNTS:
        gradient = values + options.shift
        gradient.masked_fill_(gradient < options.floor, torch.inf)
        torch.div(upstream[:, :, None], gradient, out=gradient)
    else:
        gradient = upstream[:, :, None].expand_as(values).contiguous()
    if q.weight is None:
        return gradient
    weight = padded(q, q.weight)[:, None]
    return gradient * (weight[..., None] if options.fold == COUNTS else weight)


def _weight_gradient(problem: Problem, values: Tensor, upstream: Tensor) -> Tensor:
    options = problem.options
    if options.fold == COUNTS:
        terms = (values + options.shift).clamp_(min=options.floor).log_()
        total = terms.mul_(upstream[:, :, None]).sum((1, 3))
    else:
        total = (values * upstream[:, :, None]).sum(1)
    return unpadded(problem.q, total.where(real_tokens(problem.q), 0))
