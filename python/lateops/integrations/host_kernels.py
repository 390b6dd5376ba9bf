"""lateops as the kernels behind sentence-transformers' `model.similarity` and default losses."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import KernelConfig

from lateops.integrations.conventions import ALL_PAIRS, PAIRWISE, score


class _MaxSim(nn.Module):
    def forward(self, a: Tensor, b: Tensor, a_mask: Tensor | None, b_mask: Tensor | None) -> Tensor:
        return score(a, b, a_mask, b_mask, ALL_PAIRS)


class _MaxSimPairwise(nn.Module):
    def forward(self, a: Tensor, b: Tensor, a_mask: Tensor | None, b_mask: Tensor | None) -> Tensor:
        return score(a, b, a_mask, b_mask, PAIRWISE)


@dataclass(frozen=True)
class _InstalledLayer:
    """What the `kernels` package calls a repository, for a layer that needs no download."""

    layer: type[nn.Module]

    @property
    def layer_name(self) -> str:
        return self.layer.__name__

    def load(self) -> type[nn.Module]:
        return self.layer


class _OnlyListedKernels(KernelConfig):
    """Leaves the encoder's own layers as they are, without the warning for each of them."""

    def create_compatible_mapping(self, model: nn.Module, compile: bool = False) -> None:
        super().create_compatible_mapping(model, compile)
        self.store_registered_layer_names(model)
        for name in self.registered_layer_names.values():
            self.kernel_mapping.setdefault(name, {})  # a kernel for no device


def kernel_config() -> Any:
    """Makes a model's `similarity`, and its losses by default, use lateops.

    It needs `sentence-transformers[kernels]` 6.3 or later, and downloads nothing.

    Returns:
        A value for the `kernel_config` argument of `MultiVectorEncoder`.

    Example:
        >>> model = MultiVectorEncoder(name, kernel_config=kernel_config())  # doctest: +SKIP
    """
    layers = {"STMaxSim": _MaxSim, "STMaxSimPairwise": _MaxSimPairwise}
    mapping = {
        name: dict.fromkeys(("cpu", "cuda", "rocm"), _InstalledLayer(layer))
        for name, layer in layers.items()
    }
    return _OnlyListedKernels(mapping, inherit_mapping=False)
