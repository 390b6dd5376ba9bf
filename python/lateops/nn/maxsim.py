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
    """`lateops.maxsim` as a layer with fixed options. A call takes the rest of its arguments.

    Args:
        normalize, reduce, empty_score, backend: As in `lateops.maxsim`.

    Example:
        >>> import torch, lateops
        >>> q, d = torch.randn(4, 32, 64), torch.randn(6, 90, 64)
        >>> layer = lateops.nn.MaxSim(normalize=True)
        >>> layer(q, d).shape
        torch.Size([4, 6])
    """

    def forward(self, q: ops.Tokens, d: ops.Tokens, *masks: Any, **arguments: Any) -> Tensor:
        """Calls `lateops.maxsim`.

        Args:
            q: Queries `[Nq, Lq, D]`, or any other layout of the op.
            d: Documents `[Nd, Ld, D]`, likewise.
            *masks: `q_mask` and `d_mask`.
            **arguments: The op's keywords, which override the layer's own.

        Returns:
            Scores `[Nq, Nd]`.

        Example:
            >>> import torch, lateops
            >>> lateops.nn.MaxSim()(torch.eye(2), torch.eye(2), [1, 0])
            tensor(1.)
        """
        return ops.maxsim(q, d, *masks, **{**self.options, **arguments})


class SignedMaxSim(_WithOptions):
    """`lateops.signed_maxsim` as a layer with fixed options. A call takes its other arguments.

    Args:
        normalize, reduce, empty_score, backend: As in `lateops.maxsim`.

    Example:
        >>> import torch, lateops
        >>> q, d = torch.randn(4, 32, 64), torch.randn(6, 90, 64)
        >>> layer = lateops.nn.SignedMaxSim(normalize=True)
        >>> layer(q, d, q_sign=torch.randn(4, 32), d_sign=torch.randn(6, 90)).shape
        torch.Size([4, 6])
    """

    def forward(self, q: ops.Tokens, d: ops.Tokens, *masks: Any, **arguments: Any) -> Tensor:
        """Calls `lateops.signed_maxsim`.

        Args:
            q: Queries `[Nq, Lq, D]`, or any other layout of the op.
            d: Documents `[Nd, Ld, D]`, likewise.
            *masks: `q_mask` and `d_mask`.
            **arguments: The op's keywords, which override the layer's own.

        Returns:
            Scores `[Nq, Nd]`.

        Example:
            >>> import torch, lateops
            >>> lateops.nn.SignedMaxSim()(torch.eye(2), torch.eye(2), q_sign=[1, -3], d_sign=[1, 1])
            tensor(-2.)
        """
        return ops.signed_maxsim(q, d, *masks, **{**self.options, **arguments})


class SignHead(nn.Module):
    """A small MLP that gives each token its sign for Signed MaxSim, which is any real number.

    Signs start near 1, where Signed MaxSim is MaxSim, so a trained encoder keeps its ranking.

    Args:
        hidden: The size of a token's hidden state.
        width: The size of the MLP's inner layer.

    Example:
        >>> import torch, lateops
        >>> lateops.nn.SignHead(64)(torch.randn(4, 32, 64)).shape
        torch.Size([4, 32])
    """

    def __init__(self, hidden: int, width: int = 128) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(hidden, width), nn.Linear(width, 1)
        nn.init.normal_(self.outer.weight, std=0.01 / width**0.5)
        nn.init.ones_(self.outer.bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        """The signs `[...]` of `hidden_states`, which are `[..., hidden]`.

        Example:
            >>> import torch, lateops
            >>> lateops.nn.SignHead(64)(torch.randn(3, 64)).round().tolist()
            [1.0, 1.0, 1.0]
        """
        return self.outer(nn.functional.gelu(self.inner(hidden_states))).squeeze(-1)
