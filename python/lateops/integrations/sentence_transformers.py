"""Scorers for sentence-transformers' losses and evaluators, and kernels for `model.similarity`.

With no mask, zero rows are padding. `chunk_elements` is accepted and unused: nothing needs chunks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lateops import ops
from lateops.integrations.conventions import score


def _scorer(name: str, layout: str, description: str) -> Callable[..., Tensor]:
    def scorer(
        queries_embeddings: Any,
        documents_embeddings: Any,
        queries_mask: Any = None,
        documents_mask: Any = None,
        chunk_elements: int | None = None,
        length_normalize: bool = False,
    ) -> Tensor:
        sides = (queries_embeddings, documents_embeddings, queries_mask, documents_mask)
        return score(*sides, layout, length_normalize)

    # The host pickles scorers, and names them in model cards.
    scorer.__name__ = scorer.__qualname__ = name
    scorer.__doc__ = description
    return scorer


colbert_scores = _scorer(
    "colbert_scores", "all", "For contrastive losses: documents `[B, N, Ld, D]` give `[Q, B * N]`."
)
colbert_kd_scores = _scorer(
    "colbert_kd_scores", "grouped", "For distillation: documents `[B, N, Ld, D]` give `[B, N]`."
)
colbert_scores_pairwise = _scorer(
    "colbert_scores_pairwise", "pairwise", "For pairs and triplets: B of each give `[B]`."
)


def maxsim(
    a: Any,
    b: Any,
    a_mask: Any = None,
    b_mask: Any = None,
    chunk_elements: int | None = None,
    length_normalize: bool = False,
    device: Any = None,
) -> Tensor:
    """For evaluators' `score_functions`: all pairs, given on the documents' device."""
    return score(a, b, a_mask, b_mask, "all", length_normalize, device)


class STMaxSim(nn.Module):
    def forward(self, a: Tensor, b: Tensor, a_mask: Tensor | None, b_mask: Tensor | None) -> Tensor:
        return ops.maxsim(a, b, a_mask, b_mask)


class STMaxSimPairwise(nn.Module):
    def forward(self, a: Tensor, b: Tensor, a_mask: Tensor | None, b_mask: Tensor | None) -> Tensor:
        return ops.maxsim(a, b, a_mask, b_mask, pairwise=True)


@dataclass(frozen=True)
class _InstalledLayer:
    """What the `kernels` package calls a repository, for a layer that needs no download."""

    layer: type[nn.Module]

    @property
    def layer_name(self) -> str:
        return self.layer.__name__

    def load(self) -> type[nn.Module]:
        return self.layer


def kernel_config() -> Any:
    """For `MultiVectorEncoder(..., kernel_config=kernel_config())`, from version 6.3 on."""
    from transformers import KernelConfig

    devices = ("cpu", "cuda", "rocm")
    layers = (STMaxSim, STMaxSimPairwise)
    mapping = {layer.__name__: dict.fromkeys(devices, _InstalledLayer(layer)) for layer in layers}
    return KernelConfig(mapping, inherit_mapping=False)
