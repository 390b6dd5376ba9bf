"""Folds: how a query token's similarities with one document become its values.

A fold says what it saves, how wide its result is and which backward pass it takes, and has its
formula in plain torch. Each fused backend has one policy for each, found by its `name`. A score is
sum_i w_i term(values_i).
"""

from enum import Enum
from typing import Any, ClassVar

import torch
from torch import Tensor

from lateops._core.limits import THRESHOLDS


class Backward(Enum):
    SPARSE = "sparse"  # from each token's saved winner
    DENSE = "dense"  # from each token's saved values, and the similarities computed again
    NONE = "none"


class Fold:
    name: ClassVar[str]
    backward: ClassVar[Backward] = Backward.NONE
    parameters: ClassVar[tuple[str, ...]] = ()  # the constructor's arguments
    needs_values: ClassVar[bool] = False  # whether its dense kernels read the saved values
    takes_d_weight: ClassVar[bool] = False
    takes_integers: ClassVar[bool] = False  # whether kernels have it for integer products
    needs_exact_products: ClassVar[bool] = False  # so neither autocast nor TF32 applies
    scores_empty_documents: ClassVar[bool] = False  # otherwise they get `empty_score`

    # The axes that a result has after those of the pair and the token, and their size.
    axes: tuple[int, ...] = ()
    width = 1

    # Every fold's parameters, with the values that kernels see from the folds that lack them.
    mu: Tensor | None = None
    sigma: Tensor | None = None
    thresholds: Tensor | None = None
    temperature = 1.0
    shift = 0.0
    floor = 0.0

    def replaced(self, **changes: Any) -> "Fold":
        """The same fold with other values for those of `changes` that are its parameters."""
        if not self.parameters:
            return self
        return type(self)(*[changes.get(name, getattr(self, name)) for name in self.parameters])

    def values(
        self, s: Tensor, real: Tensor, d_weight: Tensor, q_tokens: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """`[Nq, C, Lq, width]`, and the winners if it has any, from `s` of `[Nq, C, Lq, Ld]`.

        `real` and `d_weight` broadcast against `s`, and each document has a real token. `q_tokens`
        is `[Nq, Lq]`, and numbers the query tokens within their side.
        """
        raise NotImplementedError

    def term(self, values: Tensor) -> Tensor:
        return values

    def through_term(self, values: Tensor, upstream: Tensor) -> Tensor:
        """The gradient of the values, given that of their terms, which broadcasts."""
        return upstream.expand_as(values).contiguous()


class Max(Fold):
    """The best similarity, times the weight of the document token that has it."""

    name = "max"
    backward = Backward.SPARSE
    takes_d_weight = True
    takes_integers = True

    def values(
        self, s: Tensor, real: Tensor, d_weight: Tensor, q_tokens: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        best, winners = s.masked_fill(~real, -torch.inf).max(-1, keepdim=True)
        return best * d_weight.expand_as(s).gather(-1, winners), winners[..., 0]


class LogSumExp(Fold):
    name = "logsumexp"
    backward = Backward.DENSE
    parameters = ("temperature",)
    needs_values = True

    def __init__(self, temperature: float) -> None:
        self.temperature = temperature

    def values(
        self, s: Tensor, real: Tensor, d_weight: Tensor, q_tokens: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        scaled = (s / self.temperature).masked_fill(~real, -torch.inf)
        return self.temperature * scaled.logsumexp(-1, keepdim=True), None


class Counts(Fold):
    """K-NRM's soft counts under K Gaussian kernels. A term is the log of a count."""

    name = "counts"
    backward = Backward.DENSE
    parameters = ("mu", "sigma", "shift", "floor")
    needs_exact_products = True
    scores_empty_documents = True

    def __init__(self, mu: Any, sigma: Any, shift: float = 0.0, floor: float = 0.0) -> None:
        self.mu, self.sigma, self.shift, self.floor = mu, sigma, shift, floor

    @property
    def axes(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.width,)

    @property
    def width(self) -> int:  # type: ignore[override]
        assert self.mu is not None
        return self.mu.shape[0]

    def values(
        self, s: Tensor, real: Tensor, d_weight: Tensor, q_tokens: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        assert self.mu is not None and self.sigma is not None
        heights = torch.exp(-0.5 * ((s[..., None] - self.mu) / self.sigma) ** 2)
        return heights.where(real[..., None], 0).sum(-2), None

    def term(self, values: Tensor) -> Tensor:
        return (values + self.shift).clamp(min=self.floor).log()

    def through_term(self, values: Tensor, upstream: Tensor) -> Tensor:
        shifted = values + self.shift
        shifted.masked_fill_(shifted < self.floor, torch.inf)
        return torch.div(upstream, shifted, out=shifted)


class Above(Fold):
    """How many similarities exceed each of the query token's own thresholds.

    `thresholds` is contiguous float32, with the shape of the queries' mask and a last axis of
    THRESHOLDS. Kernels compute the very similarities that they do for `Max`.
    """

    name = "above"
    parameters = ("thresholds",)
    axes = (THRESHOLDS,)
    width = THRESHOLDS

    def __init__(self, thresholds: Tensor) -> None:
        self.thresholds = thresholds

    def values(
        self, s: Tensor, real: Tensor, d_weight: Tensor, q_tokens: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        assert self.thresholds is not None
        own = self.thresholds.flatten(0, -2)[q_tokens][:, None, :, None, :]
        return ((s[..., None] > own) & real[..., None]).sum(-2).to(s.dtype), None


class Ceiling(Fold):
    """The most that Signed MaxSim could score, if any token within 1 of the best might win.

    Search prunes with it. Only the fused backends have it, and only for integer products.
    """

    name = "ceiling"
    takes_d_weight = True
    takes_integers = True


MAX, CEILING = Max(), Ceiling()
FOLDS: dict[str, type[Fold]] = {f.name: f for f in (Max, LogSumExp, Counts, Above, Ceiling)}
