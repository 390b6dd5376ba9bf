"""Codecs: how the bytes that a side stores become numbers, and in which type two sides meet."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class CodecTables(NamedTuple):
    """What a corpus's codecs need besides the rows. All are contiguous."""

    scale: Tensor | None = None  # float32 per token; it multiplies a row of integers
    centroid_ids: Tensor | None = None  # int16 per token, read as unsigned
    factors: Tensor | None = None  # bfloat16 [2] per token: of its centroid, then of its residual
    centroids: Tensor | None = None  # float16 [K, D]
    levels: Tensor | None = None  # float32 [2 ** bits]: the value of each residual code

    def of_tokens(self, index: Any) -> "CodecTables":
        """The tables of the tokens that the index would take from the side's mask."""
        if self is NO_TABLES:
            return self
        per_token = {name: getattr(self, name) for name in ("scale", "centroid_ids", "factors")}
        return self._replace(**{n: t[index] for n, t in per_token.items() if t is not None})


NO_TABLES = CodecTables()


@dataclass(frozen=True, eq=False)
class Codec:
    """Rows that hold their numbers as they are. Compare codecs with `is`."""

    name: str
    dtype: torch.dtype  # as stored
    bits: int  # per element
    is_integer: bool = False
    has_gradient: bool = False

    def dim(self, columns: int) -> int:
        """How many elements fit in that many stored columns."""
        return columns if self.bits >= 8 else columns * 8 // self.bits

    def decode(self, stored: Tensor, tables: CodecTables, dim: int, dtype: torch.dtype) -> Tensor:
        """The `[..., dim]` numbers that stored rows stand for, in plain torch."""
        rows = self._elements(stored, dim).to(dtype)
        return rows if tables.scale is None else rows * tables.scale[..., None].to(dtype)

    def _elements(self, stored: Tensor, dim: int) -> Tensor:
        return stored


@dataclass(frozen=True, eq=False)
class SignBits(Codec):
    """A set bit is +1 and a clear one -1."""

    low_first: bool = False  # whether element 0 is a byte's lowest bit, or its highest
    flipped: int = 0  # the bits of each byte that are stored inverted

    def _elements(self, stored: Tensor, dim: int) -> Tensor:
        shifts = torch.arange(8, dtype=torch.uint8, device=stored.device)
        shifts = shifts if self.low_first else 7 - shifts
        bits = (stored.to(torch.uint8) ^ self.flipped)[..., None] >> shifts & 1
        return bits.flatten(-2)[..., :dim].to(torch.int8) * 2 - 1


@dataclass(frozen=True, eq=False)
class Residuals(Codec):
    """A row is factors[0] * centroids[id] + factors[1] * levels[codes].

    In a row of W bytes, element k lies in byte k % W, from bit `bits * (k // W)` up. One shift and
    one mask of a vector of bytes then give consecutive elements.
    """

    def decode(self, stored: Tensor, tables: CodecTables, dim: int, dtype: torch.dtype) -> Tensor:
        _, ids, factors, centroids, levels = tables
        assert not (ids is None or factors is None or centroids is None or levels is None)
        planes = [stored >> shift & (1 << self.bits) - 1 for shift in range(0, 8, self.bits)]
        residuals = levels[torch.cat(planes, -1)[..., :dim].int()]
        of_centroid, of_residual = factors.float().split(1, -1)
        return (of_centroid * centroids[ids.int() & 0xFFFF] + of_residual * residuals).to(dtype)


FLOAT32 = Codec("float32", torch.float32, 32, has_gradient=True)
FLOAT16 = Codec("float16", torch.float16, 16, has_gradient=True)
BFLOAT16 = Codec("bfloat16", torch.bfloat16, 16, has_gradient=True)
FLOAT64 = Codec("float64", torch.float64, 64, has_gradient=True)
FLOAT8 = Codec("float8", torch.float8_e4m3fn, 8)
INT8 = Codec("int8", torch.int8, 8, is_integer=True)
BITS = SignBits("bits", torch.uint8, 1, is_integer=True)
# sentence-transformers' "binary": those bytes, less 128.
OFFSET_BITS = SignBits("offset_bits", torch.int8, 1, is_integer=True, flipped=0x80)
# A "binary" corpus. Its D need not be a multiple of 8.
LOW_FIRST_BITS = SignBits("low_first_bits", torch.uint8, 1, is_integer=True, low_first=True)
RESIDUAL4 = Residuals("residual4", torch.uint8, 4)
RESIDUAL2 = Residuals("residual2", torch.uint8, 2)

OF_DTYPE = {codec.dtype: codec for codec in (FLOAT32, FLOAT16, BFLOAT16, FLOAT64, FLOAT8, INT8)}
BITS_OF_DTYPE: dict[torch.dtype, Codec] = {codec.dtype: codec for codec in (BITS, OFFSET_BITS)}
CODECS = {
    codec.name: codec
    for codec in (*OF_DTYPE.values(), BITS, OFFSET_BITS, LOW_FIRST_BITS, RESIDUAL4, RESIDUAL2)
}


def product_of(q: Codec, d: Codec, takes_integers: bool) -> Codec:
    """The type that both sides become as they are loaded, and in which they are multiplied.

    It is FLOAT32, FLOAT16, BFLOAT16, INT8, BITS or FLOAT64. Bits, int8 and float8 are exact in both
    16-bit floats. `takes_integers` says whether the work can use an integer product.
    """
    if q.has_gradient and d.has_gradient:
        return q if q is d else FLOAT32
    if q.has_gradient or d.has_gradient:
        wider = q if q.has_gradient else d
        return FLOAT32 if wider is FLOAT64 else wider
    if takes_integers and q.is_integer and d.is_integer:
        return BITS if q.bits == d.bits == 1 else INT8
    return BFLOAT16
