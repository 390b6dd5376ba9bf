"""The canonical problem: every op and layout, in the one form that backends see."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_DIM = 4096
MAX_LENGTH = 65535  # winners are 16-bit, and their last value means "none"
MAX_KERNELS = 64
NORM_FLOOR = 1e-12

# How a query token's similarities are reduced. Native code numbers them in this order.
MAX, LOGSUMEXP, COUNTS = FOLDS = ("max", "logsumexp", "counts")
CEILING = "ceiling"  # search's bound on Signed MaxSim, which no op offers


class Side(NamedTuple):
    """The queries or the documents: a table of token rows with a unit last stride.

    `values` is `[N, L, D]`, `[Nq, C, L, D]`, or `[T, D]` with `offsets`. `mask` (bool) and `weight`
    (float) are contiguous, with one entry per row. `length` is L, or a bound on the items' lengths.
    """

    values: Tensor
    offsets: Tensor | None
    mask: Tensor | None
    weight: Tensor | None
    length: int
    # A list that has not been concatenated. `values` then only gives shape, dtype and device.
    items: list[Tensor] | None = None
    # Only in search, whose values are codes: int8, or for documents also sign bits packed in uint8.
    scale: Tensor | None = None

    @property
    def size(self) -> int:
        """The number of items."""
        if self.offsets is not None:
            return self.offsets.shape[0] - 1
        shape = self.values.shape
        return shape[0] if len(shape) == 3 else shape[0] * shape[1]

    def concatenated(self) -> "Side":
        if self.items is None:
            return self
        return Side(torch.cat(self.items), self.offsets, self.mask, self.weight, self.length)


class Options(NamedTuple):
    fold: str
    per_token: bool = False  # return each query token's value rather than their weighted sum
    normalize: bool = False
    empty_score: float = 0.0
    shift: float = 0.0
    floor: float = 0.0
    temperature: float = 1.0


class Problem(NamedTuple):
    """Each query meets `slots` documents.

    Those are all the documents, unless `listed`. Then query n meets `candidates[n]`, or without
    candidates the documents from n * slots on.
    """

    q: Side
    d: Side
    listed: bool
    slots: int
    candidates: Tensor | None
    mu: Tensor | None
    sigma: Tensor | None
    options: Options

    @property
    def width(self) -> int:
        """How many values the fold gives for each query token."""
        return 1 if self.mu is None else self.mu.shape[0]

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """What can have a gradient, in the order of `Gradients`."""
        q, d = self.q, self.d
        return q.values, q.weight, d.values, d.weight, self.mu, self.sigma

    def concatenated(self) -> "Problem":
        if self.q.items is None and self.d.items is None:
            return self
        return Problem(self.q.concatenated(), self.d.concatenated(), *self[2:])


class Results(NamedTuple):
    """A last axis K is added to the first two for the counts."""

    scores: Any  # [Nq, slots] float32, or None when `per_token`
    token_values: Any  # [Nq, slots, Lq] float32, or None
    winners: Any  # [Nq, slots, Lq] int16 holding unsigned positions, -1 for none; or None


class Gradients(NamedTuple):
    """Tensors or None. As a request, whether each is wanted."""

    q: Any = None
    q_weight: Any = None
    d: Any = None
    d_weight: Any = None
    mu: Any = None
    sigma: Any = None


def allocate_results(problem: Problem, for_backward: bool) -> Results:
    """Uninitialised results, with what the backward pass needs if asked."""
    q, options = problem.q, problem.options
    new, pairs = q.values.new_empty, (q.size, problem.slots)
    kernels = () if problem.mu is None else problem.mu.shape
    scores = token_values = winners = None
    if not options.per_token:
        scores = new(*pairs, *kernels, dtype=torch.float32)
    if options.per_token or (for_backward and options.fold != MAX):
        token_values = new(*pairs, q.length, *kernels, dtype=torch.float32)
    if options.fold == MAX and (options.per_token or for_backward):
        winners = new(*pairs, q.length, dtype=torch.int16)
    return Results(scores, token_values, winners)


def check_contents(problem: Problem) -> None:
    """Raises for ids, offsets or sigmas out of range. It reads them, so it is for the CPU only."""
    for name, side in (("q", problem.q), ("d", problem.d)):
        if side.offsets is not None and side.items is None:
            check_offsets(name, side.offsets, side.values.shape[0], side.length)
    if problem.candidates is not None:
        check_candidates(problem.candidates, problem.d.size)
    if problem.sigma is not None and not all(sigma > 0 for sigma in problem.sigma.tolist()):
        raise ValueError(f"sigma must be positive, got {problem.sigma.tolist()}")


def check_candidates(candidates: Tensor, documents: int) -> None:
    if candidates.numel():
        lowest, highest = map(int, torch.aminmax(candidates))
        if lowest < -1 or highest >= documents:
            raise ValueError(
                f"candidates must lie between -1 and {documents - 1}, "
                f"got {lowest if lowest < -1 else highest}"
            )


def check_offsets(name: str, offsets: Tensor, tokens: int, max_length: int) -> None:
    lowest, highest = map(int, torch.aminmax(offsets))
    if lowest < 0 or highest > tokens:
        raise ValueError(
            f"the offsets of {name} must lie between 0 and its {tokens} rows, "
            f"got {lowest if lowest < 0 else highest}"
        )
    if offsets.shape[0] > 1:
        shortest, longest = map(int, torch.aminmax(offsets.diff()))
        if shortest < 0 or longest > max_length:
            raise ValueError(
                f"the offsets of {name} must rise by 0 to max_length = {max_length}, "
                f"got a step of {shortest if shortest < 0 else longest}"
            )
