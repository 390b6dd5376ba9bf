"""The two steps of a search that a backend may do in a way of its own.

A backend's function takes the arguments of the portable one, and returns None to leave it to that.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lateops._backends import cpu_search, triton
from lateops._core.problem import Side
from lateops.search.coding.codes import Directions
from lateops.search.coding.sketches import Sketches, reference_shortlist
from lateops.search.coding.tables import Tables
from lateops.search.query.pruning import pruned
from lateops.search.query.scoring import Columns, Scorer
from lateops.search.query.selection import TopK


def _triton_shortlist(q: Side, *arguments: Any) -> Tensor | None:
    if triton.MISSING or triton.refusal_of(q.values):
        return None
    from lateops.search.query import triton_shortlist  # which imports Triton

    return triton_shortlist.shortlist(q, *arguments)


def _triton_pruned(scorer: Scorer, *arguments: Any) -> TopK | None:
    if triton.MISSING or triton.refusal_of(scorer.q.values):
        return None
    from lateops.search.query import triton_pruning

    return triton_pruning.pruned(scorer, *arguments)


SHORTLIST: dict[str, Callable[..., Tensor | None]] = {
    "cpu": cpu_search.shortlist,
    "triton": _triton_shortlist,
}
PRUNE: dict[str, Callable[..., TopK | None]] = {"triton": _triton_pruned}


def shortlist(
    backend: str,
    q: Side,
    centroids: Directions,
    runs: Sequence[Sketches],
    allowed: Tensor | None,
    size: int,
) -> Tensor:
    return _step(SHORTLIST, reference_shortlist, backend, q, q, centroids, runs, allowed, size)


def prune(
    scorer: Scorer, tables: Tables, columns: Columns, k: int, earlier: Tensor | None
) -> TopK | None:
    return _step(PRUNE, pruned, scorer.backend, scorer.q, scorer, tables, columns, k, earlier)


def _step(own: dict[str, Any], portable: Any, backend: str, q: Side, *arguments: Any) -> Any:
    if backend == "auto":
        like = q.values
        backend = "cpu" if like.is_cpu else "triton" if like.is_cuda else "reference"
    found = own[backend](*arguments) if backend in own else None
    return portable(*arguments) if found is None else found
