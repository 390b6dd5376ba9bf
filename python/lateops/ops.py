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

from lateops._core.dispatch import run
from lateops._core.folds import MAX, Counts, LogSumExp
from lateops._core.padding import padded, real_tokens
from lateops._input.arguments import as_number
from lateops._input.calls import Axes, describe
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
    """ColBERT's score: sum_i w_i max_j s_ij.

    Queries `[Nq, Lq, D]` against documents `[Nd, Ld, D]` give `[Nq, Nd]`; against `[Nq, C, Ld, D]`,
    or with `candidates` `[Nq, C]`, they give `[Nq, C]`; with `pairwise=True`, `[Nq]`. Either side
    may be a list, a jagged tensor or `Packed`. A non-zero mask entry marks a real token.

    `normalize` takes cosines. `reduce="mean"` divides by the number of real query tokens. A
    document with no real token scores `empty_score`.
    """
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
        empty_score=as_number("empty_score", empty_score),
    )
    return _drop(run(problem, backend).scores, axes)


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

    The signs are any reals, shaped like the masks. They play no part in choosing the match, and
    they get gradients. Everything else is as in `maxsim`.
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
    return _drop(run(problem, backend).scores, axes)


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
    """MaxSim with a soft maximum: sum_i t log sum_j exp(s_ij / t), at temperature t.

    Everything else is as in `maxsim`.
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
    return _drop(run(problem, backend).scores, axes)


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
    """Each query token's term of MaxSim, or with signs of Signed MaxSim."""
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
        signs = padded(queries.rows, queries.weight).where(real_tokens(queries), 0)
        terms = terms * signs[:, None]
    return _drop(terms, axes)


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

    Both add an axis Lq to the shape of `maxsim`, and hold (0, -1) where there is no match. Rows
    count from the document's first, masked ones included. Neither has gradients.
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
        index = (winners.long() + 1) % 65536 - 1  # unsigned, except that -1 stays
        return _drop(similarity, axes), _drop(index, axes)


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

    It adds the axes Lq and K to the shape of `maxsim`. `mu` and `sigma` are `[K]`, default to
    K-NRM's eleven kernels, and get gradients.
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
    return _drop(run(problem, backend).token_values, axes)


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

    It adds an axis K to the shape of `maxsim`.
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
    return _drop(run(problem, backend).scores, axes)


def _drop(result: Tensor, axes: Axes) -> Tensor:
    return result if axes is None else result[axes]
