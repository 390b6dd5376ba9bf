"""Every op in plain torch, for any dtype and device: the oracle, and the last fallback.

It stores similarities, a chunk of pairs at a time, and autograd differentiates it to any order.
"""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

from lateops.padding import token_numbers
from lateops.problem import COUNTS, LOGSUMEXP, MAX, NORM_FLOOR, Problem, Results, Side

CHUNK_ELEMENTS = 1 << 24


class Items(NamedTuple):
    """Padded queries or documents. Rows and weights that are not real hold zeros."""

    rows: Tensor  # [..., L, D]
    real: Tensor  # [..., L]
    weight: Tensor  # [..., L]
    valid: Tensor  # [...]: the id and offsets were in range


def similarities(q: Items, d: Items, normalize: bool) -> Tensor:
    """`[Nq, C, Lq, Ld]`, for queries `[Nq, Lq]` and documents `[Nq or 1, C, Ld]`."""
    s = torch.einsum("nid,ncjd->ncij", q.rows, d.rows)
    if normalize:
        q_norm = q.rows.norm(dim=-1).clamp(min=NORM_FLOOR)
        d_norm = d.rows.norm(dim=-1).clamp(min=NORM_FLOOR)
        s = s / q_norm[:, None, :, None] / d_norm[:, :, None, :]
    return s


def score(problem: Problem, q: Items, d: Items) -> Results:
    options, winners = problem.options, None
    s = similarities(q, d, options.normalize)
    d_real = d.real[:, :, None, :]
    empty = ~d.real.any(-1)[:, :, None]
    counted = q.real[:, None, :] & ~empty
    # An empty document keeps its zeros here, so that no gradient meets an infinity.
    hidden = ~d_real & ~empty[..., None]

    # Values and terms are [Nq, C, Lq, K], with K = 1 unless the fold is the counts.
    if options.fold == MAX:
        best, winners = s.masked_fill(hidden, -torch.inf).max(-1)
        sign = torch.take_along_dim(d.weight, winners, -1)
        values = terms = (best * sign).where(counted, 0)[..., None]
        winners = winners.where(counted, -1)
    elif options.fold == LOGSUMEXP:
        scaled = (s / options.temperature).masked_fill(hidden, -torch.inf)
        values = terms = (options.temperature * scaled.logsumexp(-1)).where(counted, 0)[..., None]
    else:
        assert problem.mu is not None and problem.sigma is not None
        kernels = torch.exp(-0.5 * ((s[..., None] - problem.mu) / problem.sigma) ** 2)
        values = kernels.where(d_real[..., None] & counted[..., None, None], 0).sum(-2)
        values = values.where(problem.sigma > 0, torch.nan)
        shifted = (values + options.shift).where(q.real[:, None, :, None], 1)
        terms = shifted.clamp(min=options.floor).log()

    scores = (q.weight[:, None, :, None] * terms).sum(2)
    if options.fold != COUNTS:
        scores = scores.masked_fill(empty, options.empty_score)
    invalid = ~(q.valid[:, None] & d.valid)[..., None]
    values = values.masked_fill(invalid[..., None], torch.nan)
    return Results(scores.masked_fill(invalid, torch.nan), values, winners)


class Table:
    """A side's rows, from which items are gathered by id."""

    def __init__(self, side: Side, dtype: torch.dtype) -> None:
        rows = side.values.flatten(0, -2).to(dtype)
        weight = torch.ones_like(rows[:, 0]) if side.weight is None else side.weight.flatten()
        real = rows.new_ones(len(rows), dtype=torch.bool) if side.mask is None else side.mask
        real = real.flatten()
        # One spare row stands for padding, and one spare item for the empty document.
        pad = torch.nn.functional.pad
        self.rows = pad(rows.where(real[:, None], 0), (0, 0, 0, 1))
        self.weight, self.real = pad(weight.where(real, 0), (0, 1)), pad(real, (0, 1))
        numbers, valid = token_numbers(side)
        self.numbers = pad(numbers, (0, int(side.length == 0), 0, 1), value=len(rows))
        self.valid = pad(valid, (0, 1), value=True)

    def gather(self, ids: Tensor) -> Items:
        in_range = (ids >= -1) & (ids < len(self.valid) - 1)
        ids = ids.where(in_range, -1)
        tokens = self.numbers[ids]
        valid = self.valid[ids] & in_range
        return Items(self.rows[tokens], self.real[tokens], self.weight[tokens], valid)


def evaluate(problem: Problem) -> Results:
    values = problem.q.values
    result_dtype = dtype = torch.promote_types(values.dtype, torch.float32)
    if problem.options.fold == COUNTS and (values.is_cpu or values.is_cuda):
        dtype = torch.float64  # out of reach of TF32, which would wreck the exact-match kernel
    queries, documents = Table(problem.q, dtype), Table(problem.d, dtype)

    count, slots = problem.q.size, problem.slots
    ids = problem.candidates
    if ids is None:
        groups = count if problem.listed else 1
        ids = torch.arange(groups * slots, device=values.device).view(groups, slots)
    per_pair = max(problem.d.length * (problem.q.length * problem.width + values.shape[-1]), 1)
    slot_step = max(CHUNK_ELEMENTS // per_pair, 1)
    query_step = max(slot_step // max(slots, 1), 1)

    kind = values.device.type
    can_cast = kind != "meta" and torch.is_autocast_enabled(kind)
    with torch.autocast(kind, enabled=False) if can_cast else contextlib.nullcontext():
        bands = []
        for query_ids in torch.arange(count, device=values.device).split(query_step):
            q = queries.gather(query_ids)
            own_ids = ids[query_ids] if problem.listed else ids
            chunks = [
                _asked_for(problem, score(problem, q, documents.gather(chunk)), result_dtype)
                for chunk in own_ids.split(slot_step, dim=1)
            ]
            bands.append(_concatenate(chunks, 1))
    return _concatenate(bands, 0)


def _asked_for(problem: Problem, results: Results, dtype: torch.dtype) -> Results:
    k = 0 if problem.mu is None else slice(None)
    if not problem.options.per_token:
        return Results(results.scores[..., k].to(dtype), None, None)
    length = problem.q.length
    winners = None if results.winners is None else results.winners[:, :, :length]
    return Results(None, results.token_values[:, :, :length, k].to(dtype), winners)


def _concatenate(parts: list[Results], dim: int) -> Results:
    fields = zip(*parts, strict=True)
    return Results(*(None if field[0] is None else torch.cat(field, dim) for field in fields))
