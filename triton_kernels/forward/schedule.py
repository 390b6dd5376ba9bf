"""Which tile of which document a program takes at each step of its one loop.

A program looks at all its documents before the loop, and keeps what it learns in one lane of a warp
for each. A step finds its document there without waiting for memory, so the copies for the next
document start while this one is still being multiplied.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lateops.triton_kernels.addressing import are_real, document_id, locate
from lateops.triton_kernels.arguments import Pairing, SideArguments

DOCUMENTS = tl.constexpr(32)  # for one program, at most
MASK_SCAN = tl.constexpr(128)


class Schedule(NamedTuple):
    """An entry for each document. Even an empty one takes a step, which gives its results."""

    first_step: Any
    end_step: Any
    start: Any  # of its rows
    token: Any
    first: Any  # the first real position
    end: Any  # one past the last
    holes_end: Any  # that again if any position between them is masked, and otherwise 0
    valid: Any


class Step(NamedTuple):
    """One document's entries, and the tile of it that begins at position `at`."""

    document: Any  # counted within the program
    start: Any
    token: Any
    first: Any
    end: Any
    holes_end: Any
    valid: Any
    at: Any
    mask: Any  # the tile's bytes of it, which are only read where there are holes


@triton.jit
def _real_extents(d: SideArguments, token: tl.tensor, length: tl.tensor) -> tl.tuple:
    firsts = tl.zeros([DOCUMENTS, 32], tl.int32) + length[:, None]
    ends, counts = tl.zeros_like(firsts), tl.zeros_like(firsts)
    for at in range(0, tl.max(length, 0), MASK_SCAN):
        for part in tl.static_range(0, MASK_SCAN, 32):
            positions = at + part + tl.arange(0, 32)[None, :]
            real = are_real(d, token[:, None], positions, positions < length[:, None])
            firsts = tl.where(real, tl.minimum(firsts, positions), firsts)
            ends = tl.where(real, positions + 1, ends)
            counts += real.to(tl.int32)
    end = spread(tl.max(ends, 1))
    first = tl.minimum(spread(tl.min(firsts, 1)), end)
    return first, end, tl.where(spread(tl.sum(counts, 1)) < end - first, end, 0)


@triton.jit
def spread(x: tl.tensor) -> tl.tensor:
    """The same vector, in the threads that suit its next use and not those that computed it.

    Triton would otherwise keep a reduction's layout, and a step would search across warps.
    """
    return tl.gather(x, tl.arange(0, x.shape[0]), 0)


@triton.jit
def make_schedule(
    d: SideArguments,
    pairing: Pairing,
    query: tl.tensor,
    first_slot: tl.tensor,
    end_slot: tl.tensor,
    CONST: tl.constexpr,
) -> Schedule:
    slots = first_slot + tl.arange(0, DOCUMENTS)
    start, token, length, valid = locate(d, document_id(pairing, query, slots, slots < end_slot))
    if d.mask is None:
        first, end, holes_end = tl.zeros_like(length), length, tl.zeros_like(length)
    else:
        first, end, holes_end = _real_extents(d, token, length)
    steps = tl.where(slots < end_slot, tl.maximum(tl.cdiv(end - first, CONST.columns), 1), 0)
    end_step = tl.cumsum(steps, 0)
    return Schedule(end_step - steps, end_step, start, token, first, end, holes_end, valid)


@triton.jit
def _entry(entries: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """A warp sums 32-bit integers in one instruction."""
    found = tl.sum(tl.where(chosen, entries.to(tl.int32), 0), 0)
    if entries.dtype == tl.int64:
        high = tl.sum(tl.where(chosen, (entries >> 32).to(tl.int32), 0), 0)
        found = high.to(tl.int64) << 32 | found.to(tl.uint32).to(tl.int64)
    return found


@triton.jit
def step_of(d: SideArguments, schedule: Schedule, number: tl.tensor, CONST: tl.constexpr) -> Step:
    """Past the last step it gives an empty document."""
    chosen = (schedule.first_step <= number) & (number < schedule.end_step)
    token, end = _entry(schedule.token, chosen), _entry(schedule.end, chosen)
    at = _entry(schedule.first + (number - schedule.first_step) * CONST.columns, chosen)
    if d.mask is None:
        first, holes_end, mask = 0, 0, 1
    else:
        first, holes_end = _entry(schedule.first, chosen), _entry(schedule.holes_end, chosen)
        positions = at + tl.arange(0, CONST.columns)
        mask = tl.load(d.mask + token + positions, positions < holes_end, 1)
    return Step(
        document=_entry(tl.arange(0, DOCUMENTS), chosen),
        start=_entry(schedule.start, chosen),
        token=token,
        first=first,
        end=end,
        holes_end=holes_end,
        valid=_entry(schedule.valid, chosen) != 0,
        at=at,
        mask=mask,
    )
