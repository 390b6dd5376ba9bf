"""The torch ops `lateops::forward` and `lateops::backward`, with fakes and autograd.

Compilers, exporters and dispatch modes see these. Both take a problem as the flat arguments of
fields.py, and check it again, since anyone can call them.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from lateops import _backends
from lateops._core import passes
from lateops._core.fields import PROBLEM_FIELDS, SIDE_FIELDS
from lateops._core.folds import Backward
from lateops._core.problem import Gradients, Problem, Results, allocate_results
from lateops._input.arguments import as_reals, require_shape
from lateops._input.flat import read_flat

_SIDE_FIELDS = [field for field in SIDE_FIELDS if field.schema]
_PROBLEM_FIELDS = [field for field in PROBLEM_FIELDS if field.schema]
_TYPES = {
    **{f"{side}_{field.name}": field.schema for side in "qd" for field in _SIDE_FIELDS},
    **{field.name: field.schema for field in _PROBLEM_FIELDS},
}
_NAMES = tuple(_TYPES)
_TENSOR_NAMES = [name for name in _NAMES if "Tensor" in str(_TYPES[name])]
_DIFFERENTIABLE = Gradients("q_values", "q_weight", "d_values", "d_weight", "mu", "sigma")

_PROBLEM = ", ".join(f"{kind} {name}" for name, kind in _TYPES.items())
_library = torch.library.Library("lateops", "FRAGMENT")
_library.define(f"forward({_PROBLEM}, str backend, bool for_backward) -> (Tensor, Tensor, Tensor)")
_library.define(
    f"backward({_PROBLEM}, str backend, Tensor upstream, Tensor? token_values, Tensor? winners, "
    f"bool[] wanted) -> ({', '.join('Tensor' for _ in Gradients._fields)})"
)


def flatten(problem: Problem) -> dict[str, Any]:
    """The ops' arguments for a problem whose documents are not a table."""
    flat = {}
    for prefix, side in (("q", problem.q), ("d", problem.d)):
        for field in _SIDE_FIELDS:
            flat[f"{prefix}_{field.name}"] = _look_up(field.source, side=side, rows=side.rows)
    roots = {"problem": problem, "pairing": problem.pairing, "fold": problem.fold}
    for field in _PROBLEM_FIELDS:
        flat[field.name] = _look_up(field.source, **roots)
    return flat


def _look_up(source: str, **roots: Any) -> Any:
    root, *attributes = source.split(".")
    value = roots[root]
    for attribute in attributes:
        value = getattr(value, attribute)
    return value


def call(problem: Problem, backend: str, for_backward: bool) -> Results:
    """Results that were not asked for come back as empty tensors."""
    flat = flatten(problem).values()
    return Results(*torch.ops.lateops.forward.default(*flat, backend, for_backward))


def call_backward(
    problem: Problem, backend: str, saved: Results, upstream: Tensor, wanted: Gradients
) -> Gradients:
    return _call_backward(flatten(problem), backend, saved, upstream, wanted)


def _call_backward(
    flat: dict[str, Any], backend: str, saved: Results, upstream: Tensor, wanted: Gradients
) -> Gradients:
    found = torch.ops.lateops.backward.default(
        *flat.values(), backend, upstream, saved.token_values, saved.winners, list(wanted)
    )
    return Gradients(*(g if want else None for g, want in zip(found, wanted, strict=True)))


def _named(arguments: Any) -> dict[str, Any]:
    return dict(zip(_NAMES, arguments, strict=False))


def _or_empty(tensors: tuple[Tensor | None, ...], problem: Problem) -> tuple[Tensor, ...]:
    like = problem.q.values
    return tuple(like.new_empty(0, dtype=torch.float32) if t is None else t for t in tensors)


@torch.library.impl(_library, "forward", "CompositeExplicitAutograd")
def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    *flat, backend, for_backward = arguments
    problem = read_flat(_named(flat))
    results = passes.forward(_backends.require(backend, problem), problem, for_backward)
    return _or_empty(results, problem)


@torch.library.register_fake("lateops::forward", lib=_library)
def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    *flat, _, for_backward = arguments
    problem = read_flat(_named(flat))
    return _or_empty(allocate_results(problem, for_backward), problem)


@torch.library.impl(_library, "backward", "CompositeExplicitAutograd")
def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    *flat, backend, upstream, token_values, winners, wanted = arguments
    problem, wanted = read_flat(_named(flat)), Gradients(*wanted)
    _check_request(problem, wanted)
    upstream, saved = _read_saved(problem, upstream, token_values, winners)
    found = passes.backward(_backends.require(backend, problem), problem, saved, upstream, wanted)
    return _or_empty(found, problem)


def _check_request(problem: Problem, wanted: Gradients) -> None:
    pairing = problem.pairing
    shares_candidates = pairing.candidates is not None and not pairing.listed
    if problem.fold.backward is Backward.NONE or shares_candidates:
        raise ValueError("this fold and pairing have no gradients")
    if problem.per_token and problem.q.weight is not None:
        raise ValueError("per-token results have gradients only without query weights")
    pairs = zip(problem.differentiable, wanted, strict=True)
    if any(want and tensor is None for tensor, want in pairs):
        raise ValueError("wanted asks for the gradient of an argument that was not given")
    for side, want in ((problem.q, wanted.q), (problem.d, wanted.d)):
        if want and not side.codec.has_gradient:
            raise ValueError(f"{side.codec.name} tokens have no gradients")


def _read_saved(
    problem: Problem, upstream: Tensor, token_values: Any, winners: Any
) -> tuple[Tensor, Results]:
    rows, axes = problem.q.rows, problem.fold.axes
    pairs = (rows.count, problem.pairing.slots)
    per_token = (*pairs, rows.length, *axes)

    def read(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = as_reals(name, tensor, rows.like.device, dtype)
        require_shape(name, tensor, shape)
        return tensor

    shape = per_token if problem.per_token else (*pairs, *axes)
    upstream = read("upstream", upstream, shape, torch.float32)
    if problem.fold.backward is Backward.SPARSE:
        return upstream, Results(None, None, read("winners", winners, per_token, torch.int16))
    if problem.per_token:
        if problem.fold.needs_values:
            raise ValueError(f"per-token results of {problem.fold.name} have no gradients")
        return upstream, Results(None, None, None)
    token_values = read("token_values", token_values, per_token, torch.float32)
    return upstream, Results(None, token_values, None)


@torch.library.register_fake("lateops::backward", lib=_library)
def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    problem, wanted = read_flat(_named(arguments)), arguments[-1]
    inputs = zip(problem.differentiable, wanted, strict=True)
    return _or_empty(tuple(t.new_empty(t.shape) if want else None for t, want in inputs), problem)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    scores, token_values, winners = output
    *arguments, ctx.backend, ctx.for_backward = inputs
    flat = _named(arguments)
    per_token = flat["per_token"]
    ctx.outline = flat | dict.fromkeys(_TENSOR_NAMES)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(scores if per_token else token_values, winners)
    # What the user gets is never saved, so it may be edited in place.
    tensors = [flat[name] for name in _TENSOR_NAMES]
    ctx.save_for_backward(*tensors, None if per_token else token_values, winners)


def _differentiate(ctx: Any, of_scores: Any, of_token_values: Any, _: Any) -> tuple[Any, ...]:
    *tensors, token_values, winners = ctx.saved_tensors
    flat = ctx.outline | dict(zip(_TENSOR_NAMES, tensors, strict=True))
    upstream = of_token_values if flat["per_token"] else of_scores
    gradients = dict.fromkeys((*_NAMES, "backend", "for_backward"))
    if upstream is not None:
        saved = Results(None, token_values, winners)
        if not ctx.for_backward:  # a graph traced without gradients, as by torch.export
            with torch.no_grad():
                saved = Results(*torch.ops.lateops.forward(*flat.values(), ctx.backend, True))
        needs_gradient = _named(ctx.needs_input_grad)
        wanted = Gradients(*(needs_gradient[name] for name in _DIFFERENTIABLE))
        found = _call_backward(flat, ctx.backend, saved, upstream, wanted)
        gradients |= dict(zip(_DIFFERENTIABLE, found, strict=True))
    return tuple(gradients.values())


def _refuse_second_order(*_: Any) -> NoReturn:
    raise NotImplementedError('double backward of lateops needs backend="reference"')


torch.library.register_autograd(
    "lateops::forward", _differentiate, setup_context=_save, lib=_library
)
torch.library.register_autograd("lateops::backward", _refuse_second_order, lib=_library)
