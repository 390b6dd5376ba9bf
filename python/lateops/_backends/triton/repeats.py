"""Repeats a forward launch, for a call that differs from an earlier one only in its addresses.

Planning the launch and Triton's own dispatch would take longer than a small kernel runs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from lateops._core.problem import Problem, Results

REMEMBERED_SHAPES = 4096


@dataclass
class Repeat:
    """Empty until `keep` is called. It holds no tensor."""

    run: Callable[..., None] | None = None
    constants: tuple[Any, ...] = ()

    def keep(self, run: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        """`arguments` are forward_kernel's, whose tuples begin with their tensors."""
        q, d, pairing, fold, settings, *_, plan = arguments
        self.constants = q[5:], d[5:], pairing[1:], fold, settings[2:], plan
        self.run = run

    def __call__(self, at: list[int | None]) -> None:
        assert self.run
        q, d, pairing, fold, settings, plan = self.constants
        sides = (*at[:5], *q), (*at[5:10], *d)
        self.run(*sides, (at[10], *pairing), fold, (*at[11:13], *settings), *at[13:], plan)


@lru_cache(REMEMBERED_SHAPES)
def _repeat_of(*facts: object) -> Repeat:
    return Repeat()


def find(problem: Problem, results: Results, precision: str) -> tuple[Repeat, list[int | None]]:
    """The repeat for all that a launch depends on, and the addresses to call it with."""
    q, d, (listed, slots, candidates), fold = problem[:4]
    mu, sigma = fold.mu, fold.sigma
    options = (fold.name, fold.temperature, fold.shift, fold.floor, *problem[4:])
    a, b = q.values, d.values
    tensors = (
        *(t for s in (q, d) for t in (s.values, s.rows.offsets, s.mask, s.weight, s.tables.scale)),
        candidates,
        mu,
        sigma,
        *results,
    )
    addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    repeat = _repeat_of(
        *(a.shape, a.stride(), q.rows.count, q.rows.length),
        *(b.shape, b.stride(), d.rows.count, d.rows.length),
        *(b.dtype, b.get_device(), listed, slots, fold.width, options, precision),
        # Triton specialises on whether an address is a multiple of 16.
        *[address and address % 16 for address in addresses],
    )
    return repeat, addresses
