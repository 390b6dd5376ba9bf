"""The facts of a problem that decide which kernel is compiled for it. No length is among them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lateops._core.codecs import FLOAT32, Codec
from lateops._core.problem import Problem, Results, Side

NARROW_ROWS, CROWDED_ROWS = 32, 128
VECTOR_BYTES = 16


class Strides(NamedTuple):
    group: int
    item: int
    row: int


class SideVariant(NamedTuple):
    codec: Codec
    columns: int  # stored, in a row
    alignment: int  # in stored columns, of the strides and a row's length; 16 bytes at most
    aligned: bool  # every row starts at a multiple of 16 bytes
    copy_bytes: int  # of the widest copy that Triton can prove aligned
    packed: bool
    grouped: bool  # 4-D, with first two axes that cannot be merged
    masked: bool
    weighted: bool
    scaled: bool
    has_centroids: bool


class Variant(NamedTuple):
    q: SideVariant
    d: SideVariant
    product: Codec
    allows_tf32: bool
    dim: int
    fold: str
    width: int
    normalize: bool
    listed: bool
    has_candidates: bool
    narrow: bool  # at most NARROW_ROWS query tokens meet each document, so memory is the limit
    crowded: bool  # more than CROWDED_ROWS do, so the tensor cores are
    has_scores: bool
    has_token_values: bool
    has_winners: bool
    # Triton specialises on which tensors start at a multiple of 16 bytes.
    off_boundary: tuple[bool, ...]


def strides_of(values: Tensor) -> Strides:
    """An axis of one element may have any stride, so it gets 0."""
    steps = zip(values.shape[:-1], values.stride(), strict=False)
    *_, group, item, row = 0, 0, *[stride if count > 1 else 0 for count, stride in steps]
    is_one_item_a_group = values.ndim == 4 and values.shape[1] == 1
    return Strides(group, group if is_one_item_a_group else item, row)


def on_boundary(tensor: Tensor) -> Tensor:
    """Triton would compile other kernels for a tensor that starts elsewhere."""
    return tensor.clone() if tensor.data_ptr() % VECTOR_BYTES else tensor


def _side_variant(side: Side) -> SideVariant:
    values, strides = side.values, strides_of(side.values)
    alignment = math.gcd(values.shape[-1], *strides, VECTOR_BYTES // values.itemsize)
    has_groups = values.ndim == 4 and values.shape[0] > 1
    return SideVariant(
        codec=side.codec,
        columns=values.shape[-1],
        alignment=alignment,
        aligned=math.gcd(alignment * values.itemsize, values.data_ptr()) == VECTOR_BYTES,
        copy_bytes=values.itemsize * (1 if values.data_ptr() % VECTOR_BYTES else alignment),
        packed=side.rows.offsets is not None,
        grouped=has_groups and strides.group != strides.item * values.shape[1],
        masked=side.mask is not None,
        weighted=side.weight is not None,
        scaled=side.tables.scale is not None,
        has_centroids=side.tables.centroids is not None,
    )


def _tensors(side: Side) -> tuple[Tensor | None, ...]:
    return side.values, side.rows.offsets, side.mask, side.weight, *side.tables


def allows_tf32(problem: Problem) -> bool:
    return (
        problem.product is FLOAT32
        and not problem.fold.needs_exact_products
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )


def variant_of(problem: Problem, results: Results) -> Variant:
    q, d, pairing, fold = problem.q, problem.d, problem.pairing, problem.fold
    query_tokens = q.rows.length * (1 if pairing.listed else q.rows.count)
    tensors = (*_tensors(q), *_tensors(d), pairing.candidates, fold.mu, fold.sigma, fold.thresholds)
    return Variant(
        q=_side_variant(q),
        d=_side_variant(d),
        product=problem.product,
        allows_tf32=allows_tf32(problem),
        dim=problem.dim,
        fold=fold.name,
        width=fold.width,
        normalize=problem.normalize,
        listed=pairing.listed,
        has_candidates=pairing.candidates is not None,
        narrow=query_tokens <= NARROW_ROWS,
        crowded=query_tokens > CROWDED_ROWS,
        has_scores=results.scores is not None,
        has_token_values=results.token_values is not None,
        has_winners=results.winners is not None,
        off_boundary=tuple(t is not None and t.data_ptr() % VECTOR_BYTES != 0 for t in tensors),
    )
