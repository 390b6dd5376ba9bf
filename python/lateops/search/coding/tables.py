"""Tables: one immutable run of stored documents. docs/search.md says what each tensor holds."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lateops._core import codecs
from lateops._core.codecs import NO_TABLES, Codec, CodecTables
from lateops._core.contents import check_rows
from lateops._core.limits import MAX_DIM, MAX_LENGTH
from lateops._core.problem import Side
from lateops._core.rows import PackedRows
from lateops.search.coding.codes import LEVELS, Directions, directions_of
from lateops.search.coding.sketches import Sketches

CODEC_OF = {
    "exact": codecs.INT8,
    "int8": codecs.INT8,
    "binary": codecs.LOW_FIRST_BITS,
    "4bit": codecs.RESIDUAL4,
    "2bit": codecs.RESIDUAL2,
}
PRECISIONS = tuple(CODEC_OF)
MAX_CENTROIDS = MAX_LENGTH  # tokens are assigned by matching them with one document of centroids
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class Encoding(NamedTuple):
    """What all the Tables of one corpus have in common."""

    precision: str
    dim: int
    signed: bool = False
    normalize: bool = False
    centroids: bool | int = False  # True leaves their number to the corpus's size

    @property
    def codec(self) -> Codec:
        return CODEC_OF[self.precision]

    @property
    def is_exact(self) -> bool:
        return self.precision == "exact"

    @property
    def has_residuals(self) -> bool:
        return self.codec in LEVELS


def read_centroids(precision: Any, centroids: Any) -> bool | int:
    """`Encoding.centroids`, from what a user gave."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, got {precision!r}")
    needed = CODEC_OF[precision] in LEVELS
    if centroids is None:
        return needed
    if isinstance(centroids, (bool, np.bool_)):
        if needed and not centroids:
            raise ValueError(f"precision={precision!r} needs centroids, got centroids=False")
        return bool(centroids)
    if not hasattr(centroids, "__index__"):
        raise TypeError(f"centroids must be a bool or an int, got {type(centroids).__name__}")
    if not 1 <= centroids <= MAX_CENTROIDS:
        raise ValueError(f"centroids must be from 1 to {MAX_CENTROIDS}, got {centroids}")
    return operator.index(centroids)


@dataclass(frozen=True, eq=False, repr=False)
class Tables:
    """N documents with T real tokens in all. `expected` has the tensors' types and shapes."""

    encoding: Encoding
    offsets: Tensor
    codes: Tensor
    scales: Tensor | None = None
    signs: Tensor | None = None
    values: Tensor | None = None
    bounds: Tensor | None = None  # over each document's tokens, the largest |d - d'|, |d|, |sign|
    centroid_ids: Tensor | None = None
    factors: Tensor | None = None
    # A corpus only ever appends centroids, so those of a later Tables serve all earlier ones.
    centroids: Tensor | None = None
    least_fit: Tensor | None = None  # a token whose best cosine with them is lower is a misfit
    sketch_offsets: Tensor | None = None
    sketch_ids: Tensor | None = None
    sketch_gains: Tensor | None = None
    sketch_signs: Tensor | None = None
    sketch_scales: Tensor | None = None

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def tokens(self) -> int:
        return self.codes.shape[0]

    @property
    def device(self) -> torch.device:
        return self.offsets.device

    @property
    def tensors(self) -> dict[str, Tensor]:
        found = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in found.items() if isinstance(value, Tensor)}

    def to(self, device: torch.device | str) -> "Tables":
        return Tables(self.encoding, **{name: t.to(device) for name, t in self.tensors.items()})

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.offsets.diff().cpu().numpy()

    @cached_property
    def empty_documents(self) -> np.ndarray:
        return np.flatnonzero(self.lengths == 0)

    @cached_property
    def coded(self) -> Side:
        """The documents as their codes."""
        codec, tables = self.encoding.codec, CodecTables(self.scales)
        if self.encoding.has_residuals:
            levels = torch.tensor(LEVELS[codec], dtype=torch.float32, device=self.device)
            tables = CodecTables(None, self.centroid_ids, self.factors, self.centroids, levels)
        rows = PackedRows(self.codes, self.offsets, len(self), int(self.lengths.max(initial=0)))
        return Side(rows, codec, None, self.signs, tables)

    @cached_property
    def side(self) -> Side:
        """The documents in the best form that is stored, which gives their final scores."""
        if self.values is None:
            return self.coded
        rows = PackedRows(self.values, self.offsets, len(self), self.coded.rows.length)
        return Side(rows, codecs.OF_DTYPE[self.values.dtype], None, self.signs, NO_TABLES)

    @cached_property
    def sketches(self) -> Sketches:
        return Sketches(*(getattr(self, f"sketch_{name}") for name in Sketches._fields))

    @cached_property
    def fit(self) -> float:
        """`least_fit` as a number, which a GPU is asked for only once."""
        assert self.least_fit is not None
        return float(self.least_fit)

    @cached_property
    def centroid_directions(self) -> Directions:
        assert self.centroids is not None
        return directions_of(self.centroids)

    def decoded(self, tokens: slice | Tensor) -> Tensor:
        """A copy of those tokens' rows: as they were given if exact, and otherwise in float32."""
        if self.values is not None:
            return self.values[tokens].clone()
        codec, tables = self.encoding.codec, self.coded.tables.of_tokens(tokens)
        return codec.decode(self.codes[tokens], tables, self.encoding.dim, torch.float32)

    def document(self, position: int) -> Tensor:
        """A copy of one document's rows, `[L, D]`."""
        return self.decoded(slice(*self.offsets[position : position + 2].tolist()))


class Part(NamedTuple):
    """Tables, and the sorted positions of their documents that no longer count."""

    tables: Tables
    removed: np.ndarray | None = None


def nbytes_of(runs: Iterable[Tables]) -> int:
    """Centroids that several Tables share count once."""
    return sum({id(t): t.nbytes for tables in runs for t in tables.tensors.values()}.values())


def with_most_centroids(runs: Iterable[Tables]) -> Tables:
    return max(
        runs, key=lambda tables: 0 if tables.centroids is None else tables.centroids.shape[0]
    )


def expected(encoding: Encoding) -> dict[str, tuple[tuple[torch.dtype, ...], tuple[Any, ...]]]:
    """Each tensor's possible dtypes, and its shape. A name in a shape stands for one number."""
    dim, codec, single = encoding.dim, encoding.codec, (torch.float32,)
    found: dict[str, Any] = {
        "offsets": ((torch.int64,), ("N + 1",)),
        "codes": ((codec.dtype,), ("T", -(-dim * codec.bits // 8))),
    }
    if encoding.has_residuals:
        found["centroid_ids"] = (torch.int16,), ("T",)
        found["factors"] = (torch.bfloat16,), ("T", 2)
    else:
        found["scales"] = single, ("T",)
    if encoding.signed:
        found["signs"] = single, ("T",)
    if encoding.is_exact:
        found["values"] = FLOATS, ("T", dim)
        found["bounds"] = single, ("N", 3)
    if encoding.centroids:
        found["centroids"] = (torch.float16,), ("K", dim)
        found["least_fit"] = single, (1,)
        found["sketch_offsets"] = (torch.int64,), ("N + 1",)
        found["sketch_ids"] = (torch.int16,), ("U",)
        found["sketch_gains"] = (torch.uint8,), ("U",)
        found["sketch_scales"] = single, ("N",)
        if encoding.signed:
            found["sketch_signs"] = (torch.int8,), ("U",)
    return found


def checked(tensors: Mapping[str, Tensor], encoding: Encoding) -> Tables:
    """Tables that no kernel reads outside of, from CPU tensors. Others raise `ValueError`."""
    if encoding.precision not in PRECISIONS or not 1 <= encoding.dim <= MAX_DIM:
        raise ValueError(f"its precision is {encoding.precision!r} and its D is {encoding.dim}")
    if encoding.has_residuals and not encoding.centroids:
        raise ValueError("it has residuals but no centroids")
    given = dict(tensors)
    if "reach" in given and given["reach"].ndim == 2:  # format 1 has the bounds transposed
        given["bounds"] = given["reach"].T.contiguous()
    if "offsets" not in given or not given["offsets"].numel():
        raise ValueError("it has no offsets")
    sizes: dict[Any, int] = {"N": given["offsets"].numel() - 1}
    sizes["N + 1"], kept = sizes["N"] + 1, {}
    for name, (dtypes, shape) in expected(encoding).items():
        if name not in given:
            if name == "sketch_gains" and not encoding.signed:
                continue
            raise ValueError(f"it has no {name}")
        tensor = kept[name] = given[name].contiguous()
        pairs = zip(shape, tensor.shape, strict=False)
        wanted = [sizes.setdefault(n, size) if isinstance(n, str) else n for n, size in pairs]
        if tensor.dtype not in dtypes or tensor.ndim != len(shape) or [*tensor.shape] != wanted:
            found = f"{tensor.dtype} {list(tensor.shape)}"
            raise ValueError(f"{name} is {found}, expected {list(dtypes)} {list(shape)}")
    _check_contents(kept, sizes)
    return Tables(encoding, **kept)


def _check_contents(tensors: dict[str, Tensor], sizes: dict[Any, int]) -> None:
    for name, rows in (("offsets", "codes"), ("sketch_offsets", "sketch_ids")):
        if name in tensors:
            check_rows(rows, PackedRows(tensors[rows], tensors[name], sizes["N"], MAX_LENGTH))
            if tensors[name][0] or tensors[name][-1] != len(tensors[rows]):
                raise ValueError(f"its {name} do not cover its {rows}")
    if sizes.get("K", 0) > MAX_CENTROIDS:
        raise ValueError(f"it has {sizes['K']} centroids")
    for name in ("centroid_ids", "sketch_ids"):
        if name in tensors and len(tensors[name]):
            highest = int(tensors[name].numpy().view(np.uint16).max())
            if highest >= sizes["K"]:
                raise ValueError(f"{name} holds {highest}, but there are {sizes['K']} centroids")
