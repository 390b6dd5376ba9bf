"""Sends a problem to the reference, through the torch.library op, or straight to a backend."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lateops import backends, library, passes
from lateops.backends import reference
from lateops.problem import Problem, Results, check_contents
from lateops.tracing import in_forward_mode, is_plain_eager


def run(problem: Problem, backend_name: str) -> Results:
    backend = backends.choose(backend_name, problem)
    if backend is None:
        if problem.q.values.is_cpu and is_plain_eager():
            check_contents(problem)
        return reference.evaluate(problem.concatenated())

    q, d = problem.q, problem.d
    tensors = problem.tensors
    if q.items or d.items:
        tensors = (*tensors, *(q.items or ()), *(d.items or ()))
    needs_grad = False
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                needs_grad = True
                break
    if in_forward_mode():
        _refuse_tangents(tensors)
    # The dispatcher costs more than a small call does, and would need a list concatenated.
    is_plain = type(q.values) is Tensor and type(d.values) is Tensor and not q.values.is_meta
    if not needs_grad and is_plain and is_plain_eager():
        return passes.forward(backend, problem, False)
    return library.call(problem.concatenated(), backend_name, needs_grad)


def _refuse_tangents(tensors: tuple[Tensor | None, ...]) -> None:
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise NotImplementedError('forward-mode AD of lateops needs backend="reference"')
