"""Top-k over tensors, a chunk of documents at a time."""

from typing import Any

import torch

from lateops import ops
from lateops.dispatch import run
from lateops.layouts import describe
from lateops.problem import MAX, check_offsets
from lateops.search.selection import TopK, best_of, merged, read_k
from lateops.search.sides import chunks, sliced


def require_both_signs(q_sign: Any, d_sign: Any) -> None:
    if (q_sign is None) != (d_sign is None):
        missing = "q_sign" if q_sign is None else "the documents' d_sign"
        raise ValueError(f"signs go on both sides or on neither, and {missing} is missing")


@torch.no_grad()
def topk(
    q: ops.Tokens,
    d: ops.Tokens,
    k: int,
    q_mask: ops.Numbers | None = None,
    d_mask: ops.Numbers | None = None,
    *,
    q_sign: ops.Numbers | None = None,
    d_sign: ops.Numbers | None = None,
    normalize: bool = False,
    reduce: str = "sum",
    empty_score: float = ops.EMPTY_SCORE,
    candidates: ops.Numbers | None = None,
    backend: str = "auto",
) -> TopK:
    """Each query's k best documents by `maxsim`, or with signs by `signed_maxsim`.

    Gives `(values, ids)`, both `[Nq, min(k, Nd)]`: best first, NaN before all, and equal scores by
    lowest id. Memory does not grow with Nd. There are no gradients.
    """
    k, options = read_k(k), ops.max_options(MAX, normalize, empty_score)
    require_both_signs(q_sign, d_sign)
    problem, axes = describe(
        options, q, d, q_mask, d_mask, False, candidates, q_sign, d_sign, "sign", reduce
    )
    found, documents, device = None, problem.d, problem.q.values.device
    if problem.listed:  # the scores are no larger than the list
        ids = (
            torch.arange(problem.slots, device=device) if candidates is None else problem.candidates
        )
        assert ids is not None
        found = best_of(run(problem, backend).scores, ids, k)
    else:
        if documents.offsets is not None and documents.items is None:
            check_offsets("d", documents.offsets, len(documents.values), documents.length)
        problem = problem._replace(q=problem.q.concatenated())
        for begin, end in chunks(documents.size, problem.q.size):
            part = problem._replace(d=sliced(documents, begin, end), slots=end - begin)
            ids = torch.arange(begin, end, device=device)
            found = merged(found, best_of(run(part, backend).scores, ids, k), k)
    assert found is not None
    return TopK(found.values[0], found.ids[0]) if axes and axes[0] == 0 else found
