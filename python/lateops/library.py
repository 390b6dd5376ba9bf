"""The torch.library ops `lateops::forward` and `lateops::backward`, with fakes and autograd.

Both take the problem as flat arguments and check it again, since anyone can call them.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from lateops import backends, passes
from lateops.arguments import as_reals, require_shape
from lateops.layouts import describe
from lateops.packed import Packed
from lateops.problem import (
    COUNTS,
    FOLDS,
    MAX,
    Gradients,
    Options,
    Problem,
    Results,
    allocate_results,
    check_contents,
)

# The first six are those that can have gradients, in the order of `Gradients`.
_PROBLEM = (
    "Tensor q, Tensor? q_weight, Tensor d, Tensor? d_weight, Tensor? mu, Tensor? sigma, "
    "Tensor? q_offsets, Tensor? q_mask, Tensor? d_offsets, Tensor? d_mask, Tensor? candidates, "
    "SymInt q_length, SymInt d_length, bool pairwise, str fold, bool per_token, bool normalize, "
    "float empty_score, float shift, float floor, float temperature, str backend"
)
_TENSORS = _PROBLEM.count("Tensor")
_ALL_GRADIENTS = ", ".join(["Tensor"] * len(Gradients._fields))

_library = torch.library.Library("lateops", "DEF")
_library.define(f"forward({_PROBLEM}, bool for_backward) -> (Tensor, Tensor, Tensor)")
_library.define(
    f"backward({_PROBLEM}, Tensor upstream, Tensor? token_values, Tensor? winners, bool[] wanted)"
    f" -> ({_ALL_GRADIENTS})"
)


def call(problem: Problem, backend: str, for_backward: bool) -> Results:
    """Results that were not asked for come back as empty tensors."""
    return Results(*torch.ops.lateops.forward.default(*flatten(problem), backend, for_backward))


def flatten(problem: Problem) -> tuple[Any, ...]:
    q, d, candidates = problem.q, problem.d, problem.candidates
    pairwise = problem.listed and candidates is None and d.values.ndim != 4
    layout = (q.offsets, q.mask, d.offsets, d.mask, candidates, q.length, d.length, pairwise)
    return *problem.tensors, *layout, *problem.options


def _unflatten(arguments: list[Any]) -> Problem:
    q, q_weight, d, d_weight, mu, sigma, *layout = arguments
    q_offsets, q_mask, d_offsets, d_mask, candidates, q_length, d_length, pairwise, *rest = layout
    options = Options(*rest)
    if options.fold not in FOLDS:
        raise ValueError(f"fold must be one of {FOLDS}, got {options.fold!r}")
    if d_weight is not None and options.fold != MAX:
        raise ValueError(f"d_weight goes with the fold {MAX!r} only, got {options.fold!r}")
    if not (mu is not None) == (sigma is not None) == (options.fold == COUNTS):
        raise ValueError(f"mu and sigma go with the fold {COUNTS!r}, and only with it")
    if q.dtype is not d.dtype:
        raise TypeError(f"q and d must have one dtype, got {q.dtype} and {d.dtype}")
    q = q if q_offsets is None else Packed(q, q_offsets, q_length)
    d = d if d_offsets is None else Packed(d, d_offsets, d_length)
    sides = (q, d, q_mask, d_mask, pairwise, candidates, q_weight, d_weight)
    return describe(options, *sides, mu=mu, sigma=sigma, autocast=False)[0]


def _or_empty(tensors: tuple[Tensor | None, ...], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if tensor is None else tensor for tensor in tensors)


@torch.library.impl(_library, "forward", "CompositeExplicitAutograd")
def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    *flat, backend, for_backward = arguments
    problem = _unflatten(flat)
    results = passes.forward(backends.require(backend, problem), problem, for_backward)
    return _or_empty(results, flat[0])


@torch.library.register_fake("lateops::forward", lib=_library)
def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    *flat, _, for_backward = arguments
    return _or_empty(allocate_results(_unflatten(flat), for_backward), flat[0])


@torch.library.impl(_library, "backward", "CompositeExplicitAutograd")
def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    *flat, backend, upstream, token_values, winners, wanted = arguments
    problem = _unflatten(flat)
    if problem.q.values.is_cpu:
        check_contents(problem)
    if any(want and t is None for want, t in zip(wanted, problem.tensors, strict=True)):
        raise ValueError("wanted asks for the gradient of an argument that was not given")
    upstream, saved = _read_saved(problem, upstream, token_values, winners)
    backend = backends.require(backend, problem)
    return _or_empty(
        passes.backward(backend, problem, saved, upstream, Gradients(*wanted)), flat[0]
    )


def _read_saved(
    problem: Problem, upstream: Tensor, token_values: Any, winners: Any
) -> tuple[Tensor, Results]:
    options, device = problem.options, problem.q.values.device
    pairs, kernels = (problem.q.size, problem.slots), () if problem.mu is None else (problem.width,)
    per_token = (*pairs, problem.q.length, *kernels)

    def read(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = as_reals(name, tensor, device, dtype)
        require_shape(name, tensor, shape)
        return tensor

    if options.per_token:
        if problem.mu is None or problem.q.weight is not None:
            raise ValueError("of the per-token results, only unweighted counts have gradients")
        return read("upstream", upstream, per_token, torch.float32), Results(None, None, None)
    upstream = read("upstream", upstream, (*pairs, *kernels), torch.float32)
    if options.fold == MAX:
        return upstream, Results(None, None, read("winners", winners, per_token, torch.int16))
    token_values = read("token_values", token_values, per_token, torch.float32)
    return upstream, Results(None, token_values, None)


@torch.library.register_fake("lateops::backward", lib=_library)
def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = zip(arguments, arguments[-1], strict=False)
    return _or_empty(
        tuple(t.new_empty(t.shape) if want else None for t, want in inputs), arguments[0]
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    scores, token_values, winners = output
    *ctx.constants, ctx.for_backward = inputs[_TENSORS:]
    ctx.per_token = Options(*ctx.constants[3:-1]).per_token
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(scores if ctx.per_token else token_values, winners)
    # What the user gets is never saved, so it may be edited in place.
    ctx.save_for_backward(*inputs[:_TENSORS], None if ctx.per_token else token_values, winners)


def _differentiate(ctx: Any, of_scores: Any, of_token_values: Any, _: Any) -> tuple[Any, ...]:
    *tensors, token_values, winners = ctx.saved_tensors
    upstream = of_token_values if ctx.per_token else of_scores
    gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if upstream is None:
        return tuple(gradients)
    if not ctx.for_backward:
        # A graph traced without gradients, as by torch.export, saved nothing.
        with torch.no_grad():
            _, token_values, winners = torch.ops.lateops.forward(*tensors, *ctx.constants, True)
    wanted = list(ctx.needs_input_grad[: len(Gradients._fields)])
    found = torch.ops.lateops.backward.default(
        *tensors, *ctx.constants, upstream, token_values, winners, wanted
    )
    gradients[: len(wanted)] = [g if want else None for g, want in zip(found, wanted, strict=True)]
    return tuple(gradients)


def _refuse_second_order(*_: Any) -> NoReturn:
    raise NotImplementedError('double backward of lateops needs backend="reference"')


torch.library.register_autograd(
    "lateops::forward", _differentiate, setup_context=_save, lib=_library
)
torch.library.register_autograd("lateops::backward", _refuse_second_order, lib=_library)
