"""Makes a problem that is like another in everything but its sizes and its numbers.

Tokens are small multiples of a power of two. Every codec and product holds those exactly, so a
right kernel differs from the reference only by the rounding of its fold.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lateops._backends.triton.variants import VECTOR_BYTES, strides_of
from lateops._core.codecs import NO_TABLES, CodecTables
from lateops._core.limits import THRESHOLDS
from lateops._core.padding import offsets_of
from lateops._core.problem import Pairing, Problem, Side
from lateops._core.rows import PackedRows, PaddedRows, Rows

CENTROIDS = 16
# Of the longest item, in turn. They give whole tiles, part of one, and an empty document.
LENGTHS = (1.0, 0.07, 0.6, 0.0, 0.9)


class Sizes(NamedTuple):
    queries: int
    slots: int
    q_length: int
    d_length: int


def sample_like(problem: Problem, sizes: Sizes) -> Problem:
    """Contiguous, and on the CPU. It leaves torch's own random state alone."""
    listed, _, candidates = problem.pairing
    documents = sizes.slots * (sizes.queries if listed else 1)
    is_grouped = problem.d.values.ndim == 4
    d_items = (sizes.queries, sizes.slots) if is_grouped else (documents,)
    random = torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        q = _side(problem.q, (sizes.queries,), sizes.q_length, problem.dim, random)
        d = _side(problem.d, d_items, sizes.d_length, problem.dim, random)
        if candidates is not None:  # backwards, with one that is repeated and one that is empty
            candidates = torch.arange(documents).flip(0)
            candidates[0], candidates[documents // 2] = 0, -1
            candidates = candidates.view(sizes.queries, -1) if listed else candidates

        spread = problem.dim**-0.5  # of the similarities
        if not problem.normalize:
            spread *= _typical_norm(q, problem.dim) * _typical_norm(d, problem.dim)
        width, shape = problem.fold.width, (*q.rows.token_shape, THRESHOLDS)
        fold = problem.fold.replaced(
            temperature=spread,
            mu=torch.linspace(-2 * spread, 2 * spread, width, dtype=torch.float32),
            sigma=torch.full((width,), spread, dtype=torch.float32),
            shift=1.0,  # so that no count is near the floor, where the gradient jumps
            floor=1e-10,
            thresholds=spread * torch.randn(shape, generator=random, dtype=torch.float32),
        )
    pairing = Pairing(listed, sizes.slots, candidates)
    return problem._replace(q=q, d=d, pairing=pairing, fold=fold, empty_score=-spread)


def _odd_multiples(shape: tuple[int, ...], dim: int, random: torch.Generator) -> Tensor:
    """From -7 to 7 times a power of two, which gives rows of about unit length."""
    odd = torch.randint(-4, 4, shape, generator=random, dtype=torch.int8) * 2 + 1
    return odd.to(torch.bfloat16) * 2.0 ** -round(math.log2(4.6 * dim**0.5))


def _side(
    like: Side, items: tuple[int, ...], length: int, dim: int, random: torch.Generator
) -> Side:
    count, dtype = math.prod(items), like.codec.dtype
    lengths = (torch.tensor(LENGTHS) * length).round().long()[torch.arange(count) % len(LENGTHS)]
    is_packed = like.rows.offsets is not None
    tokens = (int(lengths.sum()),) if is_packed else (*items, length)

    shape = (*tokens, like.values.shape[-1])
    if dtype.is_floating_point:
        values = _odd_multiples(shape, dim, random).to(dtype)
    else:
        values = torch.randint(256, shape, generator=random, dtype=torch.uint8).view(dtype)
    rows: Rows = PaddedRows(values, count, length)
    if is_packed:
        rows = PackedRows(values, offsets_of(lengths), count, length)

    held = lengths if is_packed else torch.full((count,), length)
    item = torch.arange(count).repeat_interleave(held)
    mask = weight = None
    if like.mask is not None:  # every other item has holes
        position = torch.arange(len(item)) - offsets_of(held)[item]
        is_hole = (item % 2 == 0) & (torch.rand(len(item), generator=random) < 0.2)
        mask = ((position < lengths[item]) & ~is_hole).view(tokens)
    if like.weight is not None:  # one for each item, so that a near tie cannot change a score
        weight = torch.tensor([1.0, -0.5, 2.0], dtype=torch.float32)[item % 3].view(tokens)
    return Side(rows, like.codec, mask, weight, _tables(like.tables, tokens, dim, random))


def _tables(
    like: CodecTables, tokens: tuple[int, ...], dim: int, random: torch.Generator
) -> CodecTables:
    if like is NO_TABLES:
        return like
    levels = 0 if like.levels is None else len(like.levels)
    made = CodecTables(
        scale=0.5 ** torch.randint(6, 8, tokens, generator=random),
        centroid_ids=torch.randint(CENTROIDS, tokens, generator=random),
        factors=0.5 ** torch.randint(2, (*tokens, 2), generator=random),
        centroids=_odd_multiples((CENTROIDS, dim), dim, random),
        levels=_odd_multiples((levels,), dim, random),
    )
    pairs: Any = zip(made, like, strict=True)
    return CodecTables(*(None if given is None else own.to(given.dtype) for own, given in pairs))


def _typical_norm(side: Side, dim: int) -> float:
    first = (0,) * (side.values.ndim - 2) + (slice(64),)
    rows = side.codec.decode(side.values[first], side.tables.of_tokens(first), dim, torch.float32)
    return float(rows.norm(dim=-1).mean())


def placed(tensor: Any, like: Any, problem: Problem, strides: list[int] | None = None) -> Any:
    """A copy on the problem's device, which starts as far past a 16-byte boundary as `like`."""
    if tensor is None:
        return None
    strides = strides or tensor.stride()
    first = like.data_ptr() % VECTOR_BYTES // tensor.itemsize
    size = first + max(n * stride for n, stride in zip(tensor.shape, strides, strict=True))
    storage = torch.empty(size, dtype=tensor.dtype, device=problem.q.values.device)
    return storage.as_strided(tensor.shape, strides, first).copy_(tensor)


def _strides_like(values: Tensor, like: Tensor) -> list[int]:
    """Strides that leave the same remainders as those of `like`, in units of 16 bytes."""
    unit, given = VECTOR_BYTES // like.itemsize, strides_of(like)

    def at_least(least: int, stride: int) -> int:
        return least + (stride - least) % unit

    row = at_least(values.shape[-1], given.row)
    if values.ndim == 2:
        return [row, 1]
    item = at_least(row * values.shape[-2], given.item)
    if values.ndim == 3:
        return [item, row, 1]
    group = item * values.shape[1]
    if like.shape[0] > 1 and given.group != given.item * like.shape[1]:
        group = at_least(group + 1, given.group)
    return [group, item, row, 1]


def laid_out_like(sample: Problem, problem: Problem) -> Problem:
    """The sample on the problem's device, and aligned just as well or as badly."""

    def side(own: Side, like: Side) -> Side:
        strides = _strides_like(own.values, like.values)
        changes = {"values": placed(own.values, like.values, problem, strides)}
        if own.rows.offsets is not None:
            changes["offsets"] = placed(own.rows.offsets, like.rows.offsets, problem)
        tables = [placed(*pair, problem) for pair in zip(own.tables, like.tables, strict=True)]
        return own._replace(
            rows=own.rows._replace(**changes),
            mask=placed(own.mask, like.mask, problem),
            weight=placed(own.weight, like.weight, problem),
            tables=NO_TABLES if own.tables is NO_TABLES else CodecTables(*tables),
        )

    candidates = placed(sample.pairing.candidates, problem.pairing.candidates, problem)
    parameters = {
        name: placed(value, getattr(problem.fold, name), problem)
        for name in sample.fold.parameters
        if isinstance(value := getattr(sample.fold, name), Tensor)
    }
    return sample._replace(
        q=side(sample.q, problem.q),
        d=side(sample.d, problem.d),
        pairing=sample.pairing._replace(candidates=candidates),
        fold=sample.fold.replaced(**parameters),
    )
