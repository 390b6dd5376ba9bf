"""Checks a call's arguments, once, and describes it as a problem."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lateops._core.codecs import FLOAT32, FLOAT64, OF_DTYPE, Codec, product_of
from lateops._core.contents import check_candidates
from lateops._core.folds import Fold
from lateops._core.limits import MAX_KERNELS
from lateops._core.problem import Pairing, Problem, Side
from lateops._core.rows import PaddedRows, TableRows
from lateops._core.tracing import any_autocast, is_plain_eager
from lateops._input.arguments import as_integers, as_reals, as_tensor, require_shape
from lateops._input.kernel_defaults import default_kernels
from lateops._input.per_token import attach, is_item_by_item, reduced, unwrapped
from lateops._input.sides import dim_of, listed_count, read_side, with_dim

# An index that drops the result's axes for a single query or document, or None to keep them all.
Axes = tuple[int | slice, ...] | None


def describe(
    fold: Fold,
    q: Any,
    d: Any,
    q_mask: Any = None,
    d_mask: Any = None,
    *,
    pairwise: bool = False,
    candidates: Any = None,
    q_weight: Any = None,
    d_weight: Any = None,
    weight_name: str = "weight",
    reduce: str = "sum",
    normalize: bool = False,
    per_token: bool = False,
    empty_score: float = 0.0,
) -> tuple[Problem, Axes]:
    """Given tensors or `Packed`, it does not wait for the GPU.

    Candidates that pick from a list are renumbered, since the problem holds only those items.
    """
    queries, one_query = read_side("q", q)
    if type(queries.rows) is TableRows and dim_of(queries):
        queries = queries.joined()
    picked = None
    if candidates is not None:
        candidates = read_candidates(candidates, queries, one_query)
        if (count := listed_count(d)) is not None and is_plain_eager():
            picked, candidates, d_mask, d_weight = _picked(count, candidates, d_mask, d_weight)
    documents, one_document = read_side("d", d, 4, picked)

    dim = dim_of(queries)
    if not dim or dim_of(documents) != dim:
        queries, documents = _with_one_dim(queries, documents)
        dim = dim_of(queries)
    like, other = queries.rows.like, documents.rows.like
    if not (like.is_cpu and other.is_cpu) and other.device != like.device:
        raise ValueError(f"d is on {other.device}, expected {like.device} like q")
    product = _product(queries, documents, fold, normalize)

    if q_mask is not None or q_weight is not None:
        queries = attach(
            "q", queries, one_query, q_mask, q_weight, weight_name, real_dtype(product)
        )
    if candidates is not None and candidates.device != like.device:
        candidates = candidates.to(like.device)  # beside queries without tokens, it had no device
    if d_mask is not None or d_weight is not None:
        given = (d_mask, d_weight, weight_name, real_dtype(product), candidates)
        documents = attach("d", documents, one_document, *given)
    if reduce != "sum":
        queries = reduced(queries, reduce, real_dtype(product))
    if "mu" in fold.parameters:
        mu, sigma = read_kernels(fold.mu, fold.sigma, like, real_dtype(product))
        fold = fold.replaced(mu=mu, sigma=sigma)
    pairing = _pairing(queries, documents, pairwise, candidates)
    problem = Problem(
        queries, documents, pairing, fold, product, dim, bool(normalize), per_token, empty_score
    )

    drops_slots = pairwise or (one_document and candidates is None)
    if not one_query and not drops_slots:
        return problem, None
    return problem, (0 if one_query else slice(None), 0 if drops_slots else slice(None))


def without_axes(result: Tensor, axes: Axes) -> Tensor:
    return result if axes is None else result[axes]


def real_dtype(product: Codec) -> torch.dtype:
    """That of weights, signs and results."""
    return torch.float64 if product is FLOAT64 else torch.float32


def _with_one_dim(q: Side, d: Side) -> tuple[Side, Side]:
    if dim_of(q) and dim_of(d):
        raise ValueError(f"d has D = {dim_of(d)}, expected {dim_of(q)} like q")
    if dim_of(d):
        return with_dim(q, d.rows.like, d.codec), d
    if not dim_of(q):
        q = with_dim(q, torch.empty(0, 1, dtype=torch.float32, device="cpu"), FLOAT32)
    return q, with_dim(d, q.rows.like, q.codec)


def _product(q: Side, d: Side, fold: Fold, normalize: bool) -> Codec:
    product = product_of(q.codec, d.codec, fold.takes_integers and not normalize)
    if not (torch.compiler.is_compiling() or any_autocast()):
        return product
    kind = q.rows.like.device.type
    is_cast = not (product.is_integer or fold.needs_exact_products or FLOAT64 in (q.codec, d.codec))
    if is_cast and kind != "meta" and torch.is_autocast_enabled(kind):
        return OF_DTYPE[torch.get_autocast_dtype(kind)]
    return product


def read_candidates(value: Any, q: Side, one_query: bool) -> Tensor:
    """`[Nq, C]`, on the queries' device."""
    given = as_tensor("candidates", value, q.rows.like.device if dim_of(q) else None)
    if given.dtype in (torch.bool, torch.uint8):
        raise TypeError(
            f"candidates must hold integer ids, got {given.dtype}, which is a mask's dtype; "
            "for ids, cast them to int64, and for a mask pass its nonzero positions"
        )
    candidates = as_integers("candidates", given, None)
    if one_query and candidates.ndim == 1:
        return candidates[None]
    if one_query or candidates.ndim != 2 or candidates.shape[0] != q.rows.count:
        expected = "[C]" if one_query else f"[{q.rows.count}, C]"
        raise ValueError(f"candidates must have shape {expected}, got {list(candidates.shape)}")
    return candidates


def _picked(
    count: int, candidates: Tensor, mask: Any, weight: Any
) -> tuple[np.ndarray | None, Tensor, Any, Any]:
    """The list's items that are candidates; and candidates, mask and weight for those alone."""
    mask, weight = unwrapped(mask), unwrapped(weight)
    given = [value for value in (mask, weight) if value is not None]
    # Only all the items' lengths could tell which entries of a `[T]` mask are whose.
    if candidates.is_meta or not all(is_item_by_item(v) and len(v) == count for v in given):
        return None, candidates, mask, weight
    on_host = candidates.cpu()
    if candidates.is_cpu:
        check_candidates(candidates, count)
    ids = on_host.numpy()
    in_range = (ids >= 0) & (ids < count)
    kept = np.unique(ids[in_range]) if in_range.any() else np.arange(min(count, 1))
    places = np.where(in_range, np.searchsorted(kept, ids), np.where(ids == -1, -1, -2))
    mask, weight = (None if v is None else [v[n] for n in kept.tolist()] for v in (mask, weight))
    return kept, torch.from_numpy(places).to(candidates.device), mask, weight


def _pairing(q: Side, d: Side, pairwise: bool, candidates: Tensor | None) -> Pairing:
    rows = d.rows
    grouped = type(rows) is PaddedRows and rows.values.ndim == 4
    if not (pairwise or grouped or candidates is not None):
        return Pairing(False, rows.count)
    if bool(pairwise) + grouped + (candidates is not None) > 1:
        raise ValueError("pairwise=True, candidates and a 4-D d exclude one another; give one")
    if candidates is not None:
        return Pairing(True, candidates.shape[1], candidates)
    groups, slots = rows.like.shape[:2] if grouped else (rows.count, 1)
    if groups != q.rows.count:
        layout = (
            "a 4-D d needs one group of documents" if grouped else "pairwise needs one document"
        )
        raise ValueError(f"{layout} per query: q has {q.rows.count} and d has {groups}")
    return Pairing(True, slots)


def read_kernels(mu: Any, sigma: Any, like: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    device = like.device
    if mu is None or sigma is None:
        default_mu, default_sigma = default_kernels(like, dtype)
        mu, sigma = default_mu if mu is None else mu, default_sigma if sigma is None else sigma
    mu, sigma = as_reals("mu", mu, device, dtype), as_reals("sigma", sigma, device, dtype)
    if mu.ndim != 1 or not 1 <= mu.shape[0] <= MAX_KERNELS:
        raise ValueError(f"mu must have shape [K], K from 1 to {MAX_KERNELS}, got {list(mu.shape)}")
    require_shape("sigma", sigma, mu.shape)
    return mu, sigma
