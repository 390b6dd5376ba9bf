"""What a corpus holds, and how documents become that."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lateops._core.contents import check_rows
from lateops._core.padding import compacted, offsets_of
from lateops._core.parts import sliced
from lateops._core.problem import Side
from lateops._input.per_token import attach
from lateops._input.sides import is_one_batch, read_side
from lateops.search import codes
from lateops.search.sides import chunks

PRECISIONS = ("exact", "int8", "binary")
BUILD_TOKENS = 1 << 16  # at a time, which bounds the temporaries


class Tables(NamedTuple):
    """N documents with T real tokens in all. Only "exact" has `values` and `reach`."""

    offsets: Tensor  # [N + 1] int64
    codes: Tensor  # [T, D] int8, or [T, ceil(D / 8)] uint8 of sign bits
    scales: Tensor  # [T] float32
    signs: Tensor | None  # [T] float32
    values: Tensor | None  # [T, D], as given
    # [3, N] float32: over each document's tokens, the largest |d - d'|, |d| and |sign|.
    reach: Tensor | None

    def to(self, device: torch.device | str) -> "Tables":
        moved: list[Any] = [None if table is None else table.to(device) for table in self]
        return Tables(*moved)


def batches_of(d: Any, d_mask: Any, d_sign: Any) -> Iterable[Any]:
    """`d` if it is an iterable of batches, or else the one batch that it is."""
    if is_one_batch(d) or isinstance(d, str) or not isinstance(d, Iterable):
        return [{"d": d, "d_mask": d_mask, "d_sign": d_sign}]
    if d_mask is not None or d_sign is not None:
        raise ValueError(
            'with batches, give each as a dict {"d": ..., "d_mask": ..., "d_sign": ...}'
        )
    return d


def read_batch(batch: Any) -> Side:
    fields = dict(batch) if isinstance(batch, Mapping) else {"d": batch}
    if "d" not in fields or fields.keys() - {"d", "d_mask", "d_sign"}:
        raise ValueError(
            f'a batch must have "d", and may have "d_mask" and "d_sign", got {list(fields)}'
        )
    side, single = read_side("d", fields["d"], 3)
    check_rows("d", side.rows)
    return attach("d", side, single, fields.get("d_mask"), fields.get("d_sign"), "sign")


def encode(side: Side, precision: str, first_id: int) -> Iterator[Tables]:
    """The side's documents, in pieces."""
    for begin, end in chunks(side.rows.count, 1, max(BUILD_TOKENS // max(side.rows.length, 1), 1)):
        part = compacted(sliced(side, begin, end))
        rows, offsets, signs = part.values, part.rows.offsets, part.weight
        assert offsets is not None
        owners = torch.repeat_interleave(offsets.diff())
        finite = rows.float().isfinite().all(1) & (True if signs is None else signs.isfinite())
        if not finite.all():
            document = first_id + begin + int(owners[~finite][0])
            raise ValueError(f"d and d_sign must be finite, but document {document} has NaN or Inf")
        code, scales = (codes.to_sign_bits if precision == "binary" else codes.to_int8)(rows)
        signs = None if signs is None else signs.float()
        if precision != "exact":
            yield Tables(offsets, code, scales, signs, None, None)
            continue
        errors = codes.norms(rows - codes.decoded(code, scales, rows.shape[1]))
        sizes = torch.ones_like(scales) if signs is None else signs.abs()
        per_token = torch.stack([errors.float(), codes.norms(rows).float(), sizes])
        reach = per_token.new_zeros(3, end - begin).scatter_reduce(
            1, owners.expand(3, -1), per_token, "amax"
        )
        yield Tables(offsets, code, scales, signs, rows, reach)


def joined(pieces: list[Tables]) -> Tables:
    lengths = torch.cat([piece.offsets.diff() for piece in pieces])

    def join(name: str, axis: int = 0) -> Any:
        parts = [getattr(piece, name) for piece in pieces]
        return None if parts[0] is None else torch.cat(parts, axis)

    offsets = offsets_of(lengths)
    return Tables(
        offsets, join("codes"), join("scales"), join("signs"), join("values"), join("reach", 1)
    )
