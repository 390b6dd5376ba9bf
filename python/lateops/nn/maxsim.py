"""MaxSim and Signed MaxSim as layers."""

from typing import Any

from torch import Tensor, nn

from lateops import ops


class _WithOptions(nn.Module):
    def __init__(
        self,
        normalize: bool = False,
        reduce: str = "sum",
        empty_score: float = ops.EMPTY_SCORE,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.options: dict[str, Any] = {
            "normalize": normalize,
            "reduce": reduce,
            "empty_score": empty_score,
            "backend": backend,
        }

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


class MaxSim(_WithOptions):
    """`lateops.maxsim` with fixed options. Calls take the rest of its arguments."""

    def forward(self, q: ops.Tokens, d: ops.Tokens, *masks: Any, **arguments: Any) -> Tensor:
        return ops.maxsim(q, d, *masks, **{**self.options, **arguments})


class SignedMaxSim(_WithOptions):
    """`lateops.signed_maxsim` with fixed options. Calls take the rest, the signs among them."""

    def forward(self, q: ops.Tokens, d: ops.Tokens, *masks: Any, **arguments: Any) -> Tensor:
        return ops.signed_maxsim(q, d, *masks, **{**self.options, **arguments})


class SignHead(nn.Module):
    """Hidden states `[..., hidden]` to one real weight per token, `[...]`.

    Weights start near 1, where Signed MaxSim is MaxSim, so a trained encoder keeps its ranking.
    """

    def __init__(self, hidden: int, width: int = 128) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(hidden, width), nn.Linear(width, 1)
        nn.init.normal_(self.outer.weight, std=0.01 / width**0.5)
        nn.init.ones_(self.outer.bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.outer(nn.functional.gelu(self.inner(hidden_states))).squeeze(-1)
