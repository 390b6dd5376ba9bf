"""Token embeddings that carry their signs.

sentence-transformers hands one tensor from a model to its losses, caches and evaluators, so a sign
must travel inside its token's row. A row `(w, v)` stands for the token `v / |v|` with the sign
`w / |v|`. Normalising the row again changes neither, and truncating it keeps the sign's column.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor

from lateops import ops
from lateops._input.arguments import as_tokens, is_list, is_ragged_list

# How sentence-transformers' MaxSim multiplies its two sides, and whether that is pair by pair.
_HOST_EQUATIONS = {"ash,bth->abst": False, "bsh,bth->bst": True}
_PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm"}
_ADVICE = (
    "has a sign in the first column of each token. Score it with model.similarity, or pass "
    "**model.query_arguments(texts) and **model.document_arguments(texts), or call split_signs"
)


class SignedTokens(Tensor):
    """A tensor `[..., 1 + D]` of signed rows, as `SignedMultiVectorEncoder` returns them.

    sentence-transformers' own `maxsim`, which some of its evaluators call whatever the model,
    scores these with Signed MaxSim. Other matrix products would ignore the signs, and raise.

    Example:
        >>> import torch
        >>> from lateops.integrations.signed_tokens import SignedTokens, split_signs
        >>> rows = torch.tensor([[-1.0, 0.0, 2.0]]).as_subclass(SignedTokens)
        >>> split_signs(rows)
        (tensor([[0., 1.]]), tensor([-0.5000]))
    """

    lateops_refusal = _ADVICE

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.einsum and args[0] in _HOST_EQUATIONS:
            return _Similarities(args[1], args[2], pairwise=_HOST_EQUATIONS[args[0]])
        if func is torch.bmm and len(args[0]) == 1:  # all pairs, from version 6.4 on
            return _FlatSimilarities(args[0][0], args[1][0].T, pairwise=False)
        if func is torch.einsum or _multiplies_others(func, args):
            raise ValueError(f"A SignedTokens tensor {_ADVICE}")
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, (SignedTokens, tuple, list)) and not _truncates(func, args):
            return _plain_unless_rows(result, _width([*args, *(kwargs or {}).values()]))
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "SignedTokens":
        # The memo goes by id, and this keeps the plain view alive so that no other gets its id.
        return copy.deepcopy(self.as_subclass(Tensor), memo).as_subclass(SignedTokens)


torch.serialization.add_safe_globals([SignedTokens])


def _multiplies_others(func: Callable[..., Any], args: Any) -> bool:
    """Token pooling clusters a document by its product with itself, which is harmless."""
    return getattr(func, "__name__", "") in _PRODUCTS and len(set(map(Tensor.data_ptr, args))) > 1


def _truncates(func: Callable[..., Any], args: Any) -> bool:
    """Whether it is `rows[..., :n]`."""
    if func is not Tensor.__getitem__ or not isinstance(args[1], tuple) or not args[1]:
        return False
    return isinstance(last := args[1][-1], slice) and not last.start and last.step is None


def _width(value: Any) -> int | None:
    """That of the first signed rows in nested lists."""
    if isinstance(value, (tuple, list)):
        return next(filter(None, map(_width, value)), None)
    return value.as_subclass(Tensor).shape[-1] if isinstance(value, SignedTokens) else None


def _plain_unless_rows(value: Any, width: int | None) -> Any:
    """Masks, norms and scores that were computed from signed rows are ordinary tensors."""
    if isinstance(value, (tuple, list)):
        return type(value)([_plain_unless_rows(item, width) for item in value])
    if not isinstance(value, SignedTokens):
        return value
    plain = value.as_subclass(Tensor)
    return value if plain.is_floating_point() and plain.shape[-1:] == (width,) else plain


class _Maxima(NamedTuple):
    values: Tensor


@dataclass
class _Similarities:
    """Stands for the grid of similarities in the host's MaxSim, which masks it and takes maxima.

    It can do nothing else, so a host that does anything else gets an error and not a wrong score.
    """

    q: Tensor
    d: Tensor
    pairwise: bool
    d_mask: Tensor | None = field(default=None, init=False)
    dtype = torch.float32

    def masked_fill_(self, is_padding: Tensor, _lowest: float) -> None:
        self.d_mask = ~is_padding.reshape(self.d.shape[:-1])

    def max(self, dim: int) -> _Maxima:
        if dim != -1:
            raise ValueError(f"A SignedTokens tensor {_ADVICE}")
        (q, q_sign), (d, d_sign) = split_signs(self.q), split_signs(self.d)
        options: Any = {"q_sign": q_sign, "d_sign": d_sign, "pairwise": self.pairwise}
        return _Maxima(ops.token_scores(q, d, None, self.d_mask, **options))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A SignedTokens tensor {_ADVICE}")


class _FlatSimilarities(_Similarities):
    """The same for all tokens in one matrix, which the host then views as `[Nq, Lq, Nd, Ld]`."""

    def view(self, queries: int, q_length: int, documents: int, d_length: int) -> Self:
        self.q = self.q.unflatten(0, (queries, q_length))
        self.d = self.d.unflatten(0, (documents, d_length))
        if self.d_mask is not None:
            self.d_mask = self.d_mask.view(documents, d_length)
        return self

    def max(self, dim: int) -> _Maxima:
        if self.q.ndim != 3:
            raise ValueError(f"A SignedTokens tensor {_ADVICE}")
        return _Maxima(super().max(dim).values.transpose(1, 2))


def carries_signs(embeddings: Any) -> bool:
    """Whether a tensor, or the first item of a list, is `SignedTokens`."""
    while is_list(embeddings) and len(embeddings):
        embeddings = embeddings[0]
    return isinstance(embeddings, SignedTokens)


def unmarked(embeddings: Any) -> Any:
    """The same rows, in a tensor or in nested lists, as ordinary tensors."""
    if is_list(embeddings) and carries_signs(embeddings):
        return [unmarked(item) for item in embeddings]
    return embeddings.as_subclass(Tensor) if isinstance(embeddings, SignedTokens) else embeddings


def split_signs(embeddings: Any) -> tuple[Any, Any]:
    """Takes a signed model's embeddings apart, into what lateops' ops and `Corpus` take.

    Args:
        embeddings: `[..., 1 + D]`, or a list of `[length, 1 + D]`; tensors or NumPy arrays.

    Returns:
        Unit tokens `[..., D]` and float32 signs `[...]`, or a list of each. Both have gradients.

    Example:
        >>> import torch
        >>> from lateops.integrations.sentence_transformers import split_signs
        >>> tokens, signs = split_signs([torch.tensor([[-5.0, 3.0, 4.0]])])
        >>> tokens, signs
        ([tensor([[0.6000, 0.8000]])], [tensor([-1.])])
    """
    embeddings = unmarked(embeddings)
    if is_ragged_list(embeddings):
        items = [split_signs(item) for item in embeddings]
        return [tokens for tokens, _ in items], [signs for _, signs in items]
    rows = as_tokens("embeddings", embeddings)
    signs, vectors = rows[..., 0].float(), rows[..., 1:].float()
    lengths = torch.linalg.vector_norm(vectors, dim=-1).clamp(min=1e-12)
    dtype = rows.dtype if rows.is_floating_point() else torch.float32
    return (vectors / lengths[..., None]).to(dtype), signs / lengths
