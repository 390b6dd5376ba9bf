"""What ranks send one another. It works under any group, also one that has only NCCL."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class _Failure(NamedTuple):
    message: str


def share[Shared](make: Callable[[], Shared], group: Any) -> list[Shared]:
    """What `make` gave on each rank. If it raised on one, all raise, and none is left waiting."""
    everyone: list[Any] = [None] * dist.get_world_size(group)
    try:
        own = make()
    except Exception as error:
        dist.all_gather_object(everyone, _Failure(f"{type(error).__name__}: {error}"), group)
        raise
    dist.all_gather_object(everyone, own, group)
    for rank, other in enumerate(everyone):
        if isinstance(other, _Failure):
            raise ValueError(f"rank {rank} failed with {other.message}")
    return everyone


def carrier(device: torch.device, group: Any) -> torch.device:
    """Where tensors of that device must be to travel in the group."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return device if device.type in kinds else torch.device(kinds[0])


def gather_rows(
    tables: Sequence[Tensor], trained: Sequence[bool], counts: Sequence[int], group: Any
) -> tuple[Tensor, ...]:
    """All ranks' rows of each table, rank by rank. Rank n has `counts[n]` of them.

    `trained` says which tables need a gradient on any rank, since then every rank must add to it.
    """
    anchor = torch.empty(0, requires_grad=any(trained))
    return _Gather.apply(anchor, trained, counts, group, *tables)


def _stacked(parts: Sequence[Tensor], rows: int, dtype: torch.dtype, group: Any) -> Tensor:
    """Collectives need equal shapes, so each part is padded to that many rows."""
    like = parts[0]
    shape = (len(parts), max(rows, 1), *like.shape[1:])
    stacked = torch.zeros(shape, dtype=dtype, device=carrier(like.device, group))
    for place, part in zip(stacked, parts, strict=True):
        place[: len(part)] = part
    return stacked


def _all_gather(table: Tensor, counts: Sequence[int], group: Any) -> Tensor:
    own = _stacked([table], max(counts), table.dtype, group)
    everyone = own.new_empty(len(counts), *own.shape[1:])
    # As bytes, since no backend knows every dtype.
    dist.all_gather(list(everyone.view(torch.uint8)), own[0].view(torch.uint8), group)
    parts = [part[:count] for part, count in zip(everyone, counts, strict=True)]
    return torch.cat(parts).to(table.device)


def _reduce_scatter(gradient: Tensor, counts: Sequence[int], group: Any) -> Tensor:
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    everyone = _stacked(gradient.split(list(counts)), max(counts), dtype, group)
    own = torch.empty_like(everyone[0])
    dist.reduce_scatter(own, list(everyone), group=group)
    return own[: counts[dist.get_rank(group)]].to(gradient)


class _Gather(torch.autograd.Function):
    """One node for all tables, so that every rank's backward pass sends them in the same order."""

    @staticmethod
    def forward(
        ctx: Any,
        _: Tensor,
        trained: Sequence[bool],
        counts: Sequence[int],
        group: Any,
        *tables: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.trained, ctx.counts, ctx.group = trained, counts, group
        gathered = tuple(_all_gather(table, counts, group) for table in tables)
        ctx.mark_non_differentiable(
            *(t for t, wanted in zip(gathered, trained, strict=True) if not wanted)
        )
        return gathered

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        own = [
            _reduce_scatter(gradient, ctx.counts, ctx.group) if wanted else None
            for gradient, wanted in zip(gradients, ctx.trained, strict=True)
        ]
        return None, None, None, None, *own
