"""Token rows as int8 codes, sign bits or residual codes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lateops._core.codecs import RESIDUAL2, RESIDUAL4, Codec
from lateops._core.limits import NORM_FLOOR

TINY = torch.finfo(torch.float32).tiny


def _mirrored(*levels: float) -> tuple[float, ...]:
    return (*(-level for level in reversed(levels)), *levels)


# The Lloyd-Max levels of a standard Gaussian. Stored codes refer to them, so they never change.
LEVELS: dict[Codec, tuple[float, ...]] = {
    RESIDUAL4: _mirrored(0.1284, 0.3881, 0.6568, 0.9424, 1.2562, 1.6181, 2.0690, 2.7326),
    RESIDUAL2: _mirrored(0.4528, 1.5104),
}
# An element finds its level through a table of bins, which is several times faster than a search.
BINS, BINS_PER_UNIT = 1024, 128


class Directions(NamedTuple):
    """Unit or zero rows, as int8 codes `[n, D]` and their float32 scales `[n]`."""

    codes: Tensor
    scales: Tensor

    def taken(self, index: Tensor | slice) -> "Directions":
        return Directions(self.codes[index], self.scales[index])

    def rows(self) -> Tensor:
        return self.codes * self.scales[:, None]


def directions_of(rows: Tensor) -> Directions:
    codes = to_int8(rows)[0].contiguous()
    lengths = torch.linalg.vector_norm(codes.float(), dim=-1)
    return Directions(codes, lengths.reciprocal().where(lengths > 0, 0))


def joined_directions(parts: list[Directions]) -> Directions:
    return Directions(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))


def to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Codes in [-127, 127], and float32 scales. A row that is not finite gets such a scale."""
    rows = rows.float()
    scales = (rows.abs().amax(-1) / 127).clamp_(min=TINY)
    return (rows / scales[..., None]).round_().to(torch.int8), scales


def to_sign_bits(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Bit k % 8 of byte k / 8 is set where element k is positive. The scale is the row's RMS."""
    positive = pad(rows > 0, (0, -rows.shape[1] % 8)).unflatten(1, (-1, 8))
    shifts = torch.arange(8, dtype=torch.uint8, device=rows.device)
    bits = (positive.to(torch.uint8) << shifts).sum(-1, dtype=torch.uint8)
    return bits, (norms(rows) / rows.shape[1] ** 0.5).float()


def to_residuals(rows: Tensor, centroids: Tensor, codec: Codec) -> tuple[Tensor, Tensor]:
    """The codes and factors of `Residuals`, given each row's own unit centroid."""
    rows, centroids, dim = rows.float(), centroids.float(), rows.shape[1]
    along = (rows * centroids).sum(1, keepdim=True)
    residuals = rows.addcmul(along, centroids, value=-1)
    sizes = norms(residuals).float()[:, None]
    residuals.div_(sizes.clamp(min=TINY))

    levels = torch.tensor(LEVELS[codec], dtype=torch.float32, device=rows.device)
    middles = (torch.arange(BINS, device=rows.device).float() + (1 - BINS) / 2) / BINS_PER_UNIT
    code_of_bin = torch.bucketize(middles, (levels[1:] + levels[:-1]) / 2)
    bins = (
        (residuals * (dim**0.5 * BINS_PER_UNIT)).add_(BINS / 2).clamp_(0, BINS - 1).int().flatten()
    )
    chosen = levels[code_of_bin].index_select(0, bins).view(-1, dim)
    codes = code_of_bin.to(torch.uint8).index_select(0, bins).view(-1, dim)
    # The factors leave no error along the centroid or the residual, which is where the query tokens
    # that match this one lie. That makes scores a fifth more accurate than keeping lengths does.
    of_residual = sizes / (chosen * residuals).sum(1, keepdim=True).clamp_(min=TINY**0.5)
    of_residual = of_residual.bfloat16()
    of_centroid = along - of_residual * (chosen * centroids).sum(1, keepdim=True)

    per_byte = 8 // codec.bits
    planes = pad(codes, (0, -dim % per_byte)).unflatten(1, (per_byte, -1)).unbind(1)
    packed = planes[0].contiguous()
    for n in range(1, per_byte):
        packed = packed | planes[n] << n * codec.bits
    return packed, torch.cat([of_centroid.bfloat16(), of_residual], 1)


def norms(rows: Tensor) -> Tensor:
    """In float64 where there is one, so that no square overflows or vanishes."""
    return torch.linalg.vector_norm(rows, dim=-1, dtype=None if rows.is_mps else torch.float64)


def normalized(rows: Tensor) -> Tensor:
    """The float32 rows whose inner products are the ops' cosines."""
    return rows.float() / norms(rows).clamp_(min=NORM_FLOOR).float()[..., None]
