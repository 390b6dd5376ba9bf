"""What a corpus's searches give back."""

from typing import NamedTuple

from torch import Tensor


class Hit(NamedTuple):
    """A document that `Corpus.search` found.

    Args:
        id: The document's id.
        score: Its score for the query.

    Example:
        >>> import torch, lateops
        >>> lateops.Corpus(torch.ones(1, 1, 2), ids=["a"]).search(torch.ones(1, 2), 1)
        [Hit(id='a', score=2.0)]
    """

    id: int | str
    score: float


class Explanation(NamedTuple):
    """How a document earned its score, from `Corpus.explain`.

    Args:
        terms: `[Lq]` or `[Nq, Lq]`: each query token's share of the score, and 0 if it has none.
        tokens: Shaped alike: the row of `corpus[id]` that each one matched, and -1 if none.

    Example:
        >>> import torch, lateops
        >>> lateops.Corpus(torch.eye(2)[None]).explain(torch.tensor([[0.0, 3.0]]), 0)
        Explanation(terms=tensor([3.]), tokens=tensor([1]))
    """

    terms: Tensor
    tokens: Tensor
