"""The public ops. docs/api.md gives their layouts, masks and numerical guarantees in full.

Throughout, s_ij is the inner product of query token i and document token j, or their cosine, and
i and j run over real tokens only.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lateops._core import repeats
from lateops._core.dispatch import run
from lateops._core.folds import MAX, Counts, LogSumExp
from lateops._core.padding import padded_weights
from lateops._core.problem import winner_positions
from lateops._input.arguments import as_number
from lateops._input.calls import describe, without_axes
from lateops._input.per_token import require_both_signs
from lateops.bits import Bits
from lateops.packed import Packed

Numbers = Tensor | np.ndarray | Sequence[Any]
Tokens = Numbers | Packed | Bits

EMPTY_SCORE = -1e9


def maxsim(
    q: Tokens,
    d: Tokens,
    q_mask: Numbers | None = None,
    d_mask: Numbers | None = None,
    *,
    q_weight: Numbers | None = None,
    normalize: bool = False,
    reduce: str = "sum",
    empty_score: float = EMPTY_SCORE,
    pairwise: bool = False,
    candidates: Numbers | None = None,
    backend: str = "auto",
) -> Tensor:
    """ColBERT's score: sum_i w_i max_j s_ij, where s_ij is the inner product of two real tokens.

    Args:
        q: Queries `[Nq, Lq, D]`, or one query `[Lq, D]`. A ragged batch may be a list, `Packed`, a
            jagged tensor or an Arrow column. Tokens are floats, int8 or `Bits`.
        d: Documents `[Nd, Ld, D]` in the same forms, or `[Nq, C, Ld, D]` for C of each query's own.
        q_mask: `[Nq, Lq]`, non-zero for a real token. For ragged queries it is `[T]`, or a list.
        d_mask: The same for the documents.
        q_weight: The weights w_i, shaped like `q_mask`. By default all are 1.
        normalize: Whether s_ij is the cosine.
        reduce: "sum", or "mean" to divide by the number of real query tokens.
        empty_score: The score of a document with no real token.
        pairwise: Whether query n meets only document n.
        candidates: Integers `[Nq, C]`, the documents that each query meets. -1 is an empty one.
        backend: "auto", "cpu", "triton", "cuda" or "reference".

    Returns:
        Float32 scores with gradients: `[Nq, Nd]`, `[Nq, C]`, or `[Nq]` if `pairwise`. A single
        query or document has no axis.

    Example:
        >>> import torch, lateops
        >>> lateops.maxsim(torch.randn(4, 32, 128), torch.randn(50, 180, 128)).shape
        torch.Size([4, 50])
    """
    key, empty_score = None, as_number("empty_score", empty_score)
    if q_weight is None and candidates is None and reduce == "sum":
        settings = (bool(normalize), empty_score, bool(pairwise), str(backend))
        key, addresses = repeats.recognise((q, d, q_mask, d_mask), settings)
        if key is not None and (scores := repeats.replay(key, addresses, q)) is not None:
            return scores
    problem, axes = describe(
        MAX,
        q,
        d,
        q_mask,
        d_mask,
        pairwise=pairwise,
        candidates=candidates,
        q_weight=q_weight,
        reduce=reduce,
        normalize=normalize,
        empty_score=empty_score,
    )
    scores = without_axes(run(problem, backend).scores, axes)
    if key is not None:
        repeats.remember(key, addresses, problem, backend, scores)
    return scores


def signed_maxsim(
    q: Tokens,
    d: Tokens,
    q_mask: Numbers | None = None,
    d_mask: Numbers | None = None,
    *,
    q_sign: Numbers,
    d_sign: Numbers,
    normalize: bool = False,
    reduce: str = "sum",
    empty_score: float = EMPTY_SCORE,
    pairwise: bool = False,
    candidates: Numbers | None = None,
    backend: str = "auto",
) -> Tensor:
    """Signed MaxSim: sum_i q_sign_i d_sign_j s_ij, at j = argmax_j s_ij.

    The signs play no part in choosing the match, so a good match can count against a document.

    Args:
        q, d, q_mask, d_mask: As in `maxsim`.
        q_sign: Any reals, shaped like `q_mask`. They get gradients.
        d_sign: The same, shaped like `d_mask`.
        normalize, reduce, empty_score, pairwise, candidates, backend: As in `maxsim`.

    Returns:
        Scores shaped as those of `maxsim`.

    Example:
        >>> import torch, lateops
        >>> tokens = torch.eye(2)
        >>> lateops.signed_maxsim(tokens, tokens, q_sign=[1, -3], d_sign=[1, 1])
        tensor(-2.)
    """
    if q_sign is None or d_sign is None:
        raise TypeError("q_sign and d_sign must both be given, got None")
    problem, axes = describe(
        MAX,
        q,
        d,
        q_mask,
        d_mask,
        pairwise=pairwise,
        candidates=candidates,
        q_weight=q_sign,
        d_weight=d_sign,
        weight_name="sign",
        reduce=reduce,
        normalize=normalize,
        empty_score=as_number("empty_score", empty_score),
    )
    return without_axes(run(problem, backend).scores, axes)


def smooth_maxsim(
    q: Tokens,
    d: Tokens,
    q_mask: Numbers | None = None,
    d_mask: Numbers | None = None,
    *,
    temperature: float = 0.1,
    normalize: bool = False,
    reduce: str = "sum",
    empty_score: float = EMPTY_SCORE,
    pairwise: bool = False,
    candidates: Numbers | None = None,
    backend: str = "auto",
) -> Tensor:
    """MaxSim with a soft maximum: sum_i t log sum_j exp(s_ij / t).

    Args:
        q, d, q_mask, d_mask: As in `maxsim`.
        temperature: The positive number t. As it falls, the score approaches MaxSim.
        normalize, reduce, empty_score, pairwise, candidates, backend: As in `maxsim`.

    Returns:
        Scores shaped as those of `maxsim`. Every real document token gets a gradient.

    Example:
        >>> import torch, lateops
        >>> lateops.smooth_maxsim(torch.eye(2), torch.eye(2), temperature=1.0)
        tensor(2.6265)
    """
    temperature = as_number("temperature", temperature)
    if not 1e-30 <= temperature <= 1e30:
        raise ValueError(f"temperature must be positive, from 1e-30 to 1e30, got {temperature}")
    problem, axes = describe(
        LogSumExp(temperature),
        q,
        d,
        q_mask,
        d_mask,
        pairwise=pairwise,
        candidates=candidates,
        reduce=reduce,
        normalize=normalize,
        empty_score=as_number("empty_score", empty_score),
    )
    return without_axes(run(problem, backend).scores, axes)


def token_scores(
    q: Tokens,
    d: Tokens,
    q_mask: Numbers | None = None,
    d_mask: Numbers | None = None,
    *,
    q_sign: Numbers | None = None,
    d_sign: Numbers | None = None,
    normalize: bool = False,
    pairwise: bool = False,
    candidates: Numbers | None = None,
    backend: str = "auto",
) -> Tensor:
    """Each query token's term of MaxSim, or with signs of Signed MaxSim, for your own reduction.

    Args:
        q, d, q_mask, d_mask: As in `maxsim`.
        q_sign, d_sign: As in `signed_maxsim`. Give both or neither.
        normalize, pairwise, candidates, backend: As in `maxsim`.

    Returns:
        The shape of `maxsim`'s scores with a last axis Lq, with gradients. It holds 0 for a masked
        query token and for an empty document.

    Example:
        >>> import torch, lateops
        >>> lateops.token_scores(torch.eye(2), torch.tensor([[3.0, 0.0], [1.0, 2.0]]))
        tensor([3., 2.])
    """
    require_both_signs(q_sign, d_sign)
    problem, axes = describe(
        MAX,
        q,
        d,
        q_mask,
        d_mask,
        pairwise=pairwise,
        candidates=candidates,
        q_weight=q_sign,
        d_weight=d_sign,
        weight_name="sign",
        normalize=normalize,
        per_token=True,
    )
    queries = problem.q
    terms = run(problem._replace(q=queries._replace(weight=None)), backend).token_values
    if queries.weight is not None:
        terms = terms * padded_weights(queries)[:, None]
    return without_axes(terms, axes)


def matches(
    q: Tokens,
    d: Tokens,
    q_mask: Numbers | None = None,
    d_mask: Numbers | None = None,
    *,
    normalize: bool = False,
    pairwise: bool = False,
    candidates: Numbers | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Each query token's best similarity, and the document row that gives it.

    Args:
        q, d, q_mask, d_mask, normalize, pairwise, candidates, backend: As in `maxsim`.

    Returns:
        `(similarity, index)`, both with the shape of `maxsim`'s scores and a last axis Lq. They
        hold (0, -1) where there is no match. Rows count from the document's first, masked ones
        included. Neither has gradients.

    Example:
        >>> import torch, lateops
        >>> lateops.matches(torch.eye(2), torch.tensor([[3.0, 0.0], [1.0, 2.0]]))
        (tensor([3., 2.]), tensor([0, 1]))
    """
    with torch.no_grad():
        problem, axes = describe(
            MAX,
            q,
            d,
            q_mask,
            d_mask,
            pairwise=pairwise,
            candidates=candidates,
            normalize=normalize,
            per_token=True,
        )
        _, similarity, winners = run(problem, backend)
        return without_axes(similarity, axes), without_axes(winner_positions(winners), axes)


def kernel_counts(
    q: Tokens,
    d: Tokens,
    q_mask: Numbers | None = None,
    d_mask: Numbers | None = None,
    *,
    mu: Numbers | None = None,
    sigma: Numbers | None = None,
    pairwise: bool = False,
    candidates: Numbers | None = None,
    backend: str = "auto",
) -> Tensor:
    """K-NRM's soft term frequencies: T_ik = sum_j exp(-(cos_ij - mu_k)^2 / (2 sigma_k^2)).

    Args:
        q, d, q_mask, d_mask: As in `maxsim`.
        mu: `[K]`, the kernels' centres. By default they are K-NRM's eleven. They get gradients.
        sigma: `[K]`, the kernels' positive widths, likewise.
        pairwise, candidates, backend: As in `maxsim`.

    Returns:
        The shape of `maxsim`'s scores with the axes Lq and K added, with gradients.

    Example:
        >>> import torch, lateops
        >>> lateops.kernel_counts(torch.randn(4, 8, 50), torch.randn(6, 30, 50)).shape
        torch.Size([4, 6, 8, 11])
    """
    problem, axes = describe(
        Counts(mu, sigma),
        q,
        d,
        q_mask,
        d_mask,
        pairwise=pairwise,
        candidates=candidates,
        normalize=True,
        per_token=True,
    )
    return without_axes(run(problem, backend).token_values, axes)


def kernel_pool(
    q: Tokens,
    d: Tokens,
    q_mask: Numbers | None = None,
    d_mask: Numbers | None = None,
    *,
    mu: Numbers | None = None,
    sigma: Numbers | None = None,
    q_weight: Numbers | None = None,
    shift: float = 0.0,
    floor: float = 1e-10,
    pairwise: bool = False,
    candidates: Numbers | None = None,
    backend: str = "auto",
) -> Tensor:
    """K-NRM's features: sum_i w_i log(max(T_ik + shift, floor)), with T from `kernel_counts`.

    Args:
        q, d, q_mask, d_mask: As in `maxsim`.
        mu, sigma: As in `kernel_counts`.
        q_weight: The weights w_i, such as IDF, shaped like `q_mask`. By default all are 1.
        shift: What is added to each count before the log.
        floor: The least value of which the log is taken.
        pairwise, candidates, backend: As in `maxsim`.

    Returns:
        The shape of `maxsim`'s scores with a last axis K, with gradients.

    Example:
        >>> import torch, lateops
        >>> lateops.kernel_pool(torch.randn(4, 8, 50), torch.randn(6, 30, 50)).shape
        torch.Size([4, 6, 11])
    """
    shift, floor = as_number("shift", shift), as_number("floor", floor)
    if not (0 <= floor < math.inf and -math.inf < shift < math.inf):
        raise ValueError(f"shift must be finite and floor not negative, got {shift} and {floor}")
    problem, axes = describe(
        Counts(mu, sigma, shift, floor),
        q,
        d,
        q_mask,
        d_mask,
        pairwise=pairwise,
        candidates=candidates,
        q_weight=q_weight,
        normalize=True,
    )
    return without_axes(run(problem, backend).scores, axes)
