"""Reads the documents given to a corpus: one batch, or an iterable of batches."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lateops._core.contents import check_rows
from lateops._core.problem import Side
from lateops._input.arguments import is_list
from lateops._input.per_token import attach
from lateops._input.sides import is_one_batch, read_side
from lateops.packed import Packed
from lateops.search.store.ids import read_new_ids

FIELDS = ("d", "d_mask", "d_sign", "ids")


class Batch(NamedTuple):
    side: Side  # whose D is 0 if it has no token to tell it
    ids: np.ndarray | None


def read_batches(d: Any, d_mask: Any, d_sign: Any) -> Iterator[Batch]:
    if not _is_many(d):
        return iter([_read({"d": d, "d_mask": d_mask, "d_sign": d_sign})[0]])
    if d_mask is not None or d_sign is not None:
        raise ValueError(
            'with batches, give each as a dict {"d": ..., "d_mask": ..., "d_sign": ...}'
        )
    return _read_each([d] if isinstance(d, Mapping) else d)


def _is_many(d: Any) -> bool:
    if is_list(d) and len(d) and isinstance(d[0], (Mapping, Packed)):
        return True
    return not is_one_batch(d) and isinstance(d, Iterable) and not isinstance(d, (str, bytes))


def _read_each(items: Iterable[Any]) -> Iterator[Batch]:
    """Among single documents `[]` is an empty document, as in a list. Among batches it is none."""
    blanks: list[dict[str, Any]] = []  # which wait until an item tells what they are
    kinds: set[bool] = set()
    has_blanks = False
    for fields in map(_fields_of, items):
        if not _is_blank(fields["d"]):
            batch, single = _read(fields)
            kinds.add(single)
        elif fields.get("ids") is not None:  # whose number tells
            batch = _read_blank(fields, len(read_new_ids(fields["ids"])) == 1)
        else:
            batch, has_blanks = None, True
            blanks.append(fields)
        if has_blanks and len(kinds) > 1:
            break
        if kinds:
            yield from (_read_blank(blank, True in kinds) for blank in blanks)
            blanks.clear()
        if batch is not None:
            yield batch
    if has_blanks and len(kinds) != 1:
        raise ValueError(
            "d yields [], which could be an empty document or a batch of none; yield a [0, D] "
            "tensor for the first, and a [0, L, D] tensor for the second"
        )


def _fields_of(batch: Any) -> dict[str, Any]:
    fields = dict(batch) if isinstance(batch, Mapping) else {"d": batch}
    if "d" not in fields or fields.keys() - FIELDS:
        raise ValueError(f'a batch must have "d", and may have {FIELDS[1:]}, got {list(fields)}')
    return fields


def _is_blank(d: Any) -> bool:
    if is_list(d):
        return not len(d)
    return d is None or (isinstance(d, (Tensor, np.ndarray)) and d.ndim == 1 and not len(d))


def _read_blank(fields: dict[str, Any], is_document: bool) -> Batch:
    return _read({"d": [[]] if is_document else [], "ids": fields.get("ids")})[0]


def _read(fields: dict[str, Any]) -> tuple[Batch, bool]:
    side, single = read_side("d", fields["d"], 3)
    check_rows("d", side.rows)
    side = attach("d", side, single, fields.get("d_mask"), fields.get("d_sign"), "sign")
    ids = None if fields.get("ids") is None else read_new_ids(fields["ids"])
    if ids is not None and len(ids) != side.rows.count:
        raise ValueError(f"a batch has {side.rows.count} documents, and {len(ids)} ids")
    return Batch(side, ids), single
