"""What hosts have in common: lists, or batches in which with no mask zero rows are padding."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from lateops import ops
from lateops._input.arguments import as_tensor, as_tokens, axes_of, is_list, is_ragged_list
from lateops.integrations.signed_tokens import carries_signs, split_signs, unmarked


class Layout(NamedTuple):
    """Which documents a query meets."""

    pairwise: bool = False
    grouped: bool = False


ALL_PAIRS = Layout()  # all of them; `[B, N, Ld, D]` counts as B * N documents
GROUPED = Layout(grouped=True)  # query b meets the N documents of group b
PAIRWISE = Layout(pairwise=True)


class HostSide(NamedTuple):
    """A tensor with its mask, or a list of items with a flat mask or none."""

    tokens: Any
    mask: Tensor | None

    @property
    def device(self) -> torch.device:
        return device_of(self.tokens)

    def to(self, device: torch.device) -> "HostSide":
        if device == self.device:
            return self
        mask = None if self.mask is None else self.mask.to(device)
        if isinstance(self.tokens, Tensor):
            return HostSide(self.tokens.to(device), mask)
        return HostSide([item.to(device) for item in self.tokens], mask)

    def ungrouped(self) -> "HostSide":
        if not isinstance(self.tokens, Tensor) or self.mask is None:
            return self
        return HostSide(self.tokens.flatten(0, -3), self.mask.flatten(0, -2))

    def weights(self) -> Tensor | None:
        """Hosts multiply by a query's mask, so a mask of floats also weighs its tokens."""
        return self.mask if self.mask is not None and self.mask.is_floating_point() else None

    def counts(self) -> Tensor:
        """Each item's real tokens, and at least one."""
        if isinstance(self.tokens, Tensor) and self.mask is not None:
            return self.mask.count_nonzero(-1).clamp(min=1)
        lengths = list(map(len, self.tokens))
        if self.mask is None:
            return torch.tensor(lengths, device=self.device).clamp(min=1)
        return pad_sequence(list(self.mask.split(lengths)), True).count_nonzero(-1).clamp(min=1)


def device_of(tokens: Any) -> torch.device:
    first = tokens[0] if is_list(tokens) and len(tokens) else tokens
    return first.device if isinstance(first, Tensor) else torch.device("cpu")


def nonzero_rows(tokens: Tensor) -> Tensor:
    """Which rows of `[..., D]` are not all zero."""
    tokens = tokens.detach()
    if tokens.is_cpu and not torch.compiler.is_compiling():
        # A row's first element nearly always settles it, and then the rest need not be read.
        is_real = tokens[..., 0] != 0
        doubtful = (~is_real).nonzero(as_tuple=True)
        if 4 * len(doubtful[0]) <= is_real.numel():
            return is_real.index_put_(doubtful, _any_nonzero(tokens[doubtful]))
    return _any_nonzero(tokens)


def _any_nonzero(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=-1) != 0  # far faster than rows.any(-1)


def host_side(name: str, tokens: Any, mask: Any, padded_items: bool = False) -> HostSide:
    """A host's embeddings and mask as lateops takes them. A single item becomes a batch of one.

    With `padded_items`, zero rows are padding in a list's items too.
    """
    if not is_ragged_list(tokens):
        tokens = _floats(name, tokens)
        tokens = tokens[None] if tokens.ndim == 2 else tokens
        if mask is None:
            return HostSide(tokens, nonzero_rows(tokens))
        return HostSide(tokens, _padded_mask(name, mask, tokens.shape[:-1]).to(tokens.device))
    items = [
        item if type(item) is Tensor and item.is_floating_point() else _floats(name, item)
        for item in tokens
    ]
    if not items or (mask is None and not padded_items):
        return HostSide(items, None)
    if mask is None:
        return HostSide(items, torch.cat([nonzero_rows(item) for item in items]))
    lengths = torch.tensor(list(map(len, items)))
    mask = _padded_mask(name, mask, (len(items), int(lengths.max())))
    is_row = torch.arange(mask.shape[1]) < lengths[:, None]
    return HostSide(items, mask[is_row.to(mask.device)].to(items[0].device))


def _floats(name: str, value: Any) -> Tensor:
    tokens = as_tokens(name, value)
    return tokens if tokens.is_floating_point() else tokens.float()


def _padded_mask(name: str, mask: Any, shape: tuple[int, ...]) -> Tensor:
    """It may be one row for all items, or a list of rows that stop where their padding starts."""
    name = f"{name}_mask"
    if is_list(mask) and axes_of(mask) == 2:
        mask = pad_sequence([as_tensor(name, row) for row in mask], batch_first=True)
        mask = pad(mask, (0, max(shape[-1] - mask.shape[1], 0)))
    mask = as_tensor(name, mask)
    try:
        return mask.expand(shape)
    except RuntimeError as error:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(mask.shape)}") from error


def score(
    q: Any,
    d: Any,
    q_mask: Any,
    d_mask: Any,
    layout: Layout,
    *,
    mean: bool = False,
    device: Any = None,
    empty_score: float = ops.EMPTY_SCORE,
    signed: bool = False,
) -> Tensor:
    """Float32 MaxSim, or Signed MaxSim for a signed model's embeddings.

    It is computed on `device`, and returned on the documents'. As in the hosts, `mean` divides an
    empty document's score too.
    """
    if carries_signs(q) or carries_signs(d):
        q, d, signed = unmarked(q), unmarked(d), True
    documents = host_side("d", d, d_mask)
    has_groups = isinstance(documents.tokens, Tensor) and documents.tokens.ndim == 4
    if layout.grouped and not has_groups:
        raise ValueError("distillation scores need documents of shape [B, N, Ld, D]")
    home = documents.device
    device = home if device is None else torch.device(device)
    queries = host_side("q", q, q_mask, padded_items=has_groups).to(device)
    documents = (documents if layout.grouped else documents.ungrouped()).to(device)

    scores = _sums(queries, documents, signed, pairwise=layout.pairwise, empty_score=empty_score)
    if mean:
        scores = scores / (queries.counts() if layout.pairwise else queries.counts()[:, None])
    return scores.to(home, torch.float32)


def _sums(q: HostSide, d: HostSide, signed: bool, **options: Any) -> Tensor:
    weights = q.weights()
    if not signed:
        return ops.maxsim(q.tokens, d.tokens, q.mask, d.mask, q_weight=weights, **options)
    (q_tokens, q_sign), (d_tokens, d_sign) = split_signs(q.tokens), split_signs(d.tokens)
    if weights is not None:
        q_sign = weights * (q_sign if isinstance(q_sign, Tensor) else torch.cat(q_sign))
    return ops.signed_maxsim(
        q_tokens, d_tokens, q.mask, d.mask, q_sign=q_sign, d_sign=d_sign, **options
    )


def xtr_sides(q: Any, d: Any, q_mask: Any, d_mask: Any) -> tuple[Tensor, Tensor, Any, Any]:
    """The first four arguments of lateops' XTR, from batches; groups of documents are flattened."""
    documents = host_side("d", _floats("d", d), d_mask).ungrouped()
    queries = host_side("q", _floats("q", q), q_mask).to(documents.device)
    tokens, weights = queries.tokens, queries.weights()
    if weights is not None:  # a positive factor does not change what a token retrieves
        tokens = tokens * weights[..., None].to(tokens.dtype)
    return tokens, documents.tokens, queries.mask, documents.mask


def own_groups(scores: Tensor, groups: int) -> Tensor:
    """From all pairs `[B, B * N]`, each query's scores for its own group, `[B, N]`."""
    if len(scores) != groups:
        raise ValueError(f"expected a group of documents for each of {len(scores)} queries")
    return scores.unflatten(1, (groups, -1)).diagonal().T
