"""Repeats a forward launch, for a call that differs from an earlier one only in its addresses.

Preparing the launch and Triton's own dispatch would take longer than a small kernel runs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from lateops._backends.triton.launch import Launch
from lateops._backends.triton.tiles import Tile
from lateops._backends.triton.variants import Variant, allows_tf32
from lateops._core.codecs import NO_TABLES
from lateops._core.problem import Problem, Results, Side

REMEMBERED_SHAPES = 4096
Pointers = tuple[int | None, ...]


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


class Repeat:
    """A compiled launch with all its arguments but the addresses. It holds no tensor."""

    def __init__(self, run: Callable[..., None], launch: Launch, fold: Any, at: Addresses) -> None:
        self.run, self.fold, self.constants = run, fold, launch.constants
        self.q, self.d = launch.q[len(at.q) :], launch.d[len(at.d) :]
        self.pairing = launch.pairing[len(at.pairing) :]
        self.settings = launch.settings[len(at.settings) :]

    def __call__(self, at: Addresses) -> None:
        self.run(
            at.q + self.q,
            at.d + self.d,
            at.pairing + self.pairing,
            self.fold,
            at.settings + self.settings,
            at.results,
            self.constants,
        )


@dataclass
class Shape:
    """What is remembered of the calls that agree in everything but their addresses."""

    variant: Variant | None = None
    repeats: dict[tuple[Tile | None, int | None], Repeat] = field(default_factory=dict)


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


def find(problem: Problem, results: Results) -> tuple[Shape, Addresses]:
    q, d, pairing, fold = problem.q, problem.d, problem.pairing, problem.fold
    at = Addresses(
        _side_pointers(q),
        _side_pointers(d),
        pointers(pairing.candidates),
        pointers(fold.mu, fold.sigma, fold.thresholds),
        pointers(*results),
    )
    shape = _shape_of(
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
