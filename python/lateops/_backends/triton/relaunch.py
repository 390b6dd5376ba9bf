"""Repeats a pass's launches, for a call that differs from an earlier one only in its addresses.

Preparing the launch and Triton's own dispatch would take longer than a small kernel runs.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from lateops._backends.triton.launch import Launch
from lateops._backends.triton.tiles import Chip
from lateops._backends.triton.variants import allows_tf32
from lateops._core.codecs import NO_TABLES
from lateops._core.problem import Problem, Results, Side

REMEMBERED_SHAPES = 4096
Pointers = tuple[int | None, ...]
Grid = tuple[int, ...]


class Addresses(NamedTuple):
    """Those of the tensors with which each of the kernel's tuples begins."""

    q: Pointers
    d: Pointers
    pairing: Pointers
    settings: Pointers
    results: Pointers

    def moved(self, q: int, d: int, q_mask: int, d_mask: int, scores: int) -> "Addresses":
        """Those of a call whose only tensors are these. An absent mask is 0."""
        return Addresses(
            (q, None, q_mask or None, None, *_NO_TABLES),
            (d, None, d_mask or None, None, *_NO_TABLES),
            self.pairing,
            self.settings,
            (scores, None, None),
        )


class Kernels(dict[str, Callable[..., None]]):
    """A pass's compiled kernels with their grids, by the names of its steps."""

    def start(self, step: str, kernel: Any, grid: Grid, *arguments: Any, **options: Any) -> None:
        if run := self.get(step):
            run(*arguments)
        elif (compiled := kernel[grid](*arguments, **options)) is not None:
            self[step] = compiled[(*grid, 1, 1)[:3]]


class Repeat:
    """A pass's kernels, and its launch without the addresses. It holds no tensor."""

    def __init__(self, kernels: Kernels, launch: Launch, at: Addresses) -> None:
        self.kernels = kernels
        self._q, self._d = launch.q[len(at.q) :], launch.d[len(at.d) :]
        self._pairing = launch.pairing[len(at.pairing) :]
        self._settings = launch.settings[len(at.settings) :]
        self._rest = launch[Launch._fields.index("constants") :]

    def launch(self, at: Addresses) -> Launch:
        """Its arguments are plain tuples, which are quicker to make."""
        pairing, settings = at.pairing + self._pairing, at.settings + self._settings
        return Launch._make((at.q + self._q, at.d + self._d, pairing, settings, *self._rest))


@dataclass
class Shape:
    """What is remembered of the calls that agree in everything but their addresses."""

    variant: Any = None
    repeats: dict[Hashable, Repeat] = field(default_factory=dict)

    def remember(self, way: Hashable, repeat: Repeat, chip: Chip) -> None:
        # The interpreter compiles nothing, and for AMD Triton also specialises on a storage's size.
        if repeat.kernels and chip.capability:
            self.repeats[way] = repeat


@lru_cache(REMEMBERED_SHAPES)
def _shape_of(*facts: object) -> Shape:
    return Shape()


def pointers(*tensors: Tensor | None) -> Pointers:
    return tuple([None if tensor is None else tensor.data_ptr() for tensor in tensors])


_NO_TABLES = pointers(*NO_TABLES)


def _side_pointers(side: Side) -> Pointers:
    own = pointers(side.values, side.rows.offsets, side.mask, side.weight)
    return own + (_NO_TABLES if side.tables is NO_TABLES else pointers(*side.tables))


def _side_facts(side: Side) -> tuple[object, ...]:
    values, rows = side.values, side.rows
    return values.shape, values.stride(), rows.count, rows.length, side.codec


def find(problem: Problem, results: Results, *request: Hashable) -> tuple[Shape, Addresses]:
    """`request` is whatever else decides the launches."""
    q, d, pairing, fold = problem.q, problem.d, problem.pairing, problem.fold
    at = Addresses(
        _side_pointers(q),
        _side_pointers(d),
        pointers(pairing.candidates),
        pointers(fold.mu, fold.sigma, fold.thresholds),
        pointers(*results),
    )
    shape = _shape_of(
        request,
        _side_facts(q),
        _side_facts(d),
        (q.values.get_device(), pairing.listed, pairing.slots),
        (fold.name, fold.width, fold.temperature, fold.shift, fold.floor),
        (
            problem.product,
            allows_tf32(problem),
            problem.dim,
            problem.normalize,
            problem.empty_score,
        ),
        # Triton specialises on whether an address is a multiple of 16.
        *[address and address % 16 for addresses in at for address in addresses],
    )
    return shape, at
