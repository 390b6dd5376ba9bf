"""Sends a problem to the reference, through the torch ops, through autograd or to a backend."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lateops import _backends
from lateops._backends import reference
from lateops._core import autograd, library, passes
from lateops._core.contents import check_contents
from lateops._core.problem import Problem, Results
from lateops._core.rows import TableRows
from lateops._core.tracing import in_forward_mode, in_func_grad, is_plain_eager


def run(problem: Problem, backend_name: str) -> Results:
    """Only `scores`, or `token_values` if `per_token`, and without gradients `winners`, are set."""
    backend = _backends.choose(backend_name, problem)
    like = problem.q.rows.like
    if backend is None:
        if like.is_cpu and is_plain_eager():
            check_contents(problem)
        return reference.evaluate(problem)

    needs_grad = False
    if torch.is_grad_enabled():
        for tensor in _inputs(problem):
            if tensor is not None and tensor.requires_grad:
                needs_grad = True
                break
    if in_forward_mode() and any(map(_has_tangent, _inputs(problem))):
        raise NotImplementedError('forward-mode AD of lateops needs backend="reference"')
    # The dispatcher costs more than a small call does. Its ops do not take a corpus's codes.
    tables = problem.d.tables
    has_codes = tables.scale is not None or tables.centroids is not None
    is_direct = has_codes or (is_plain_eager() and not like.is_meta)
    if is_direct and not needs_grad:
        return passes.forward(backend, problem, False)
    if isinstance(problem.d.rows, TableRows):
        problem = problem._replace(d=problem.d.joined())
    if is_direct:
        return autograd.call(backend, backend_name, problem)
    if needs_grad and in_func_grad():
        raise NotImplementedError('torch.func.grad of lateops needs backend="reference"')
    return library.call(problem, backend_name, needs_grad)


def _inputs(problem: Problem) -> tuple[Tensor | None, ...]:
    q, d, fold = problem.q, problem.d, problem.fold
    rows = d.rows
    documents = rows.trainable if type(rows) is TableRows else (rows.like,)
    return q.rows.like, q.weight, d.weight, fold.mu, fold.sigma, *documents


def _has_tangent(tensor: Tensor | None) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
