"""Gradients of an eager call, which skips torch's dispatcher and is checked only once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lateops._core import library, passes
from lateops._core.contents import check_contents
from lateops._core.door import admit, is_borrowed
from lateops._core.parts import document_ids, meeting
from lateops._core.problem import Gradients, Pairing, Problem, Results, Side
from lateops._core.rows import PackedRows, PaddedRows
from lateops._core.tracing import has_storage, is_plain_eager


class Tensors(NamedTuple):
    """All of a problem's tensors. The first are those of `Gradients`."""

    q: Any = None
    q_weight: Any = None
    d: Any = None
    d_weight: Any = None
    mu: Any = None
    sigma: Any = None
    q_offsets: Any = None
    q_mask: Any = None
    d_offsets: Any = None
    d_mask: Any = None
    candidates: Any = None


def _tensors_of(problem: Problem) -> Tensors:
    q, d = problem.q, problem.d
    layout = (q.rows.offsets, q.mask, d.rows.offsets, d.mask, problem.pairing.candidates)
    return Tensors(*problem.differentiable, *layout)


def _with_tensors(problem: Problem, t: Tensors) -> Problem:
    def side(like: Side, values: Any, offsets: Any, mask: Any, weight: Any) -> Side:
        count, length = like.rows.count, like.rows.length
        if offsets is None:
            return Side(PaddedRows(values, count, length), like.codec, mask, weight)
        return Side(PackedRows(values, offsets, count, length), like.codec, mask, weight)

    pairing = problem.pairing
    return problem._replace(
        q=side(problem.q, t.q, t.q_offsets, t.q_mask, t.q_weight),
        d=side(problem.d, t.d, t.d_offsets, t.d_mask, t.d_weight),
        pairing=Pairing(pairing.listed, pairing.slots, t.candidates),
        fold=problem.fold.replaced(mu=t.mu, sigma=t.sigma),
    )


def call(backend: passes.Backend, backend_name: str, problem: Problem) -> Results:
    """The result that has gradients: the scores, or the token values if `per_token`."""
    candidates = problem.pairing.candidates
    picks_few = candidates is not None and candidates.numel() < problem.d.rows.count
    if picks_few and is_borrowed(problem.d.values):
        check_contents(problem)
        problem = meeting(problem, document_ids(problem))
    tensors = _tensors_of(problem)
    if any([t is not None and is_borrowed(t) for t in tensors]):
        tensors = Tensors(*[t.clone() if t is not None and is_borrowed(t) else t for t in tensors])
        problem = _with_tensors(problem, tensors)
    result = _Fused.apply(_Call(backend, backend_name, problem, tensors), *problem.differentiable)
    return Results(None, result, None) if problem.per_token else Results(result, None, None)


class _Call(NamedTuple):
    backend: passes.Backend
    backend_name: str
    problem: Problem
    tensors: Tensors


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *_: Tensor | None) -> Tensor:
        problem = call.problem
        scores, token_values, winners = passes.forward(call.backend, problem, True)
        # Only autograd holds tensors, so that checkpointing can drop them.
        ctx.call = _Call(call.backend, call.backend_name, _with_tensors(problem, _NONE), _NONE)
        # What the user gets is never saved, so it may be edited in place.
        ctx.save_for_backward(*call.tensors, None if problem.per_token else token_values, winners)
        return token_values if problem.per_token else scores

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        backend, backend_name, outline, _ = ctx.call
        *tensors, token_values, winners = map(_readable, _SAVED_NAMES, ctx.saved_tensors)
        problem = _with_tensors(outline, Tensors(*tensors))
        saved, wanted = Results(None, token_values, winners), Gradients(*ctx.needs_input_grad[1:])
        if torch.is_grad_enabled() or not is_plain_eager() or not has_storage(upstream):
            return None, *library.call_backward(problem, backend_name, saved, upstream, wanted)
        upstream = admit("the result's gradient", upstream)
        return None, *passes.backward(backend, problem, saved, upstream, wanted)


_NONE = Tensors()
_SAVED_NAMES = (*Tensors._fields, "the saved values", "the saved winners")


def _readable(name: str, tensor: Tensor | None) -> Tensor | None:
    """Since it was saved, a tensor may have been freed, or laid out anew by a hook."""
    if tensor is None:
        return None
    tensor = admit(name, tensor)
    may_have_gaps = name in ("q", "d") and tensor.stride()[-1] == 1
    return tensor if may_have_gaps else tensor.contiguous()
