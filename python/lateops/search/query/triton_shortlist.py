"""The centroid scan in Triton. It never waits for the GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from lateops._backends.plans import trusted
from lateops._core.parts import picked, sliced
from lateops._core.problem import Side
from lateops.search.coding.codes import Directions, to_int8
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
    with torch.cuda.device(q.values.get_device()):
        return trusted(
            "Triton's centroid scan",
            q.values.device,
            (kinds, allowed is None),
            _shortlist,
            reference_shortlist,
            lambda: trials.centroid_scan(kinds, allowed is not None, q.values.device),
            _agree,
        )(q, centroids, runs, allowed, size)


def passes_trial(signed: bool, device: torch.device) -> bool:
    """For `check`."""
    arguments = trials.centroid_scan([(signed, signed)], signed, device)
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
    if q.rows.offsets is not None:
        q = picked(q, torch.arange(q.rows.count, device=q.values.device))[0]
    counts = q.values.isfinite().all(-1)
    counts = counts if q.mask is None else counts & q.mask
    rows = q.values.where(counts[..., None], 0)
    weights = counts if q.weight is None else q.weight.where(counts, 0)
    if spare := -q.rows.length % LANES + LANES * (not q.rows.length):
        rows, weights = pad(rows, (0, 0, 0, spare)), pad(weights, (0, spare))
    codes, scales = to_int8(rows.unflatten(1, (-1, LANES)))
    lengths = torch.linalg.vector_norm(codes := codes.float(), dim=-1)
    weights = lengths * scales / TOP_LEVEL * weights.reshape(scales.shape)
    # Codes are small integers, so the product is exact even in TF32, but autocast would round it.
    with torch.autocast(rows.device.type, enabled=False):
        products = centroids.codes.float() @ codes.mT
    products.mul_(lengths.clamp(min=1).reciprocal()[:, :, None] * TOP_LEVEL).mul_(
        centroids.scales[:, None]
    )
    return products.round_().to(torch.int8).contiguous(), weights.contiguous()
