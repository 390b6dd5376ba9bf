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

from lateops.arguments import as_number
from lateops.dispatch import run
from lateops.layouts import Axes, describe
from lateops.packed import Packed
from lateops.problem import COUNTS, LOGSUMEXP, MAX, Options

Numbers = Tensor | np.ndarray | Sequence[Any]
Tokens = Numbers | Packed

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
    options = max_options(MAX, normalize, empty_score)
    problem, axes = describe(
        options, q, d, q_mask, d_mask, pairwise, candidates, q_weight=q_weight, reduce=reduce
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
    options = max_options(MAX, normalize, empty_score)
    problem, axes = describe(
        options, q, d, q_mask, d_mask, pairwise, candidates, q_sign, d_sign, "sign", reduce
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
    options = max_options(LOGSUMEXP, normalize, empty_score, temperature)
    problem, axes = describe(options, q, d, q_mask, d_mask, pairwise, candidates, reduce=reduce)
    return _drop(run(problem, backend).scores, axes)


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
        options = Options(MAX, True, bool(normalize))
        problem, axes = describe(options, q, d, q_mask, d_mask, pairwise, candidates)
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
    options = Options(COUNTS, True, True)
    problem, axes = describe(
        options, q, d, q_mask, d_mask, pairwise, candidates, mu=mu, sigma=sigma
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
    options = Options(COUNTS, False, True, shift=shift, floor=floor)
    problem, axes = describe(
        options, q, d, q_mask, d_mask, pairwise, candidates, q_weight, mu=mu, sigma=sigma
    )
    return _drop(run(problem, backend).scores, axes)


def max_options(fold: str, normalize: bool, empty: float, temperature: float = 1.0) -> Options:
    empty = as_number("empty_score", empty)
    return Options(fold, False, bool(normalize), empty, 0.0, 0.0, temperature)


def _drop(result: Tensor, axes: Axes) -> Tensor:
    return result if axes is None else result[axes]
