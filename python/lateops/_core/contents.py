"""Errors for ids, offsets and sigmas out of range. It reads tensors, so it is for the CPU."""

import torch
from torch import Tensor

from lateops._core.problem import Problem
from lateops._core.rows import PackedRows, Rows


def check_contents(problem: Problem) -> None:
    """Of the documents, only those that are scored are looked at."""
    candidates, sigma = problem.pairing.candidates, problem.fold.sigma
    check_rows("q", problem.q.rows)
    if candidates is not None:
        check_candidates(candidates, problem.d.rows.count)
    check_rows("d", problem.d.rows, None if candidates is None else candidates[candidates >= 0])
    if sigma is not None and not all(width > 0 for width in sigma.tolist()):
        raise ValueError(f"sigma must be positive, got {sigma.tolist()}")


def check_candidates(candidates: Tensor, documents: int) -> None:
    if candidates.numel():
        lowest, highest = map(int, torch.aminmax(candidates))
        if lowest < -1 or highest >= documents:
            raise ValueError(
                f"candidates must lie between -1 and {documents - 1}, "
                f"got {lowest if lowest < -1 else highest}"
            )


def check_rows(name: str, rows: Rows, ids: Tensor | None = None) -> None:
    """Checks the offsets of the items `ids`, by default of all."""
    if not isinstance(rows, PackedRows):
        return
    starts, ends = rows.offsets[:-1], rows.offsets[1:]
    if ids is not None:
        starts, ends = starts[ids], ends[ids]
    if not len(starts):
        return
    lowest, highest = map(int, torch.aminmax(torch.cat([starts, ends])))
    if lowest < 0 or highest > len(rows.values):
        raise ValueError(
            f"the offsets of {name} must lie between 0 and its {len(rows.values)} rows, "
            f"got {lowest if lowest < 0 else highest}"
        )
    shortest, longest = map(int, torch.aminmax(ends - starts))
    if shortest < 0 or longest > rows.length:
        raise ValueError(
            f"the offsets of {name} must rise by 0 to max_length = {rows.length}, "
            f"got a step of {shortest if shortest < 0 else longest}"
        )
