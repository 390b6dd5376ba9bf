"""XTR (Lee et al., NeurIPS 2023): MaxSim over the tokens that a first retrieval step would find.

A query token retrieves one of a document's tokens exactly if it retrieves the best one, and that
happens if fewer than `top_k` similarities in the whole batch are higher. So the documents are
ranked by their best similarity, and a search over that ranking, which counts similarities without
storing them, finds the last one that is retrieved.
"""

import torch
from torch import Tensor

from lateops._core.codecs import BFLOAT16
from lateops._core.dispatch import run
from lateops._core.folds import MAX, Above
from lateops._core.limits import THRESHOLDS
from lateops._core.padding import has_real_tokens, real_tokens, unpadded
from lateops._core.parts import sliced
from lateops._core.problem import Pairing, Problem
from lateops._input.arguments import as_count, as_number
from lateops._input.calls import Axes, describe, without_axes
from lateops.ops import EMPTY_SCORE, Numbers, Tokens

COUNTS_AT_ONCE = 1 << 17


def xtr_maxsim(
    q: Tokens,
    d: Tokens,
    q_mask: Numbers | None = None,
    d_mask: Numbers | None = None,
    *,
    top_k: int = 256,
    normalize: bool = False,
    empty_score: float = EMPTY_SCORE,
    backend: str = "auto",
) -> Tensor:
    """XTR's training score, for all pairs.

    Each query token retrieves the `top_k` real tokens of all the documents that are most similar to
    it. A document scores the mean of max_j s_ij over the query tokens that retrieved one of its
    tokens, and 0 if there are none. Of tokens that tie for the last place, either may be retrieved.

    Args:
        q: Queries `[Nq, Lq, D]`, or any other layout that `maxsim` takes.
        d: Documents `[Nd, Ld, D]`, or a ragged layout.
        q_mask: `[Nq, Lq]`, non-zero for a real token.
        d_mask: `[Nd, Ld]`, likewise.
        top_k: How many document tokens each query token retrieves.
        normalize: Whether s_ij is the cosine.
        empty_score: The score of a document with no real token.
        backend: "auto", "cpu", "triton", "cuda" or "reference".

    Returns:
        Scores `[Nq, Nd]`, with gradients.

    Example:
        >>> import torch, lateops
        >>> lateops.xtr_maxsim(torch.randn(4, 32, 64), torch.randn(8, 90, 64), top_k=16).shape
        torch.Size([4, 8])
    """
    empty_score = as_number("empty_score", empty_score)
    problem, axes = _describe(q, d, q_mask, d_mask, normalize)
    terms, retrieved = _retrieve(problem, as_count("top_k", top_k, 1), backend)
    scores = terms.sum(-1) / retrieved.sum(-1).clamp(min=1)
    is_empty = ~has_real_tokens(problem.d) & ~scores.isnan()
    return without_axes(scores.masked_fill(is_empty, empty_score), axes)


def retrieved_scores(
    q: Tokens,
    d: Tokens,
    q_mask: Numbers | None = None,
    d_mask: Numbers | None = None,
    *,
    top_k: int = 256,
    normalize: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The terms of `xtr_maxsim` before they are averaged, for building another divisor.

    Args:
        q, d, q_mask, d_mask, top_k, normalize, backend: As in `xtr_maxsim`.

    Returns:
        `(terms, retrieved)`, both `[Nq, Nd, Lq]`. `retrieved` says whether the query token
        retrieved a token of the document. `terms` holds max_j s_ij there and 0 elsewhere, and has
        gradients.

    Example:
        >>> import torch, lateops
        >>> q, d = torch.randn(4, 32, 64), torch.randn(8, 90, 64)
        >>> terms, retrieved = lateops.xtr.retrieved_scores(q, d, top_k=1)
        >>> int(retrieved.sum())
        128
    """
    problem, axes = _describe(q, d, q_mask, d_mask, normalize)
    terms, retrieved = _retrieve(problem, as_count("top_k", top_k, 1), backend)
    return without_axes(terms, axes), without_axes(retrieved, axes)


def _describe(
    q: Tokens, d: Tokens, q_mask: Numbers | None, d_mask: Numbers | None, normalize: bool
) -> tuple[Problem, Axes]:
    problem, axes = describe(MAX, q, d, q_mask, d_mask, normalize=normalize, per_token=True)
    if problem.pairing.listed:
        raise ValueError("XTR retrieves from all documents, so d must not be 4-D; flatten it")
    # Both folds must see the same similarities, and the count has no integer product.
    return problem._replace(product=BFLOAT16) if problem.product.is_integer else problem, axes


def _retrieve(problem: Problem, top_k: int, backend: str) -> tuple[Tensor, Tensor]:
    terms = run(problem, backend).token_values
    with torch.no_grad():
        has_term = real_tokens(problem.q)[:, None, :] & has_real_tokens(problem.d)[None, :, None]
        is_nan = terms.isnan()
        negated = terms.neg().masked_fill_(is_nan | ~has_term, torch.inf).transpose(1, 2)
        among_top = _among_top(problem, negated, top_k, backend).transpose(1, 2)
        retrieved = (among_top & has_term) | is_nan
    return terms.where(retrieved, 0), retrieved


def _among_top(problem: Problem, negated: Tensor, top_k: int, backend: str) -> Tensor:
    """Which of the documents' best similarities are among their query token's top k.

    They come negated, as `[Nq, Lq, Nd]`, since torch searches only what is sorted in rising order.
    """
    documents = problem.d.rows.count
    if torch.compiler.is_compiling():  # so that one graph serves more and fewer than top_k
        negated = torch.nn.functional.pad(negated, (0, top_k), value=torch.inf)
    ranked, order = negated.sort(stable=True)
    ranked, order = ranked[..., :top_k].contiguous(), order[..., :top_k]

    # Rank `last` is retrieved, and rank `last + span` is not.
    last, span = order.new_zeros(*order.shape[:2], 1), ranked.shape[-1]
    steps = torch.arange(1, THRESHOLDS + 1, device=order.device)
    while span > 1 and documents:
        span = -(-span // (THRESHOLDS + 1))
        probes = last + span * steps
        known = probes.clamp(max=ranked.shape[-1] - 1)
        probed = ranked.gather(2, known)
        # Equal ones are not counted as higher, but those that are ranked earlier take places too.
        ties_before = known - torch.searchsorted(ranked, probed)
        fits = (probes == known) & (_count_higher(problem, -probed, backend) + ties_before < top_k)
        last = last + span * fits.sum(2, keepdim=True)
    is_early = torch.arange(ranked.shape[-1], device=order.device) <= last
    return torch.zeros_like(negated, dtype=torch.bool).scatter(2, order, is_early)[..., :documents]


def _count_higher(problem: Problem, thresholds: Tensor, backend: str) -> Tensor:
    """How many similarities in the whole batch exceed each of `[Nq, Lq, THRESHOLDS]`."""
    fold = Above(unpadded(problem.q.rows, thresholds).contiguous())
    problem, documents = problem._replace(fold=fold), problem.d.rows.count
    if torch.compiler.is_compiling():
        return run(problem, backend).token_values.sum(1)
    total = torch.zeros_like(thresholds)
    step = max(COUNTS_AT_ONCE // max(thresholds.numel(), 1), 1)
    step = step if thresholds.is_cpu else 128 * step  # a GPU needs more work for each launch
    for begin in range(0, documents, step):
        part = sliced(problem.d, begin, min(begin + step, documents))
        piece = problem._replace(d=part, pairing=Pairing(False, part.rows.count))
        total += run(piece, backend).token_values.sum(1)
    return total
