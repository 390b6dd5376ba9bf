"""nDCG@10 of a matrix of scores, through ir-measures."""

from collections.abc import Sequence

import ir_measures
from beir_folder import Judgements
from torch import Tensor


def ndcg(judgements: Judgements, names: Sequence[str], scores: Tensor, ids: Tensor) -> float:
    """Row n holds the scores and the indices into `names` of what the nth judged query found."""
    run = {
        query: {names[n]: score for n, score in zip(found, values, strict=True)}
        for query, values, found in zip(judgements, scores.tolist(), ids.tolist(), strict=True)
    }
    measure = ir_measures.nDCG @ 10
    return ir_measures.calc_aggregate([measure], judgements, run)[measure]


def ndcg_of_matrix(relevant: Tensor, scores: Tensor) -> float:
    """For `[queries, documents]` of Booleans, and of scores."""
    judgements = {
        str(n): dict.fromkeys(map(str, row.nonzero().flatten().tolist()), 1)
        for n, row in enumerate(relevant)
    }
    return ndcg(
        judgements, list(map(str, range(scores.shape[1]))), *scores.topk(min(10, scores.shape[1]))
    )
