"""The centroid scan on the CPU: csrc/cpu/search."""

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from lateops._backends import cpu
from lateops._core.problem import Side

if TYPE_CHECKING:
    from lateops.search.codes import Directions
    from lateops.search.sketches import Sketches

_SKETCHES, _REQUEST = struct.Struct("q5Q"), struct.Struct("4Q5q2Qq Qq Qq Q")


def shortlist(
    q: Side, centroids: "Directions", runs: Sequence["Sketches"], allowed: Tensor | None, size: int
) -> Tensor | None:
    """As `reference_shortlist`, in one native call."""
    values, codes = q.values, centroids.codes
    if cpu.MISSING or not values.is_cpu or sum(run.scales.shape[0] for run in runs) >> 32:
        return None
    if spare := -codes.shape[1] % 4:
        centroids = centroids._replace(codes=pad(codes, (0, spare)))
    positions = values.new_empty(q.rows.count, size, dtype=torch.int64)
    packed = pack_shortlist(q, centroids, runs, allowed, positions)
    kernels = cpu.INSTRUCTION_SETS[cpu.instruction_set]
    kernels.shortlist(*packed, cpu.THREAD_POOL, torch.get_num_threads())
    return positions


def pack_shortlist(
    q: Side,
    centroids: "Directions",
    runs: Sequence["Sketches"],
    allowed: Tensor | None,
    positions: Tensor,
) -> tuple[bytes, bytes]:
    """The structs of request.h: the request, and the runs that the module makes it point at."""
    rows, values = q.rows, q.values
    strides = values.stride()
    request = _REQUEST.pack(
        *map(_address, (values, rows.offsets, q.mask, q.weight)),
        rows.count,
        rows.length,
        strides[0],
        strides[-2],
        values.shape[-1],
        *map(_address, centroids),
        centroids.codes.shape[0],
        0,
        len(runs),
        _address(allowed),
        positions.shape[1],
        positions.data_ptr(),
    )
    each = [_SKETCHES.pack(run.scales.shape[0], *map(_address, run)) for run in runs]
    return request, b"".join(each)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
