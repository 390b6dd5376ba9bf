"""Search and in-batch scoring across the ranks of a torch.distributed group.

Every rank must make the same calls, and backward passes, in the same order. A rank may have no
documents. If one rank's arguments are wrong, all ranks raise.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lateops import ops
from lateops._core import codecs
from lateops._core.codecs import Codec
from lateops._core.collectives import gather_rows, share
from lateops._core.contents import check_rows
from lateops._core.padding import compacted, offsets_of
from lateops._core.problem import Side
from lateops._input.arguments import axes_of
from lateops._input.calls import real_dtype
from lateops._input.per_token import attach, require_both_signs
from lateops._input.sides import dim_of, read_side
from lateops.bits import Bits
from lateops.packed import Packed
from lateops.search import streaming
from lateops.search.corpus import Corpus
from lateops.search.query.selection import TopK


class _Found(NamedTuple):
    """One rank's best documents."""

    values: np.ndarray  # [Nq, width], or [width]
    ids: np.ndarray
    numbered: int | None  # how many ids the shard has numbered itself; None if it has its own


def topk(q: ops.Tokens, d: Any, k: int, *masks: Any, group: Any = None, **options: Any) -> TopK:
    """The top k over all ranks' shards, on every rank.

    Corpora that were given ids answer with those. Otherwise documents are numbered rank by rank.

    Args:
        q: The queries, the same on all ranks.
        d: This rank's shard: a `Corpus`, or documents in any layout that `lateops.topk` takes.
        k: How many documents to find for each query.
        *masks: `q_mask`, and for plain documents `d_mask`.
        group: The process group, by default the world.
        **options: For the shard's `Corpus.topk`, or for `lateops.topk`.

    Returns:
        `(values, ids)`, both `[Nq, min(k, Nd)]`: best first, and equal scores rank by rank.

    Example:
        >>> values, ids = lateops.distributed.topk(q, lateops.Corpus(shard), 10)  # doctest: +SKIP
    """
    devices = []

    def search_shard() -> _Found:
        if options.get("candidates") is not None or axes_of(d) == 4:
            raise ValueError("a sharded search takes whole shards: no candidates and no 4-D d")
        if isinstance(d, Corpus):
            (values, ids), numbered = d.topk(q, k, *masks, **options), d._default_id_span
        else:
            values, ids = streaming.topk(q, d, k, *masks, **options)
            numbered = 1 if axes_of(d) == 2 else len(d)
        devices.append(values.device)
        on_host = ids.cpu().numpy() if isinstance(ids, Tensor) else ids
        return _Found(values.cpu().numpy(), on_host, numbered)

    shards = share(search_shard, group)
    if len({shard.values.shape[:-1] for shard in shards}) > 1:
        raise ValueError("all ranks must pass the same queries, but their numbers differ")
    values = torch.from_numpy(np.concatenate([shard.values for shard in shards], -1))
    values, order = values.sort(descending=True, stable=True)
    ids = np.take_along_axis(_global_ids(shards), order[..., :k].numpy(), -1)
    found: Any = torch.from_numpy(ids).to(devices[0]) if ids.dtype.kind == "i" else ids
    return TopK(values[..., :k].contiguous().to(devices[0]), found)


def _global_ids(shards: list[_Found]) -> np.ndarray:
    firsts = np.cumsum([0, *(shard.numbered or 0 for shard in shards)])
    with_hits = [
        (shard, first) for shard, first in zip(shards, firsts, strict=False) if shard.ids.shape[-1]
    ]
    if len({(shard.numbered is None, shard.ids.dtype.kind == "i") for shard, _ in with_hits}) > 1:
        raise ValueError("the shards' ids must be all integers, all strings, or all left out")
    parts = [s.ids if s.numbered is None else s.ids + first for s, first in with_hits]
    return np.concatenate(parts or [shards[0].ids], -1)


class _Batch(NamedTuple):
    """What the other ranks must know of one rank's documents before any of them travel."""

    lengths: np.ndarray
    dim: int  # 0 if nothing tells it
    codec: str
    device_type: str
    has_signs: bool
    trains_rows: bool
    trains_signs: bool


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
    """This rank's queries against all ranks' documents, for in-batch negatives.

    Only real tokens travel. A document's gradient is the sum over all ranks' losses, and reaches
    the rank that owns it. The ranks' dtypes may differ, and are promoted.

    Args:
        q: This rank's queries, in any layout that `lateops.maxsim` takes.
        d: This rank's documents, `[N, Ld, D]` or ragged. N and Ld may differ between ranks.
        q_mask: Non-zero for a real query token.
        d_mask: Non-zero for a real document token.
        q_sign: With `d_sign`, it makes the score `signed_maxsim`.
        d_sign: The documents' signs.
        group: The process group, by default the world.
        **options: For `lateops.maxsim`, such as `normalize`.

    Returns:
        Scores `[Nq, all ranks' N]`, and the column of this rank's first document.

    Example:
        >>> scores, first = lateops.distributed.maxsim(q, d)  # doctest: +SKIP
        >>> loss = cross_entropy(scores, first + torch.arange(len(q)))  # doctest: +SKIP
    """
    own: list[Side] = []

    def read_own() -> _Batch:
        require_both_signs(q_sign, d_sign)
        side, single = read_side("d", d)
        check_rows("d", side.rows)
        side = attach("d", side, single, d_mask, d_sign, "sign", real_dtype(side.codec))
        own.append(side := compacted(side))
        assert side.rows.offsets is not None
        return _Batch(
            lengths=side.rows.offsets.diff().cpu().numpy(),
            dim=dim_of(side),
            codec=side.codec.name,
            device_type=side.values.device.type,
            has_signs=d_sign is not None,
            trains_rows=side.values.requires_grad,
            trains_signs=side.weight is not None and side.weight.requires_grad,
        )

    batches = share(read_own, group)
    documents, signs = _gathered(own[0], batches, group)
    first = sum(len(batch.lengths) for batch in batches[: dist.get_rank(group)])
    if q_sign is None:
        return ops.maxsim(q, documents, q_mask, **options), first
    return ops.signed_maxsim(q, documents, q_mask, q_sign=q_sign, d_sign=signs, **options), first


def _gathered(own: Side, batches: list[_Batch], group: Any) -> tuple[ops.Tokens, Any]:
    """All ranks' documents, and their signs or None."""
    dims = sorted({batch.dim for batch in batches} - {0})
    if len(dims) > 1:
        raise ValueError(f"all ranks' documents must have one D, got {dims}")
    if len({batch.has_signs for batch in batches}) > 1:
        raise ValueError("either all ranks pass signs, or none does")
    lengths = np.concatenate([batch.lengths for batch in batches])
    if not dims:
        return [[]] * len(lengths), None if own.weight is None else own.weight

    # A rank without tokens has no say in their dtype or device.
    voters = [b for b in batches if b.lengths.any()] or [b for b in batches if b.dim]
    codec = reduce(_promoted, (codecs.CODECS[batch.codec] for batch in voters))
    kinds = sorted({batch.device_type for batch in voters})
    if len(kinds) > 1:
        raise ValueError(f"all ranks' documents must be on one kind of device, got {kinds}")
    device = own.values.device if own.values.device.type == kinds[0] else torch.device(kinds[0])

    columns = dims[0] // codec.dim(1)
    if not own.values.numel():
        rows = own.values.reshape(0, columns).to(device, codec.dtype)
    elif own.codec is codec:
        rows = own.values
    else:
        rows = own.codec.decode(own.values, own.tables, dims[0], codec.dtype)
    tables = {rows: any(batch.trains_rows for batch in batches) and codec.has_gradient}
    if own.weight is not None:
        tables[own.weight.to(device, real_dtype(codec))] = any(b.trains_signs for b in batches)
    tokens = [int(batch.lengths.sum()) for batch in batches]
    rows, *signs = gather_rows(list(tables), list(tables.values()), tokens, group)
    packed = Packed(rows, offsets_of(torch.from_numpy(lengths)), int(lengths.max(initial=0)))
    return Bits(packed) if codec.bits == 1 else packed, signs[0] if signs else None


def _promoted(one: Codec, other: Codec) -> Codec:
    return one if one is other else codecs.product_of(one, other, False)
