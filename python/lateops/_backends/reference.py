"""Every op in plain torch, for any dtype and device: the last fallback.

It stores similarities, a chunk of pairs at a time, and autograd differentiates it to any order.
The folds' own formulas are in `_core/folds.py`.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lateops._core.codecs import FLOAT32, FLOAT64, Codec
from lateops._core.limits import NORM_FLOOR
from lateops._core.parts import document_ids, picked
from lateops._core.problem import Problem, Results, Side
from lateops._core.rows import TableRows, with_values
from lateops._core.tracing import is_plain_eager

CHUNK_ELEMENTS = 1 << 24
WIDENED = Codec("widened", torch.float64, 64)  # rounded to the product, and in the working dtype


class Items(NamedTuple):
    """Padded queries or documents. Rows and weights that are not real hold zeros."""

    rows: Tensor  # [..., L, D]
    real: Tensor  # [..., L]
    weight: Tensor  # [..., L]
    tokens: Tensor  # [..., L]: each one's number within its side
    valid: Tensor  # [...]: the id and offsets were in range


def _numbers(problem: Problem, side: Side, dtype: torch.dtype) -> Tensor:
    loaded_as = FLOAT32 if problem.product.is_integer else problem.product
    return side.codec.decode(side.values, side.tables, problem.dim, loaded_as.dtype).to(dtype)


def _ready(problem: Problem, side: Side, dtype: torch.dtype) -> Side:
    """Rows with gradients are widened before they are gathered, so that those add up in `dtype`."""
    rows = side.rows
    parts = rows.trainable if isinstance(rows, TableRows) else [rows.values]
    trains = torch.is_grad_enabled() and any([part.requires_grad for part in parts])
    side = side.joined() if trains or not is_plain_eager() else side
    if not trains:
        return side
    rows = with_values(side.rows, _numbers(problem, side, dtype))
    return Side(rows, WIDENED, side.mask, side.weight)


def gather(problem: Problem, side: Side, ids: Tensor, dtype: torch.dtype) -> Items:
    """The items `ids`, of any shape, rounded to the problem's product and held in `dtype`."""
    part, tokens = picked(side, ids.flatten())
    real = part.mask
    assert real is not None
    rows = part.values if side.codec is WIDENED else _numbers(problem, part, dtype)
    rows = rows.where(real[..., None], 0)
    weight = real.to(dtype) if part.weight is None else part.weight.where(real, 0)
    per_token = [rows, real, weight, tokens.numbers]
    if not side.rows.length:  # reductions need one position
        per_token = [pad(rows, (0, 0, 0, 1)), *(pad(t, (0, 1)) for t in per_token[1:])]
    return Items(*(t.reshape(*ids.shape, *t.shape[1:]) for t in (*per_token, tokens.valid)))


def _norms(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows, of which those below the floor pass no gradient, and what to divide them by."""
    is_short = rows.detach().norm(dim=-1, keepdim=True) < NORM_FLOOR
    rows = torch.where(is_short, rows.detach(), rows)
    return rows, rows.norm(dim=-1).clamp(min=NORM_FLOOR)


def similarities(q: Items, d: Items, normalize: bool) -> Tensor:
    """`[Nq, C, Lq, Ld]`, for queries `[Nq, Lq]` and documents `[Nq or 1, C, Ld]`."""
    if not normalize:
        return torch.einsum("nid,ncjd->ncij", q.rows, d.rows)
    (q_rows, q_norms), (d_rows, d_norms) = _norms(q.rows), _norms(d.rows)
    s = torch.einsum("nid,ncjd->ncij", q_rows, d_rows)
    return s / q_norms[:, None, :, None] / d_norms[:, :, None, :]


def score(problem: Problem, q: Items, d: Items) -> Results:
    """Scores and token values end with an axis of the fold's width."""
    fold, s = problem.fold, similarities(q, d, problem.normalize)
    empty = ~d.real.any(-1)[:, :, None]
    counted = q.real[:, None, :] & ~empty
    # An empty document's zeros count as real here, so that no gradient meets an infinity.
    real = (d.real | empty)[:, :, None, :]
    values, winners = fold.values(s, real, d.weight[:, :, None, :], q.tokens)
    values = values.where(counted[..., None], 0)
    if fold.sigma is not None:
        values = values.where(fold.sigma > 0, torch.nan)

    is_real = q.real[:, None, :, None]
    terms = fold.term(values.where(is_real, 1)).where(is_real, 0)
    scores = (q.weight[:, None, :, None] * terms).sum(2)
    if not fold.scores_empty_documents:
        scores = scores.masked_fill(empty, problem.empty_score)
    invalid = ~(q.valid[:, None] & d.valid)[..., None]
    return Results(
        scores.masked_fill(invalid, torch.nan),
        values.masked_fill(invalid[..., None], torch.nan),
        None if winners is None else winners.where(counted, -1),
    )


def evaluate(problem: Problem) -> Results:
    like = problem.q.values
    result_dtype = dtype = torch.float64 if problem.product is FLOAT64 else torch.float32
    if problem.fold.needs_exact_products and (like.is_cpu or like.is_cuda):
        dtype = torch.float64  # out of reach of TF32, which would wreck the exact-match kernel
    queries, ids = torch.arange(problem.q.rows.count, device=like.device), document_ids(problem)
    q, d = _ready(problem, problem.q, dtype), _ready(problem, problem.d, dtype)
    problem = problem._replace(q=q, d=d)

    kind = like.device.type
    can_cast = kind != "meta" and torch.is_autocast_enabled(kind)
    with torch.autocast(kind, enabled=False) if can_cast else contextlib.nullcontext():
        bands = []
        for query_ids, chunks in _chunks(problem, queries, ids):
            band = gather(problem, problem.q, query_ids, dtype)
            found = (score(problem, band, gather(problem, problem.d, c, dtype)) for c in chunks)
            bands.append(_concatenate([_asked_for(problem, r, result_dtype) for r in found], 1))
    return _concatenate(bands, 0)


def _chunks(
    problem: Problem, queries: Tensor, ids: Tensor
) -> list[tuple[Tensor, Sequence[Tensor]]]:
    """Bands of queries, each with the chunks of its documents' ids."""
    if torch.compiler.is_compiling():  # a loop would fix the sizes that it ran over
        return [(queries, [ids])]
    per_token = problem.q.rows.length * problem.fold.width + problem.dim
    slot_step = max(CHUNK_ELEMENTS // max(problem.d.rows.length * per_token, 1), 1)
    query_step = max(slot_step // max(problem.pairing.slots, 1), 1)
    return [
        (band, (ids[band] if problem.pairing.listed else ids).split(slot_step, dim=1))
        for band in queries.split(query_step)
    ]


def _asked_for(problem: Problem, results: Results, dtype: torch.dtype) -> Results:
    k = slice(None) if problem.fold.axes else 0
    if not problem.per_token:
        return Results(results.scores[..., k].to(dtype), None, None)
    length = problem.q.rows.length
    winners = None if results.winners is None else results.winners[:, :, :length]
    return Results(None, results.token_values[:, :, :length, k].to(dtype), winners)


def _concatenate(parts: list[Results], dim: int) -> Results:
    fields = zip(*parts, strict=True)
    return Results(*(None if field[0] is None else torch.cat(field, dim) for field in fields))
