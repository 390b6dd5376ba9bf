"""The centroid scan in Triton. It never waits for the GPU."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lateops._backends.plans import trusted
from lateops._backends.triton.variants import on_boundary
from lateops._core.parts import sliced
from lateops._core.problem import Side
from lateops.search.coding.codes import Directions
from lateops.search.coding.sketches import (
    TOP_GAIN,
    TOP_LEVEL,
    TOP_SIGN,
    Sketches,
    reference_shortlist,
)
from lateops.search.query import trials
from lateops.triton_kernels.search import sketches as kernels
from lateops.triton_kernels.search.common import LAST_PLACE

LANES = kernels.LANES.value
ELEMENTS_AT_ONCE = 1 << 25  # of the queries' tables, and of their estimates


def shortlist(
    q: Side, centroids: Directions, runs: Sequence[Sketches], allowed: Tensor | None, size: int
) -> Tensor:
    """As `reference_shortlist`."""
    kinds = frozenset((run.gains is not None, run.signs is not None) for run in runs)
    absent = [tensor is None for tensor in (allowed, q.rows.offsets, q.mask, q.weight)]
    with torch.cuda.device(q.values.get_device()):
        return trusted(
            "Triton's centroid scan",
            q.values.device,
            (kinds, q.values.shape[-1], *absent),
            _shortlist,
            reference_shortlist,
            lambda: trials.centroid_scan(q, kinds, allowed is not None),
            _agree,
        )(q, centroids, runs, allowed, size)


def passes_trial(dim: int, signed: bool, device: torch.device) -> bool:
    """For `check`."""
    arguments = trials.centroid_scan(
        trials.outline(dim, signed, device), [(signed, signed)], signed
    )
    return _agree(_shortlist(*arguments), reference_shortlist(*arguments))


def _agree(found: Tensor, expected: Tensor) -> bool:
    return float((found == expected).float().mean()) > 0.9  # near ties may swap


def _shortlist(
    q: Side, centroids: Directions, runs: Sequence[Sketches], allowed: Tensor | None, size: int
) -> Tensor:
    total, queries = sum(len(run.scales) for run in runs), q.rows.count
    per_query = max(total, len(centroids.scales) * (q.rows.length + LANES))
    step, found = max(ELEMENTS_AT_ONCE // per_query, 1), []
    for begin in range(0, queries, step):
        table, weights = _table(sliced(q, begin, min(begin + step, queries)), centroids)
        count, chunks = table.shape[:2]
        keys, first = table.new_empty(count, total, dtype=torch.int64), 0
        for run in runs:
            documents = len(run.scales)
            kernels.estimates_kernel[(count * -(-documents // kernels.DOCUMENTS.value),)](
                table,
                weights,
                run.offsets,
                run.ids,
                run.gains,
                run.signs,
                run.scales,
                None if allowed is None else allowed.view(torch.uint8),
                count,
                chunks,
                len(centroids.scales),
                documents,
                first,
                total,
                keys,
                TOP_GAIN=TOP_GAIN,
                TOP_SIGN=TOP_SIGN,
            )
            first += documents
        found.append(~keys.topk(size).values & LAST_PLACE.value)
    return found[0] if len(found) == 1 else torch.cat(found)


def _table(q: Side, centroids: Directions) -> tuple[Tensor, Tensor]:
    """The levels `[Nq, chunks, K, LANES]` and weights `[Nq, chunks, LANES]` of the queries."""
    count, chunks = len(centroids.scales), max(-(-q.rows.length // LANES), 1)
    values, codes = on_boundary(q.values.contiguous()), on_boundary(centroids.codes.contiguous())
    table = codes.new_empty(q.rows.count, chunks, count, LANES)
    weights = values.new_empty(q.rows.count, chunks, LANES)
    kernels.table_kernel[(q.rows.count * chunks * -(-count // kernels.CENTROIDS.value),)](
        values,
        q.rows.offsets,
        None if q.mask is None else q.mask.view(torch.uint8),
        q.weight,
        math.prod(q.rows.token_shape),
        q.rows.length,
        codes,
        centroids.scales,
        chunks,
        count,
        table,
        weights,
        DIM=values.shape[-1],
        TOP_LEVEL=TOP_LEVEL,
        num_stages=1,
        enable_fp_fusion=False,  # it would skip the roundings that the other backends make
    )
    return table, weights
