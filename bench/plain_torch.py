"""The ops as people write them in torch: the eager, chunked and compiled peers."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize as unit


def fold(
    op: str, s: Tensor, d_mask: Tensor | None, extra: dict[str, Any], axis: int = -1
) -> Tensor:
    """Scores from similarities `[Nq, C, Lq, Ld]`, or with `axis=-2` from `[Nq, C, Ld, Lq]`."""
    hidden = None if d_mask is None else ~d_mask.unsqueeze(-3 - axis)
    if op.startswith("kernel"):
        heights = torch.exp(-0.5 * ((s.float()[..., None] - extra["mu"]) / extra["sigma"]) ** 2)
        counts = (heights if hidden is None else heights * ~hidden[..., None]).sum(axis - 1)
        return counts if op == "kernel_counts" else counts.clamp(min=1e-10).log().sum(-2)
    if hidden is not None:
        s = (
            s.masked_fill(hidden, -torch.inf)
            if s.requires_grad or torch.compiler.is_compiling()
            else s.masked_fill_(hidden, -torch.inf)
        )
    if op == "smooth_maxsim":
        return 0.1 * (s.float() / 0.1).logsumexp(axis).sum(-1)
    if op == "maxsim":
        # The backward pass of max is the faster one, and the forward pass of amax.
        return (s.max(axis).values if s.requires_grad else s.amax(axis)).sum(
            -1, dtype=torch.float32
        )
    best, index = s.max(axis)
    signs = extra["d_sign"].expand(len(s), -1, -1).gather(-1, index)
    return (best * signs * extra["q_sign"][:, None]).sum(-1)


def _prepared(op: str, tokens: Tensor, extra: dict[str, Any]) -> Tensor:
    return unit(tokens, dim=-1) if op.startswith("kernel") or extra.get("normalize") else tokens


def eager(op: str, q: Tensor, d: Tensor, d_mask: Tensor | None, extra: dict[str, Any]) -> Tensor:
    pattern = "nid,ncjd->ncij" if d.ndim == 4 else "nid,cjd->ncij"
    s = torch.einsum(pattern, _prepared(op, q, extra), _prepared(op, d, extra))
    return fold(op, s, d_mask, extra)


def _chunks(
    op: str,
    q: Tensor,
    d: Tensor,
    d_mask: Tensor | None,
    extra: dict[str, Any],
    elements: int,
    documents_first: bool,
) -> Iterator[Tensor]:
    """One matmul per chunk of about `elements` similarities, in either operand order."""
    q, grouped = _prepared(op, q, extra), d.ndim == 4
    step = max(elements // (q.shape[1] * d.shape[-2] * (d.shape[1] if grouped else len(q))), 1)
    for n, rows in enumerate(d.split(step)):
        part = slice(n * step, (n + 1) * step)
        mask, own = None if d_mask is None else d_mask[part], dict(extra)
        if op == "signed_maxsim":
            own |= {
                "d_sign": extra["d_sign"][part],
                "q_sign": extra["q_sign"][part if grouped else ...],
            }
        rows, queries = _prepared(op, rows, extra), q[part] if grouped else q
        if grouped and documents_first:
            s = (rows.flatten(1, 2) @ queries.mT).unflatten(1, rows.shape[1:3])
        elif grouped:
            s = (queries @ rows.flatten(1, 2).mT).unflatten(2, rows.shape[1:3]).transpose(1, 2)
        elif documents_first:
            s = (rows @ queries.flatten(0, 1).T).unflatten(2, q.shape[:2]).permute(2, 0, 1, 3)
        else:
            s = (queries @ rows.flatten(0, 1).T).unflatten(2, rows.shape[:2]).transpose(1, 2)
        yield fold(op, s, mask, own, -2 if documents_first else -1)


def chunked(op: str, q: Tensor, d: Tensor, *rest: Any) -> Tensor:
    parts, axis = _chunks(op, q, d, *rest), 0 if d.ndim == 4 else 1
    if q.requires_grad:
        return torch.cat(list(parts), axis)
    # Small results kept between large temporaries fragment the heap, and nothing is reused.
    first = next(parts)
    scores = first.new_empty(len(q), d.shape[-3], *first.shape[2:])
    places = scores.split(first.shape[axis], axis)
    for place, part in zip(places, chain([first], parts), strict=True):
        place.copy_(part)
    return scores
