"""Token rows as int8 codes or sign bits, with a scale for each row."""

import torch
from torch import Tensor

_TINY = torch.finfo(torch.float32).tiny


def to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Codes in [-127, 127], and float32 scales. A row that is not finite gets such a scale."""
    rows = rows.float()
    scales = (rows.abs().amax(-1) / 127).clamp_(min=_TINY)
    return (rows / scales[..., None]).round_().to(torch.int8), scales


def to_sign_bits(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Bit k % 8 of byte k / 8 is set where element k is positive. The scale is the row's RMS."""
    positive = torch.nn.functional.pad(rows > 0, (0, -rows.shape[1] % 8)).unflatten(1, (-1, 8))
    bits = (positive.to(torch.uint8) << _shifts(rows.device)).sum(-1, dtype=torch.uint8)
    return bits, (norms(rows) / rows.shape[1] ** 0.5).float()


def decoded(codes: Tensor, scales: Tensor, dim: int) -> Tensor:
    """The float32 rows that codes of either kind stand for."""
    if codes.dtype is torch.uint8:
        bits = (codes[..., None] >> _shifts(codes.device) & 1).flatten(-2)
        codes = bits[..., :dim].float() * 2 - 1
    return codes * scales[..., None]


def norms(rows: Tensor) -> Tensor:
    """In float64 where there is one, so that no square overflows or vanishes."""
    return torch.linalg.vector_norm(rows, dim=-1, dtype=None if rows.is_mps else torch.float64)


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=device)
