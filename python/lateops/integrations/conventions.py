"""What hosts have in common: lists, or batches in which with no mask zero rows are padding."""

from typing import Any

import torch
from torch import Tensor

from lateops import ops
from lateops._input.arguments import as_tensor, is_ragged_list


def nonzero_rows(tokens: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tokens.detach(), dim=-1) != 0  # far faster than tokens.any(-1)


def host_side(name: str, tokens: Any, mask: Any) -> tuple[Any, Any]:
    """A host's embeddings and mask as lateops takes them. A single item becomes a batch of one."""
    if is_ragged_list(tokens):
        if mask is not None:  # which is as wide as the longest item
            mask = [row[: len(item)] for row, item in zip(mask, tokens, strict=True)]
        return tokens, mask
    tokens = as_tensor(name, tokens)
    tokens = tokens if tokens.is_floating_point() else tokens.float()
    mask = (
        nonzero_rows(tokens) if mask is None else as_tensor(f"{name}_mask", mask).to(tokens.device)
    )
    if tokens.ndim == 2:
        tokens = tokens[None]
    return tokens, mask.expand(tokens.shape[:-1])


def moved(side: tuple[Any, Any], device: Any) -> tuple[Any, Any]:
    def move(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [move(item) for item in value]
        return None if value is None else torch.as_tensor(value, device=device)

    return move(side[0]), move(side[1])


def device_of(tokens: Any) -> torch.device:
    first = tokens[0] if isinstance(tokens, (list, tuple)) and tokens else tokens
    return first.device if isinstance(first, Tensor) else torch.device("cpu")


def score(
    q: Any, d: Any, q_mask: Any, d_mask: Any, layout: str, mean: bool = False, device: Any = None
) -> Tensor:
    """MaxSim on `device`, by default the documents', where the result always ends up.

    `layout` is "all", which flattens documents `[B, N, Ld, D]` to B * N; "grouped"; or "pairwise".
    """
    queries, documents = host_side("q", q, q_mask), host_side("d", d, d_mask)
    home = device_of(documents[0])
    device = home if device is None else torch.device(device)
    queries = moved(queries, device)
    d, d_mask = documents if device == home else moved(documents, device)
    if layout == "all" and isinstance(d, Tensor):
        d, d_mask = d.flatten(0, -3), d_mask.flatten(0, -2)
    elif layout == "grouped" and getattr(d, "ndim", 0) != 4:
        raise ValueError("distillation scores need documents of shape [B, N, Ld, D]")
    options: Any = {"pairwise": layout == "pairwise", "reduce": "mean" if mean else "sum"}
    return ops.maxsim(queries[0], d, queries[1], d_mask, **options).to(home)
