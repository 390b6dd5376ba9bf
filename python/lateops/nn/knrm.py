"""Kernel pooling as a layer, and the rankers K-NRM and Conv-KNRM."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lateops import ops
from lateops._input.arguments import as_mask
from lateops._input.calls import read_kernels

FEATURE_SCALE = 0.01  # keeps sums of logs out of the flat ends of tanh
NARROWEST_LEARNED = 1e-6


class KernelPooling(nn.Module):
    """`lateops.kernel_pool` with its kernels as buffers, or with `learnable` as parameters.

    They stay in float32 when the model is cast to 16 bits, which could not tell 1 from 0.999.

    Args:
        mu: `[K]`, the kernels' centres. By default they are K-NRM's eleven.
        sigma: `[K]`, the kernels' widths. If training takes one below zero, its absolute value is
            used.
        learnable: Whether `mu` and `sigma` are trained.
        shift, floor, backend: As in `lateops.kernel_pool`.

    Example:
        >>> import torch, lateops
        >>> lateops.nn.KernelPooling()(torch.randn(4, 8, 50), torch.randn(6, 30, 50)).shape
        torch.Size([4, 6, 11])
    """

    mu: Tensor
    sigma: Tensor

    def __init__(
        self,
        mu: ops.Numbers | None = None,
        sigma: ops.Numbers | None = None,
        learnable: bool = False,
        *,
        shift: float = 0.0,
        floor: float = 1e-10,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        device = next((t.device for t in (mu, sigma) if isinstance(t, Tensor)), None)
        kernels = read_kernels(mu, sigma, torch.empty(0, device=device), torch.float32)
        if not kernels[1].is_meta and not (kernels[1] > 0).all():
            raise ValueError(f"sigma must be positive, got {kernels[1].tolist()}")
        for name, values in zip(("mu", "sigma"), kernels, strict=True):
            own = values.detach().clone()
            setattr(self, name, nn.Parameter(own) if learnable else nn.Buffer(own))
        self.learnable = learnable
        self.options: dict[str, Any] = {"shift": shift, "floor": floor, "backend": backend}

    def forward(self, q: ops.Tokens, d: ops.Tokens, *masks: Any, **arguments: Any) -> Tensor:
        """Calls `lateops.kernel_pool`.

        Args:
            q: Queries `[Nq, Lq, D]`, or any other layout of the op.
            d: Documents `[Nd, Ld, D]`, likewise.
            *masks: `q_mask` and `d_mask`.
            **arguments: The op's keywords, which override the layer's own.

        Returns:
            Features `[Nq, Nd, K]`.

        Example:
            >>> import torch, lateops
            >>> q, d = torch.randn(4, 8, 50), torch.randn(4, 30, 50)
            >>> lateops.nn.KernelPooling()(q, d, pairwise=True).shape
            torch.Size([4, 11])
        """
        # An optimiser may take a width through zero. Only its square matters.
        sigma = self.sigma.abs().clamp(min=NARROWEST_LEARNED) if self.learnable else self.sigma
        return ops.kernel_pool(
            q, d, *masks, mu=self.mu, sigma=sigma, **{**self.options, **arguments}
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "KernelPooling":
        def without_narrowing(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.itemsize >= 4 else tensor.to(moved.device)

        return super()._apply(without_narrowing, recurse)

    def extra_repr(self) -> str:
        return f"kernels={len(self.mu)}, learnable={self.learnable}"


class _Ranker(nn.Module):
    def __init__(self, pooling: KernelPooling | None, poolings: int) -> None:
        super().__init__()
        self.pooling = KernelPooling() if pooling is None else pooling
        self.linear = nn.Linear(poolings * len(self.pooling.mu), 1)
        nn.init.uniform_(self.linear.weight, -0.014, 0.014)
        nn.init.zeros_(self.linear.bias)

    def score(self, features: Tensor) -> Tensor:
        """The scores `[...]` of pooled `features`, which are `[..., K]` for each pooling.

        Example:
            >>> import torch, lateops
            >>> lateops.nn.KNRM().score(torch.zeros(2, 11)).tolist()
            [0.0, 0.0]
        """
        # Not a matmul, which a 16-bit model or autocast would round, making ties.
        weighted = FEATURE_SCALE * features * self.linear.weight[0]
        return torch.tanh(weighted.sum(-1) + self.linear.bias[0])


class KNRM(_Ranker):
    """The K-NRM ranker (Xiong et al. 2017): tanh(w . 0.01 phi + b), with phi from kernel pooling.

    Args:
        pooling: The kernels. By default they are K-NRM's eleven, and fixed.

    Example:
        >>> import torch, lateops
        >>> lateops.nn.KNRM()(torch.randn(4, 8, 50), torch.randn(6, 30, 50)).shape
        torch.Size([4, 6])
    """

    def __init__(self, pooling: KernelPooling | None = None) -> None:
        super().__init__(pooling, 1)

    def forward(self, q: ops.Tokens, d: ops.Tokens, *masks: Any, **arguments: Any) -> Tensor:
        """Calls `lateops.kernel_pool`.

        Args:
            q: Queries `[Nq, Lq, D]`, or any other layout of the op.
            d: Documents `[Nd, Ld, D]`, likewise.
            *masks: `q_mask` and `d_mask`.
            **arguments: The op's keywords, which override the layer's own.

        Returns:
            Scores `[Nq, Nd]`, between -1 and 1.

        Example:
            >>> import torch, lateops
            >>> q, d = torch.randn(4, 8, 50), torch.randn(4, 30, 50)
            >>> lateops.nn.KNRM()(q, d, pairwise=True).shape
            torch.Size([4])
        """
        return self.score(self.pooling(q, d, *masks, **arguments))


class ConvKNRM(_Ranker):
    """K-NRM on every pair of n-gram sizes, for padded token embeddings (Dai et al. 2018).

    An n-gram belongs to its first token, and sees zeros wherever it reaches a masked one.

    Args:
        dim: The size of a token embedding.
        filters: The size of an n-gram's vector.
        ngrams: The n-gram sizes.
        pooling: The kernels, as for `KNRM`.

    Example:
        >>> import torch, lateops
        >>> lateops.nn.ConvKNRM(50)(torch.randn(4, 8, 50), torch.randn(6, 30, 50)).shape
        torch.Size([4, 6])
    """

    def __init__(
        self,
        dim: int,
        filters: int = 128,
        ngrams: Sequence[int] = (1, 2, 3),
        pooling: KernelPooling | None = None,
    ) -> None:
        super().__init__(pooling, len(ngrams) ** 2)
        self.convolutions = nn.ModuleList(nn.Conv1d(dim, filters, n) for n in ngrams)
        self.ngrams = tuple(ngrams)

    def forward(
        self, q: Tensor, d: Tensor, q_mask: Any = None, d_mask: Any = None, **arguments: Any
    ) -> Tensor:
        """Scores padded token embeddings.

        Args:
            q: Queries `[Nq, Lq, dim]`.
            d: Documents `[Nd, Ld, dim]`, or `[Nq, C, Ld, dim]`.
            q_mask: `[Nq, Lq]`, non-zero for a real token.
            d_mask: The same for the documents.
            **arguments: Keywords of `lateops.kernel_pool`, such as `pairwise`.

        Returns:
            Scores `[Nq, Nd]` or `[Nq, C]`, between -1 and 1.

        Example:
            >>> import torch, lateops
            >>> q, d = torch.randn(4, 8, 50), torch.randn(4, 2, 30, 50)
            >>> lateops.nn.ConvKNRM(50)(q, d).shape
            torch.Size([4, 2])
        """
        queries, documents = self._ngrams("q", q, q_mask), self._ngrams("d", d, d_mask)
        features = [
            self.pooling(a, b, q_mask, d_mask, **arguments) for a in queries for b in documents
        ]
        return self.score(torch.cat(features, -1))

    def _ngrams(self, name: str, tokens: Tensor, mask: Any) -> list[Tensor]:
        if not isinstance(tokens, Tensor) or tokens.is_nested:
            raise TypeError(f"{name} must be a padded tensor, got {type(tokens).__name__}")
        if mask is not None:
            real = as_mask(f"{name}_mask", mask, tokens.shape[:-1], tokens.device)
            tokens = tokens.where(real[..., None], 0)
        channels = tokens.unsqueeze(0).flatten(0, -3).mT
        return [
            convolve(nn.functional.pad(channels, (0, n - 1)))
            .mT.relu()
            .reshape(*tokens.shape[:-1], -1)
            .contiguous()
            for n, convolve in zip(self.ngrams, self.convolutions, strict=True)
        ]
