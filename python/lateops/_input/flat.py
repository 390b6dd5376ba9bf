"""Checks the flat arguments of the torch ops, and makes a problem of them again."""

from typing import Any

import torch

from lateops._core.codecs import BFLOAT16, CODECS, FLOAT16, FLOAT32, product_of
from lateops._core.folds import FOLDS, Ceiling, Fold
from lateops._core.limits import THRESHOLDS
from lateops._core.problem import Pairing, Problem, Side
from lateops._input.arguments import as_integers, as_reals, require_shape
from lateops._input.calls import describe
from lateops.bits import Bits
from lateops.packed import Packed


def read_flat(flat: dict[str, Any]) -> Problem:
    fold, listed, candidates = _read_fold(flat), flat["listed"], flat["candidates"]
    problem, _ = describe(
        fold,
        _tokens(flat, "q"),
        _tokens(flat, "d"),
        flat["q_mask"],
        flat["d_mask"],
        pairwise=listed and candidates is None and flat["d_values"].ndim != 4,
        candidates=candidates if listed else None,
        q_weight=flat["q_weight"],
        d_weight=flat["d_weight"],
        normalize=flat["normalize"],
        per_token=flat["per_token"],
        empty_score=flat["empty_score"],
    )
    q, d, device = problem.q, problem.d, problem.q.values.device
    if candidates is not None and not listed:
        shared = as_integers("candidates", candidates, device)
        if shared.ndim != 1 or problem.pairing.listed:
            raise ValueError(
                "candidates that all queries share must have shape [C], and d no groups"
            )
        problem = problem._replace(pairing=Pairing(False, shared.shape[0], shared))
    product = CODECS.get(flat["product"])
    natural = product_of(q.codec, d.codec, fold.takes_integers and not problem.normalize)
    if product is None or product not in (natural, FLOAT32, FLOAT16, BFLOAT16):
        raise ValueError(f"these tokens cannot be multiplied as {flat['product']!r}")
    return problem._replace(fold=_with_thresholds_checked(problem.fold, q), product=product)


def _tokens(flat: dict[str, Any], side: str) -> Any:
    values, offsets, length = (flat[f"{side}_{name}"] for name in ("values", "offsets", "length"))
    codec = CODECS.get(flat[f"{side}_codec"])
    if codec is None or codec.dtype is not values.dtype:
        raise TypeError(f"{side} is {values.dtype}, which is not the codec {flat[f'{side}_codec']}")
    tokens = values if offsets is None else Packed(values, offsets, length)
    return Bits(tokens) if codec.bits == 1 else tokens


def _read_fold(flat: dict[str, Any]) -> Fold:
    kind = FOLDS.get(flat["fold"])
    if kind is None or kind is Ceiling:  # which needs a corpus's codes
        raise ValueError(f"the ops have no fold {flat['fold']!r}")
    if flat["d_weight"] is not None and not kind.takes_d_weight:
        raise ValueError(f"the fold {kind.name!r} takes no d_weight")
    for name in ("mu", "sigma", "thresholds"):
        if (flat[name] is not None) != (name in kind.parameters):
            raise ValueError(f"the fold {kind.name!r} takes {kind.parameters}, but {name} differs")
    return kind(*[flat[name] for name in kind.parameters])


def _with_thresholds_checked(fold: Fold, q: Side) -> Fold:
    if fold.thresholds is not None:
        thresholds = as_reals("thresholds", fold.thresholds, q.values.device, torch.float32)
        require_shape("thresholds", thresholds, (*q.rows.token_shape, THRESHOLDS))
        fold = fold.replaced(thresholds=thresholds)
    return fold
