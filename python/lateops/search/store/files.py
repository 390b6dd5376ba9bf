"""Checksummed safetensors files: written as a stream, and mapped read-only.

The safetensors library only writes tensors that are all in memory, and its mappings are writable,
which Linux refuses for a file larger than memory. So here it only vets headers.
"""

import json
import math
import mmap
import os
import weakref
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lateops._input.arrays import from_array

DTYPES = {
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}
_NAME_OF_DTYPE = {dtype: name for name, dtype in DTYPES.items()}
_ALIGNMENT = 64  # a cache line
_READ_BYTES = 1 << 20


class Stream(NamedTuple):
    """Named tensors that need never be whole in memory. A piece continues each along axis 0."""

    shapes: Mapping[str, tuple[torch.dtype, Any]]
    pieces: Iterable[Mapping[str, Tensor]]


def _size(dtype: torch.dtype, shape: Any) -> int:
    return dtype.itemsize * math.prod(shape)


def _bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.contiguous().as_strided([tensor.numel()], [1])  # one element may have any stride
    return flat.view(torch.uint8).numpy().data


def write(file: IO[bytes], stream: Stream, metadata: dict[str, str]) -> None:
    """Adds "checksum" to the metadata, which covers the rest of it and every tensor."""
    sizes = {name: _size(*entry) for name, entry in stream.shapes.items()}
    entries: dict[str, Any] = {}
    end = 0
    # The format allows no gaps. This order aligns each tensor, and rows of whole cache lines too.
    for name in sorted(sizes, key=lambda name: -math.gcd(sizes[name], _ALIGNMENT)):
        dtype, shape = stream.shapes[name]
        span = [end, end := end + sizes[name]]
        entries[name] = {"dtype": _NAME_OF_DTYPE[dtype], "shape": list(shape), "data_offsets": span}

    sums = dict.fromkeys(entries, 0)
    start = len(_header(entries, metadata, sums))
    written = dict.fromkeys(entries, 0)
    for piece in stream.pieces:
        for name, tensor in piece.items():
            if tensor.numel():
                data = _bytes_of(tensor.to("cpu", stream.shapes[name][0]))
                file.seek(start + entries[name]["data_offsets"][0] + written[name])
                written[name] += file.write(data)
                sums[name] = zlib.crc32(data, sums[name])
    assert written == sizes
    file.seek(0)
    file.write(_header(entries, metadata, sums))
    file.flush()


def _header(entries: dict[str, Any], metadata: dict[str, str], sums: dict[str, int]) -> bytes:
    metadata = metadata | {"checksum": _checksum(entries, metadata, sums)}
    text = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def _checksum(entries: dict[str, Any], metadata: dict[str, str], sums: dict[str, int]) -> str:
    described = {key: value for key, value in metadata.items() if key != "checksum"}
    return checksum_of([described, entries, sums])


def checksum_of(value: Any) -> str:
    """Of anything that JSON can hold."""
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"


class Contents:
    """The metadata and tensors in the bytes of a file whose header is sound."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self.start = 8 + int.from_bytes(bytes(data[:8]), "little")
        self.header = bytes(data[: self.start])
        self.entries = json.loads(self.header[8:])
        self.metadata: dict[str, str] = self.entries.pop("__metadata__", None) or {}

    def tensors(self) -> dict[str, Tensor]:
        return {name: self._tensor(name, **entry) for name, entry in self.entries.items()}

    def _tensor(self, name: str, dtype: str, shape: list[int], data_offsets: list[int]) -> Tensor:
        begin, end = (self.start + offset for offset in data_offsets)
        if begin == end:
            return torch.empty(shape, dtype=DTYPES[dtype], device="cpu")
        if begin % DTYPES[dtype].itemsize:
            raise ValueError(f"{name} is not aligned")
        data = from_array(np.frombuffer(self.data, np.uint8, end - begin, begin))
        return data.view(DTYPES[dtype]).view(shape)


class MappedFile(Contents):
    """It stays readable if the file is deleted, or replaced by a rename."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()
        super().__init__(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))

    @classmethod
    def open(cls, path: Path) -> "MappedFile":
        with path.open("rb") as file:
            try:
                with safe_open(path, "np"):  # which holds the header against the file's size
                    return cls(file, str(path))
            except (SafetensorError, ValueError) as error:
                raise ValueError(
                    f"{path} is truncated, or is not a safetensors file: {error}"
                ) from error

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def matches_checksum(self) -> bool:
        sums = dict.fromkeys(self.entries, 0)
        with memoryview(self.data) as data:
            for name, entry in self.entries.items():
                begin, end = (self.start + offset for offset in entry["data_offsets"])
                for at in range(begin, end, _READ_BYTES):
                    sums[name] = zlib.crc32(data[at : min(at + _READ_BYTES, end)], sums[name])
                    release_pages(self.data, at - at % mmap.PAGESIZE, _READ_BYTES)
        return self.metadata.get("checksum") == _checksum(self.entries, self.metadata, sums)

    def require_unchanged(self) -> None:
        """Reading past the end of a file that was cut would kill the process."""
        stamp = self._current_stamp()
        # The header holds the checksum, and so shows a change within one tick of the clock.
        if stamp[0] == self._stamp[0] and self.data[: self.start] == self.header:
            if stamp == self._stamp:
                return
            if self.matches_checksum():  # it was only touched
                self._stamp = stamp
                return
        raise ValueError(f"{self.name} was overwritten or cut after it was opened; open it again")


def release_pages(mapping: mmap.mmap, *span: int) -> None:
    """What was read stays in the system's cache, but no longer counts as this process's memory."""
    if os.name == "posix":
        mapping.madvise(mmap.MADV_DONTNEED, *span)
