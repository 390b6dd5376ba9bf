"""Search and in-batch scoring across the ranks of a torch.distributed group.

Documents are numbered rank by rank. Every rank must make the same calls, and backward passes, in
the same order. A rank may have no documents.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lateops import ops
from lateops._core.contents import check_contents
from lateops._core.folds import MAX
from lateops._core.padding import compacted, offsets_of
from lateops._input.arguments import axes_of
from lateops._input.calls import describe
from lateops._input.per_token import require_both_signs
from lateops.packed import Packed
from lateops.search import streaming
from lateops.search.corpus import Corpus
from lateops.search.selection import TopK, best_of


def _exchange(numbers: list[int], device: torch.device, group: Any) -> list[tuple[int, ...]]:
    """For each of this rank's numbers, every rank's."""
    ranks = dist.get_world_size(group)
    table = _gather(torch.tensor([numbers], device=device), [1] * ranks, group)
    return list(map(tuple, table.T.tolist()))


def _gather(rows: Tensor, counts: Any, group: Any) -> Tensor:
    """Every rank's rows, rank by rank. Collectives need equal shapes, hence the padding."""
    own = rows.new_zeros(max(*counts, 1), *rows.shape[1:])
    own[: len(rows)] = rows
    parts = [torch.empty_like(own) for _ in counts]
    dist.all_gather(parts, own, group)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


class _GatherWithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: tuple[int, ...], group: Any) -> Tensor:
        ctx.counts, ctx.group = counts, group
        return _gather(rows, counts, group)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        dtype = torch.promote_types(gradient.dtype, torch.float32)
        total = gradient.to(dtype, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total, group=ctx.group)
        return total.split(ctx.counts)[dist.get_rank(ctx.group)].to(gradient.dtype), None, None


def topk(q: ops.Tokens, d: Any, k: int, *masks: Any, group: Any = None, **options: Any) -> TopK:
    """The top k over all ranks' shards, with global ids, on every rank.

    All ranks pass the same queries. `d` is this rank's shard: a `Corpus`, whose `topk` gets the
    other arguments, or documents for `lateops.topk`.
    """
    if options.get("candidates") is not None or axes_of(d) == 4:
        raise ValueError(
            "a sharded search is over whole shards; it takes no candidates and no 4-D d"
        )
    if isinstance(d, Corpus):
        values, ids = d.topk(q, k, *masks, **options)
    else:
        values, ids = streaming.topk(q, d, k, *masks, **options)
    size = 1 if axes_of(d) == 2 else len(d)
    sizes, widths = _exchange([size, ids.shape[-1]], ids.device, group)
    ids = ids + sum(sizes[: dist.get_rank(group)])
    scores, ids = (_gather(torch.atleast_2d(x).T, widths, group).T for x in (values, ids))
    found = best_of(scores, ids, k)
    return found if values.ndim == 2 else TopK(found.values[0], found.ids[0])


def maxsim(
    q: ops.Tokens,
    d: ops.Tokens,
    q_mask: ops.Numbers | None = None,
    d_mask: ops.Numbers | None = None,
    *,
    q_sign: ops.Numbers | None = None,
    d_sign: ops.Numbers | None = None,
    group: Any = None,
    **options: Any,
) -> tuple[Tensor, int]:
    """This rank's queries against all ranks' documents, and the column of its own first document.

    With signs it is `signed_maxsim`. Only real tokens travel. A document's gradient is the sum over
    the ranks' losses, and reaches the rank that owns it.
    """
    require_both_signs(q_sign, d_sign)
    problem, _ = describe(MAX, q, d, None, d_mask, d_weight=d_sign, weight_name="sign")
    if problem.pairing.listed:
        raise ValueError("d must be this rank's batch of documents, got a 4-D tensor")
    check_contents(problem)
    own_side = compacted(problem.d)
    (rows, offsets, _, length), signs = own_side.rows, own_side.weight
    assert offsets is not None
    tables = [rows] if signs is None else [rows, signs]
    own = [len(offsets) - 1, len(rows), length, *(table.requires_grad for table in tables)]
    sizes, tokens, lengths, *trained = _exchange(own, rows.device, group)

    # A rank whose own tables need no gradient must still add to the others'.
    tables = [
        t if t.requires_grad or not any(flags) else t.requires_grad_()
        for t, flags in zip(tables, trained, strict=True)
    ]
    rows, *all_signs = (_GatherWithGradients.apply(table, tokens, group) for table in tables)
    offsets = offsets_of(_gather(offsets.diff(), sizes, group))
    documents, first = Packed(rows, offsets, max(lengths)), sum(sizes[: dist.get_rank(group)])
    if q_sign is None:
        return ops.maxsim(q, documents, q_mask, **options), first
    options |= {"q_sign": q_sign, "d_sign": all_signs[0]}
    return ops.signed_maxsim(q, documents, q_mask, **options), first
