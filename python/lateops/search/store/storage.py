"""A corpus as one file, in format version 2 or 1. docs/corpus.md describes both."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from lateops.search.coding import tables
from lateops.search.coding.tables import Encoding
from lateops.search.store import files, ids
from lateops.search.store.files import Contents, MappedFile, Stream
from lateops.search.store.segments import Merge, Segment, merge
from lateops.search.store.state import Numbering, State

FORMAT, VERSION = "lateops.corpus", 2


def metadata_of(state: State) -> dict[str, str]:
    return {
        "format": FORMAT,
        "version": str(VERSION),
        "encoding": json.dumps(state.encoding._asdict()),
        "numbering": json.dumps(state.numbering._asdict()),
    }


def state_of(metadata: Mapping[str, Any]) -> State:
    """Without its segments."""
    encoding = Encoding(**json.loads(metadata["encoding"]))
    return State(encoding, Numbering(**json.loads(metadata["numbering"])))


def require_known_format(name: str, metadata: Mapping[str, Any]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{name} is not a lateops corpus")
    if metadata.get("version") not in ("1", str(VERSION)):
        raise ValueError(
            f"{name} has format version {metadata.get('version')}, and this lateops reads "
            f"versions up to {VERSION}; upgrade lateops"
        )


@contextmanager
def reporting_damage(name: object) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is a damaged corpus: {error}") from error


def write_merge(file: IO[bytes], merged: Merge, state: State) -> None:
    stored, (shapes, pieces) = ids.to_tensor(merged.ids), merged.stream
    shapes = {**shapes, "ids": (stored.dtype, stored.shape)}
    files.write(file, Stream(shapes, chain(pieces, [{"ids": stored}])), metadata_of(state))


def write(file: IO[bytes], state: State) -> None:
    """The live documents, as one segment."""
    state.require_unchanged_files()
    if state.segments:
        write_merge(file, merge(list(state.segments)), state)
    else:
        files.write(file, Stream({}, []), metadata_of(state))


def load(path: Path, verify: bool) -> State:
    file = MappedFile.open(path)
    state = read_mapped(file, verify)
    # Windows cannot replace a mapped file, so a later `save` to this path would fail.
    return read(Contents(bytes(file.data))) if os.name == "nt" else state


def read_mapped(file: MappedFile, verify: bool) -> State:
    require_known_format(file.name, file.metadata)
    with reporting_damage(file.name):
        has_checksum = file.metadata["version"] != "1" or "checksum" in file.metadata
        if verify and has_checksum and not file.matches_checksum():
            raise ValueError("it does not match its checksum")
        state = read(file)
    files.release_pages(file.data)
    return state


def read(contents: Contents) -> State:
    tensors, metadata = contents.tensors(), contents.metadata
    if metadata["version"] == "1":
        encoding = Encoding(metadata["precision"], int(metadata["dim"]), "signs" in tensors)
        found = tables.checked(tensors, encoding)
        numbering, names = Numbering("default", len(found)), np.arange(len(found))
    else:
        state = state_of(metadata)
        if not tensors:
            return state
        encoding, numbering = state.encoding, state.numbering
        names = ids.from_tensor(tensors.pop("ids"))
        found = tables.checked(tensors, encoding)
        if len(names) != len(found) or (names.dtype == object) != state.has_strings:
            raise ValueError(f"it has {len(found)} documents, and {len(names)} {names.dtype} ids")
    file = contents if isinstance(contents, MappedFile) else None
    segments = (Segment(found, ids.indexed(names), file),) if len(found) else ()
    return State(encoding, numbering, segments)
