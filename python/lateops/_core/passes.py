"""The parts of the forward and backward passes that all fused backends share."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from lateops._core.contents import check_contents
from lateops._core.folds import Backward
from lateops._core.padding import padded, real_tokens, unpadded
from lateops._core.parts import converted, document_ids, meeting, sliced
from lateops._core.problem import Gradients, Pairing, Problem, Results, Side, allocate_results
from lateops._core.rows import PackedRows

PIECE_ELEMENTS = 1 << 19  # of documents that a backend cannot read where they lie; more on a GPU

# Repeats a forward pass, given other addresses of q, d, q_mask, d_mask and the scores.
Launch = Callable[[list[int]], None]


class Backend(Protocol):
    CHECKS_CONTENTS: bool  # whether its passes raise the errors of contents.py themselves

    def reads(self, side: Side, problem: Problem) -> bool:
        """Whether the kernels read that side where it lies. If not, they get a converted copy."""

    def forward(self, problem: Problem, results: Results) -> None:
        """Fills the results that are not None."""

    def launcher(self, problem: Problem, results: Results) -> Launch | None:
        """For a forward pass that has just run, and has no other tensors. It may decline."""

    def backward(
        self, problem: Problem, saved: Results, upstream: Tensor, wanted: Gradients
    ) -> Gradients:
        """`upstream` is as in fields.py. For a dense fold it already includes the query weights."""


def forward(backend: Backend, problem: Problem, for_backward: bool) -> Results:
    has_pairs = problem.pairing.slots and problem.q.rows.count
    if not (backend.CHECKS_CONTENTS and has_pairs) and problem.q.values.is_cpu:
        check_contents(problem)
    results = allocate_results(problem, for_backward)
    if not has_pairs:
        return results
    if not backend.reads(problem.q, problem):
        problem = problem._replace(q=converted(problem.q, problem))
    if backend.reads(problem.d, problem):
        backend.forward(problem, results)
    else:
        _forward_in_pieces(backend, problem, results, for_backward)
    return results


def _forward_in_pieces(
    backend: Backend, problem: Problem, results: Results, for_backward: bool
) -> None:
    """Converts a few documents at a time, so that there is never a copy of them all."""
    pairing, queries = problem.pairing, problem.q.rows.count
    elements = PIECE_ELEMENTS if problem.q.values.is_cpu else 64 * PIECE_ELEMENTS
    documents = max(elements // max(problem.d.rows.length * problem.dim, 1), 1)
    query_step = max(documents // pairing.slots, 1) if pairing.listed else queries
    takes_ranges = not pairing.listed and pairing.candidates is None
    takes_ranges = takes_ranges and not isinstance(problem.d.rows, PackedRows)
    ids = document_ids(problem)
    if backend.CHECKS_CONTENTS:  # it will not see the ids and offsets as they were given
        check_contents(problem)
    for first in range(0, queries, query_step):
        band = slice(first, min(first + query_step, queries))
        for begin in range(0, pairing.slots, documents):
            slots = slice(begin, min(begin + documents, pairing.slots))
            piece = problem._replace(q=sliced(problem.q, band.start, band.stop))
            if takes_ranges:
                d = sliced(problem.d, begin, slots.stop)
                piece = piece._replace(d=d, pairing=Pairing(False, d.rows.count))
            else:
                piece = meeting(piece, ids[band, slots])
            found = allocate_results(piece, for_backward)
            backend.forward(piece._replace(d=converted(piece.d, piece)), found)
            for whole, part in zip(results, found, strict=True):
                if whole is not None:
                    whole[band, slots] = part


def backward(
    backend: Backend, problem: Problem, saved: Results, upstream: Tensor, wanted: Gradients
) -> Gradients:
    """The wanted gradients, given that of the scores, or of the token values if `per_token`."""
    if not backend.CHECKS_CONTENTS and upstream.is_cpu:
        check_contents(problem)
    upstream, weight_gradient = upstream.contiguous(), None
    if problem.fold.backward is Backward.DENSE and not problem.per_token:
        if wanted.q_weight:
            weight_gradient = _weight_gradient(problem, saved.token_values, upstream)
        upstream = _token_value_gradient(problem, saved.token_values, upstream)
        wanted = wanted._replace(q_weight=False)

    q, d = problem.q, problem.d
    has_pairs = problem.pairing.slots and q.rows.count and q.rows.length and d.rows.length
    if not (has_pairs and q.values.numel() and d.values.numel() and any(wanted)):
        inputs = zip(problem.differentiable, wanted, strict=True)
        gradients = Gradients(*(t.new_zeros(t.shape) if want else None for t, want in inputs))
    elif backend.reads(q, problem) and backend.reads(d, problem):
        gradients = backend.backward(problem, saved, upstream, wanted)
    else:
        gradients = _backward_converted(backend, problem, saved, upstream, wanted)
    return gradients if weight_gradient is None else gradients._replace(q_weight=weight_gradient)


def _backward_converted(
    backend: Backend, problem: Problem, saved: Results, upstream: Tensor, wanted: Gradients
) -> Gradients:
    inputs, candidates = problem.differentiable, problem.pairing.candidates
    picks_few = candidates is not None and candidates.numel() < problem.d.rows.count
    if picks_few and not (wanted.d or wanted.d_weight):
        problem = meeting(problem, document_ids(problem))
    q, d = (
        s if backend.reads(s, problem) else converted(s, problem) for s in (problem.q, problem.d)
    )
    found = backend.backward(problem._replace(q=q, d=d), saved, upstream, wanted)
    pairs = zip(found, inputs, strict=True)
    return Gradients(*(None if gradient is None else gradient.to(t.dtype) for gradient, t in pairs))


# A dense fold's score is sum_i w_i term(value_i). Its backends start from the values' gradient.


def _token_value_gradient(problem: Problem, values: Tensor, upstream: Tensor) -> Tensor:
    q, gradient = problem.q, problem.fold.through_term(values, upstream[:, :, None])
    if q.weight is None:
        return gradient
    weight = padded(q.rows, q.weight)
    return gradient * weight.view(len(weight), 1, q.rows.length, *[1] * len(problem.fold.axes))


def _weight_gradient(problem: Problem, values: Tensor, upstream: Tensor) -> Tensor:
    products = problem.fold.term(values) * upstream[:, :, None]
    total = products.sum((1, *range(3, products.ndim)))
    return unpadded(problem.q.rows, total.where(real_tokens(problem.q), 0))
