"""Top-k over tensors, a chunk of documents at a time."""

import torch

from lateops import ops
from lateops._core.dispatch import run
from lateops._core.folds import MAX
from lateops._core.parts import sliced
from lateops._core.problem import Pairing
from lateops._input.arguments import as_number
from lateops._input.calls import describe, read_candidates, real_dtype
from lateops._input.per_token import require_both_signs
from lateops.search.query.queries import weighted
from lateops.search.query.selection import TopK, best_in_order, best_of, merged, read_k
from lateops.search.sides import chunks


@torch.no_grad()
def topk(
    q: ops.Tokens,
    d: ops.Tokens,
    k: int,
    q_mask: ops.Numbers | None = None,
    d_mask: ops.Numbers | None = None,
    *,
    q_weight: ops.Numbers | None = None,
    q_sign: ops.Numbers | None = None,
    d_sign: ops.Numbers | None = None,
    normalize: bool = False,
    reduce: str = "sum",
    empty_score: float = ops.EMPTY_SCORE,
    candidates: ops.Numbers | None = None,
    backend: str = "auto",
) -> TopK:
    """Each query's k best documents by `maxsim`, or with signs by `signed_maxsim`.

    Memory does not grow with Nd. There are no gradients.

    Args:
        q: Queries `[Nq, Lq, D]`, one query `[Lq, D]`, or any other layout that `maxsim` takes.
        d: Documents `[Nd, Ld, D]`, or any other layout that `maxsim` takes.
        k: How many documents to return for each query.
        q_mask: `[Nq, Lq]`, nonzero for the real tokens.
        d_mask: `[Nd, Ld]`, nonzero for the real tokens.
        q_weight: `[Nq, Lq]`, which multiplies each query token's term, with signs too.
        q_sign: `[Nq, Lq]`. Signs go on both sides or on neither.
        d_sign: `[Nd, Ld]`.
        normalize: Whether similarities are cosines.
        reduce: "sum" or "mean", over a query's real tokens.
        empty_score: The score of a document without a real token.
        candidates: `[Nq, C]` ids to rank in place of all documents. Every slot counts, -1 too.
        backend: As for `maxsim`.

    Returns:
        `(values, ids)`, both `[Nq, min(k, Nd)]`, or `[min(k, Nd)]` for one query: best first, NaN
        before all, and equal scores by lowest id.

    Example:
        >>> import lateops, torch
        >>> d = torch.tensor([[[1.0, 0.0]], [[0.0, 1.0]], [[0.5, 0.5]]])
        >>> lateops.topk(torch.tensor([[0.0, 1.0]]), d, 2)
        TopK(values=tensor([1.0000, 0.5000]), ids=tensor([1, 2]))
    """
    k = read_k(k)
    require_both_signs(q_sign, d_sign)
    problem, axes = describe(
        MAX,
        q,
        d,
        q_mask,
        d_mask,
        candidates=candidates,
        q_weight=q_sign,
        d_weight=d_sign,
        weight_name="sign",
        reduce=reduce,
        normalize=normalize,
        empty_score=as_number("empty_score", empty_score),
    )
    single = bool(axes) and axes[0] == 0  # type: ignore[index]
    problem = problem._replace(q=weighted(problem.q, single, q_weight, real_dtype(problem.product)))
    found, documents, device = None, problem.d, problem.q.values.device
    if problem.pairing.listed:  # the scores are no larger than the list
        ids = torch.arange(problem.pairing.slots, device=device)
        if candidates is not None:  # as given, since those that pick from a list are renumbered
            ids = read_candidates(candidates, problem.q, single)
        found = best_of(run(problem, backend).scores, ids, k)
    else:
        for begin, end in chunks(documents.rows.count, problem.q):
            pairing = Pairing(False, end - begin)
            part = problem._replace(d=sliced(documents, begin, end), pairing=pairing)
            ids = torch.arange(begin, end, device=device)
            found = merged(found, best_in_order(run(part, backend).scores, ids, k), k)
    assert found is not None
    return TopK(found.values[0], found.ids[0]) if single else found
