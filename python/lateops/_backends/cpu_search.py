"""The centroid scan on the CPU: csrc/cpu/search."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lateops._backends import cpu
from lateops._core.problem import Side

if TYPE_CHECKING:
    from lateops.search.coding.codes import Directions
    from lateops.search.coding.sketches import Sketches


def _words(names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_uint64) for name in names.split()]


# The structs of csrc/cpu/search/request.h.
class _Sketches(ctypes.Structure):
    _fields_ = _words("count offsets ids gains signs scales")


class _Request(ctypes.Structure):
    _fields_ = _words("""
        q_rows q_offsets q_mask q_weight queries q_length q_item_stride q_row_stride dim
        centroids centroid_scales centroid_count runs run_count allowed size positions
    """)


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
    """The request, and the runs that the module makes it point at."""
    rows, values = q.rows, q.values
    request = _Request(
        q_rows=values.data_ptr(),
        q_offsets=_address(rows.offsets),
        q_mask=_address(q.mask),
        q_weight=_address(q.weight),
        queries=rows.count,
        q_length=rows.length,
        q_item_stride=values.stride(0),
        q_row_stride=values.stride(-2),
        dim=values.shape[-1],
        centroids=centroids.codes.data_ptr(),
        centroid_scales=centroids.scales.data_ptr(),
        centroid_count=centroids.codes.shape[0],
        run_count=len(runs),
        allowed=_address(allowed),
        size=positions.shape[1],
        positions=positions.data_ptr(),
    )
    each = [_Sketches(run.scales.shape[0], *map(_address, run)) for run in runs]
    return bytes(request), b"".join(each)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
