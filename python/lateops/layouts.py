"""Turns the layouts that users pass into the canonical problem."""

from typing import Any

import torch
from torch import Tensor

from lateops.arguments import (
    as_integers,
    as_items,
    as_mask,
    as_reals,
    as_tensor,
    axes_of,
    is_ragged_list,
    offsets_of,
    require_shape,
)
from lateops.kernel_defaults import default_kernels
from lateops.packed import Packed
from lateops.padding import real_tokens, unpadded
from lateops.problem import COUNTS, MAX_DIM, MAX_KERNELS, MAX_LENGTH, Options, Problem, Side

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

# An index that drops the result's axes for a single query or document, or None to keep them all.
Axes = tuple[int | slice, ...] | None


def describe(
    options: Options,
    q: Any,
    d: Any,
    q_mask: Any = None,
    d_mask: Any = None,
    pairwise: bool = False,
    candidates: Any = None,
    q_weight: Any = None,
    d_weight: Any = None,
    weight_name: str = "weight",
    reduce: str = "sum",
    mu: Any = None,
    sigma: Any = None,
    autocast: bool = True,
) -> tuple[Problem, Axes]:
    """Checks a call's arguments and builds its problem, without waiting for the GPU."""
    queries, one_query = read_side("q", q, 3)
    documents, one_document = read_side("d", d, 4)
    queries, documents = _reconcile(queries, documents, autocast and options.fold != COUNTS)
    if q_mask is not None or q_weight is not None:
        queries = attach("q", queries, one_query, q_mask, q_weight, weight_name)
    if d_mask is not None or d_weight is not None:
        documents = attach("d", documents, one_document, d_mask, d_weight, weight_name)
    if reduce != "sum":
        if reduce != "mean":
            raise ValueError(f'reduce must be "sum" or "mean", got {reduce!r}')
        queries = _weighted_for_mean(queries)
    if candidates is not None:
        candidates = read_candidates(candidates, queries, one_query)
    listed, slots = _pair(queries, documents, pairwise, candidates)
    if options.fold == COUNTS:
        mu, sigma = read_kernels(mu, sigma, queries.values)
    problem = Problem(queries, documents, listed, slots, candidates, mu, sigma, options)

    drops_slots = pairwise or (one_document and candidates is None)
    if not one_query and not drops_slots:
        return problem, None
    return problem, (0 if one_query else slice(None), 0 if drops_slots else slice(None))


def read_side(name: str, value: Any, most_axes: int) -> tuple[Side, bool]:
    """The side without mask or weight, and whether it was a single `[L, D]` item."""
    single = False
    if isinstance(value, Tensor) and value.is_nested:
        value = _unnest(name, value)
    if not isinstance(value, Tensor) and (isinstance(value, Packed) or is_ragged_list(value)):
        side = _read_packed(name, value) if isinstance(value, Packed) else _read_list(name, value)
        shape = side.values.shape
    else:
        values = as_tensor(name, value)
        shape = values.shape
        if not 2 <= len(shape) <= most_axes:
            shapes = "[L, D] or [N, L, D]" + (" or [Nq, C, L, D]" if most_axes == 4 else "")
            raise ValueError(f"{name} must have shape {shapes}, got {list(shape)}")
        single = len(shape) == 2
        side = Side(values.unsqueeze(0) if single else values, None, None, None, shape[-2])
    if side.values.dtype not in FLOATS:
        raise TypeError(
            f"{name} must be float32, float16, bfloat16 or float64, got {side.values.dtype}"
        )
    if not 0 <= side.length <= MAX_LENGTH:
        raise ValueError(f"{name} may have 0 to {MAX_LENGTH} tokens per item, got {side.length}")
    if not 1 <= shape[-1] <= MAX_DIM:
        raise ValueError(f"{name} may have D from 1 to {MAX_DIM}, got {shape[-1]}")
    if side.items is None and side.values.stride()[-1] != 1:
        side = side._replace(values=side.values.contiguous())
    return side, single


def _unnest(name: str, nested: Any) -> Any:
    if nested.layout is not torch.jagged:
        return nested.unbind()
    if nested.ndim != 3 or not isinstance(nested.shape[2], int):
        raise ValueError(f"a jagged {name} must have shape [N, ragged, D], got {nested.shape}")
    if nested.lengths() is not None:
        return nested.unbind()
    return Packed(nested.values(), nested.offsets())


def _read_packed(name: str, packed: Packed) -> Side:
    values = as_tensor(f"{name}.values", packed.values)
    offsets = as_integers(f"{name}.offsets", packed.offsets, values.device)
    if values.ndim != 2 or offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(
            f"a packed {name} must have values [T, D] and offsets [N + 1], "
            f"got {list(values.shape)} and {list(offsets.shape)}"
        )
    if not isinstance(packed.max_length, (int, torch.SymInt)):
        raise TypeError(f"{name}.max_length must be an int, got {type(packed.max_length).__name__}")
    return Side(values, offsets, None, None, packed.max_length)


def _read_list(name: str, value: Any) -> Side:
    items, lengths = as_items(name, value)
    if not items:
        return Side(torch.empty(0, 1), offsets_of([]), None, None, 0, items)
    first = items[0]
    stand_in = first.new_empty(()).expand(sum(lengths), first.shape[1])
    offsets = offsets_of(lengths).to(first.device, non_blocking=True)
    return Side(stand_in, offsets, None, None, max(lengths), items)


def _reconcile(q: Side, d: Side, follows_autocast: bool) -> tuple[Side, Side]:
    """Brings both sides to one dtype, having checked that device and D agree."""
    if q.items is not None and not q.items:
        q = _no_items_like(d)
    if d.items is not None and not d.items:
        d = _no_items_like(q)
    device, own, other = q.values.device, q.values.dtype, d.values.dtype
    if d.values.device != device:
        raise ValueError(f"d is on {d.values.device}, expected {device} like q")
    if d.values.shape[-1] != q.values.shape[-1]:
        raise ValueError(f"d has D = {d.values.shape[-1]}, expected {q.values.shape[-1]} like q")
    dtype = own if own is other else torch.promote_types(own, other)
    if follows_autocast and dtype is not torch.float64:
        kind = "cpu" if q.values.is_cpu else "cuda" if q.values.is_cuda else device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            dtype = torch.get_autocast_dtype(kind)
    return (q, d) if dtype is own is other else (_cast(q, dtype), _cast(d, dtype))


def _no_items_like(other: Side) -> Side:
    values = other.values.new_empty(0, other.values.shape[-1])
    return Side(values, torch.zeros(1, dtype=torch.int64, device=values.device), None, None, 0)


def _cast(side: Side, dtype: torch.dtype) -> Side:
    if side.values.dtype is dtype:
        return side
    return Side(side.concatenated().values.to(dtype), side.offsets, None, None, side.length)


def _real_dtype(values: Tensor) -> torch.dtype:
    return torch.float64 if values.dtype is torch.float64 else torch.float32


def attach(name: str, side: Side, single: bool, mask: Any, weight: Any, weight_name: str) -> Side:
    """The side with its per-token mask and weight."""
    values = side.values
    shape, device = values.shape[1 if single else 0 : -1], values.device
    if mask is not None:
        label = f"{name}_mask"
        mask = as_mask(label, _join_ragged(label, mask, side), shape, device)
        mask = mask[None] if single else mask
    if weight is not None:
        label = f"{name}_{weight_name}"
        weight = as_reals(label, _join_ragged(label, weight, side), device, _real_dtype(values))
        require_shape(label, weight, shape)
        weight = weight[None] if single else weight
    return Side(values, side.offsets, mask, weight, side.length, side.items)


def _join_ragged(name: str, value: Any, side: Side) -> Any:
    """A ragged side's mask or weight, given item by item, as one `[T]` tensor."""
    if side.offsets is None:
        return value
    if isinstance(value, Tensor) and value.is_nested:
        is_dense = value.layout is torch.jagged and value.lengths() is None  # type: ignore[attr-defined]
        value = value.values() if is_dense else value.unbind()
    if not (axes_of(value) == 2 or (is_ragged_list(value) and len(value))):
        return value
    parts = [as_tensor(name, part) for part in value]
    if len(parts) != side.size:
        raise ValueError(f"{name} must have {side.size} items, got {len(parts)}")
    if side.items is not None:
        lengths = [item.shape[0] for item in side.items]
    elif side.offsets.is_cpu and not torch.compiler.is_compiling():
        lengths = side.offsets.diff().tolist()
    else:
        lengths = [part.numel() for part in parts]  # reading the offsets would wait for the GPU
    for n, part in enumerate(parts):
        if part.shape != (lengths[n],):
            require_shape(f"{name}[{n}]", part, (lengths[n],))
    joined = torch.cat(parts)
    return joined if isinstance(value[0], Tensor) else joined.to(side.values.device)


def _weighted_for_mean(q: Side) -> Side:
    real = real_tokens(q)
    counts = real.sum(1, keepdim=True).clamp(min=1).to(_real_dtype(q.values))
    share = unpadded(q, counts.reciprocal().expand_as(real))
    weight = share.contiguous() if q.weight is None else q.weight * share
    return Side(q.values, q.offsets, q.mask, weight, q.length, q.items)


def read_candidates(value: Any, q: Side, one_query: bool) -> Tensor:
    candidates = as_integers("candidates", value, q.values.device)
    if one_query and candidates.ndim == 1:
        return candidates[None]
    if one_query or candidates.ndim != 2 or candidates.shape[0] != q.size:
        expected = "[C]" if one_query else f"[{q.size}, C]"
        raise ValueError(f"candidates must have shape {expected}, got {list(candidates.shape)}")
    return candidates


def _pair(q: Side, d: Side, pairwise: bool, candidates: Tensor | None) -> tuple[bool, int]:
    grouped = d.values.ndim == 4
    if not (pairwise or grouped or candidates is not None):
        return False, d.size
    if bool(pairwise) + grouped + (candidates is not None) > 1:
        raise ValueError("pairwise=True, candidates and a 4-D d exclude one another; give one")
    if candidates is not None:
        return True, candidates.shape[1]
    count = d.values.shape[0] if grouped else d.size
    if count != q.size:
        layout = (
            "a 4-D d needs one group of documents" if grouped else "pairwise needs one document"
        )
        raise ValueError(f"{layout} per query: q has {q.size} and d has {count}")
    return True, d.values.shape[1] if grouped else 1


def read_kernels(mu: Any, sigma: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    device, dtype = like.device, _real_dtype(like)
    if mu is None or sigma is None:
        default_mu, default_sigma = default_kernels(like, dtype)
        mu, sigma = default_mu if mu is None else mu, default_sigma if sigma is None else sigma
    mu, sigma = as_reals("mu", mu, device, dtype), as_reals("sigma", sigma, device, dtype)
    if mu.ndim != 1 or not 1 <= mu.shape[0] <= MAX_KERNELS:
        raise ValueError(f"mu must have shape [K], K from 1 to {MAX_KERNELS}, got {list(mu.shape)}")
    require_shape("sigma", sigma, mu.shape)
    return mu, sigma
