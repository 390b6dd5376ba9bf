"""Parts of a side's documents: by range, by position, and on another device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lateops._core.codecs import NO_TABLES, CodecTables
from lateops._core.padding import offsets_of
from lateops._core.problem import Side
from lateops._core.rows import PackedRows

CHUNK_SCORES, GPU_CHUNK_SCORES = 1 << 20, 1 << 26


def chunks(documents: int, q: Side) -> Iterator[tuple[int, int]]:
    """Ranges that cover the documents. There is always one, so that results get their shape."""
    scores = GPU_CHUNK_SCORES if q.values.is_cuda else CHUNK_SCORES
    step = max(scores // max(q.rows.count, 1), 1)
    for begin in range(0, max(documents, 1), step):
        yield begin, min(begin + step, documents)


def even_ranges(lengths: np.ndarray, tokens: int) -> Iterator[tuple[int, int]]:
    """Ranges of documents that have at most `tokens` when padded to their own longest.

    A longer document is a range by itself, and there is always one range.
    """
    begin = 0
    while True:
        most = tokens // max(int(lengths[begin : begin + 1].sum()), 1)
        longest = np.maximum.accumulate(lengths[begin : begin + most])
        fitting = int(np.count_nonzero(longest * np.arange(1, len(longest) + 1) <= tokens))
        end = min(begin + max(fitting, 1), len(lengths))
        yield begin, end
        if (begin := end) == len(lengths):
            return


def sent(array: np.ndarray, device: torch.device) -> Tensor:
    """The array on that device, without a wait for a GPU."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def on_device(side: Side, device: torch.device) -> Side:
    """For a side that is in one tensor, and has no codec's tables."""
    moved = {n: t.to(device) for n, t in side.rows._asdict().items() if isinstance(t, Tensor)}
    mask, weight = (None if t is None else t.to(device) for t in (side.mask, side.weight))
    return Side(side.rows._replace(**moved), side.codec, mask, weight)  # type: ignore[arg-type]


def tokens_in(offsets: Tensor, documents: Tensor) -> tuple[Tensor | slice, Tensor]:
    """An index of the tokens of ascending, distinct documents, and their offsets within it."""
    starts = offsets[documents]
    lengths = offsets[documents + 1] - starts
    own = offsets_of(lengths)
    shifts = starts - own[:-1]
    if len(shifts) and shifts[0] == shifts[-1]:  # no token lies between them
        return slice(int(starts[0]), int(starts[0] + own[-1])), own
    tokens = shifts.repeat_interleave(lengths)
    return tokens + torch.arange(len(tokens), device=tokens.device), own


def gathered(d: Side, positions: Tensor, device: torch.device) -> tuple[Side, Tensor]:
    """Just those documents of a packed side, on that device, and their positions there.

    Position -1 stays. The new side's length is that of its own longest document.
    """
    assert d.rows.offsets is not None
    kept = positions[positions >= 0].unique()
    renumbered = torch.searchsorted(kept, positions.contiguous()).where(positions >= 0, -1)
    tokens, offsets = tokens_in(d.rows.offsets, kept.to(d.values.device))
    length = int(offsets.diff().max()) if len(kept) else 0
    rows = PackedRows(d.values[tokens].to(device), offsets.to(device), len(kept), length)
    weight, tables = None if d.weight is None else d.weight[tokens].to(device), d.tables
    if tables is not NO_TABLES:
        tables = CodecTables(*(t if t is None else t.to(device) for t in tables.of_tokens(tokens)))
    return Side(rows, d.codec, None, weight, tables), renumbered
