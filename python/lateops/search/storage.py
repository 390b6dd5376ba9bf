"""A corpus on disk: one safetensors file. docs/search.md describes the format."""

import json
import mmap
import os
import uuid
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lateops._core.contents import check_rows
from lateops._core.limits import MAX_DIM, MAX_LENGTH
from lateops._core.rows import PackedRows
from lateops.search.tables import PRECISIONS, Tables

FORMAT, VERSION = "lateops.corpus", 1
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_DTYPES = {**_FLOATS, "I64": torch.int64, "I8": torch.int8, "U8": torch.uint8}


def save(path: Path, tables: Tables, precision: str, dim: int) -> None:
    """Writes beside the file and then renames, so an interrupted save leaves the old one whole."""
    metadata = {"format": FORMAT, "version": str(VERSION), "precision": precision, "dim": str(dim)}
    tensors = {name: table for name, table in tables._asdict().items() if table is not None}
    path = path.resolve()
    unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    unfinished.touch()
    try:
        mode = (path if path.exists() else unfinished).stat().st_mode
        save_file(tensors, unfinished, metadata)
        unfinished.chmod(mode)
        with unfinished.open("rb") as file:
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def load(path: Path) -> tuple[Tables, str, int]:
    """The tables, mapped from the file, with their precision and D."""
    with path.open("rb") as file:
        try:
            with safe_open(path, "np") as checked:  # which holds the header against the file's size
                metadata = checked.metadata() or {}
        except SafetensorError as error:
            raise ValueError(
                f"{path} is truncated, or is not a safetensors file: {error}"
            ) from error
        # safetensors' own mapping is writable, which Linux refuses for a file larger than memory.
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but not a lateops corpus")
    if metadata.get("version") != str(VERSION):
        raise ValueError(
            f"{path} has format version {metadata.get('version')}, and this lateops reads "
            f"version {VERSION}; upgrade lateops"
        )
    try:
        return _read_tables(data, metadata["precision"], int(metadata["dim"]))
    except (KeyError, ValueError) as error:
        raise ValueError(f"{path} is a damaged corpus: {error}") from error


def _read_tables(data: mmap.mmap, precision: str, dim: int) -> tuple[Tables, str, int]:
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")  # nothing writes it
        payload = torch.frombuffer(data, dtype=torch.uint8)[start:]

    def read(name: str, dtypes: Any, *shape: int | None) -> Tensor:
        entry = header[name]
        fits = len(entry["shape"]) == len(shape)
        fits = fits and all(n in (None, m) for n, m in zip(shape, entry["shape"], strict=True))
        if entry["dtype"] not in dtypes or not fits:
            found = f"{entry['dtype']} {entry['shape']}"
            raise ValueError(f"{name} is {found}, expected {list(dtypes)} {list(shape)}")
        dtype, (begin, end) = _DTYPES[entry["dtype"]], entry["data_offsets"]
        if (start + begin) % dtype.itemsize:
            raise ValueError(f"{name} is not aligned")
        return payload[begin:end].view(dtype).view(entry["shape"])

    if precision not in PRECISIONS or not 1 <= dim <= MAX_DIM:
        raise ValueError(f"its precision is {precision!r} and its D is {dim}")
    offsets, scales = read("offsets", ["I64"], None), read("scales", ["F32"], None)
    tokens, exact = len(scales), precision == "exact"
    if not len(offsets):
        raise ValueError("it has no offsets")
    check_rows("the corpus", PackedRows(scales, offsets, len(offsets) - 1, MAX_LENGTH))
    kind, width = ("U8", -(-dim // 8)) if precision == "binary" else ("I8", dim)
    tables = Tables(
        offsets,
        read("codes", [kind], tokens, width),
        scales,
        read("signs", ["F32"], tokens) if "signs" in header else None,
        read("values", _FLOATS, tokens, dim) if exact else None,
        read("reach", ["F32"], 3, len(offsets) - 1) if exact else None,
    )
    return tables, precision, dim
