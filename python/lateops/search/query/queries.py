"""Reads the queries of a search."""

from typing import Any

import torch

from lateops._core.codecs import FLOAT32
from lateops._core.contents import check_rows
from lateops._core.problem import Side
from lateops._core.rows import with_values
from lateops._input.per_token import attach, reduced, require_both_signs
from lateops._input.sides import dim_of, read_side, with_dim
from lateops.search.coding.tables import Encoding


def read_queries(
    q: Any,
    q_mask: Any,
    q_sign: Any,
    q_weight: Any,
    reduce: str,
    encoding: Encoding,
    device: torch.device,
) -> tuple[Side, bool]:
    """The queries in a float type, and whether they were a single `[L, D]` one."""
    require_both_signs(q_sign, encoding.signed or None)
    side, single = read_side("q", q, 3)
    if not dim_of(side):
        side = with_dim(side, torch.empty(0, encoding.dim, device=device).float(), FLOAT32)
    if dim_of(side) != encoding.dim:
        raise ValueError(f"q has D = {dim_of(side)}, expected {encoding.dim} like the corpus")
    side = side.joined()
    if side.rows.offsets is not None and side.values.is_cpu:
        check_rows("q", side.rows)
    if not side.codec.has_gradient:
        rows = side.codec.decode(side.values, side.tables, encoding.dim, torch.float32)
        side = with_rows(side, rows)
    if q_mask is not None or q_sign is not None:
        side = attach("q", side, single, q_mask, q_sign, "sign")
    return reduced(weighted(side, single, q_weight), reduce), single


def weighted(q: Side, single: bool, q_weight: Any, dtype: torch.dtype = torch.float32) -> Side:
    """The queries, with `q_weight` multiplied into the weight that they have."""
    if q_weight is None:
        return q
    weight = attach("q", q, single, None, q_weight, "weight", dtype).weight
    assert weight is not None
    return q._replace(weight=weight if q.weight is None else q.weight * weight)


def with_rows(q: Side, rows: torch.Tensor) -> Side:
    """The queries with those float32 rows in place of their own."""
    return Side(with_values(q.rows, rows), FLOAT32, q.mask, q.weight)
