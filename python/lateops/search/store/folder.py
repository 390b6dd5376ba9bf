"""The durable store: a folder of segment files, a log of tombstones, and a manifest.

Nothing that the manifest names is ever changed. A write makes its files, and then replaces the
manifest, so a kill leaves either state whole. The next write deletes what no manifest names.
"""

import copy
import json
import math
import os
import re
import secrets
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch

from lateops.search.coding.tables import Encoding, Tables
from lateops.search.store import durable, storage
from lateops.search.store.files import MappedFile, checksum_of
from lateops.search.store.ids import indexed
from lateops.search.store.memory import Store
from lateops.search.store.segments import Merge, Segment, Tombstones
from lateops.search.store.state import State

MANIFEST, LOCK = "manifest.json", "writer.lock"
_DATA_FILE = re.compile(r"[0-9a-f]{16}\.(safetensors|removed)")
_TOMBSTONE = np.dtype([("segment", "<i8"), ("position", "<i8")])
_STALE_TOMBSTONES = 1024  # of segments that are gone, which any log may keep


class Log(NamedTuple):
    """The committed beginning of a file of tombstones, which only grows."""

    name: str = ""
    count: int = 0  # type: ignore[assignment]
    checksum: int = 0


class Manifest(NamedTuple):
    metadata: dict[str, str]
    segments: list[str]
    log: Log

    @property
    def files(self) -> set[str]:
        return {*self.segments, self.log.name} - {""}

    def to_bytes(self) -> bytes:
        fields = self.metadata | {"segments": self.segments, "removed": self.log._asdict()}
        return json.dumps(fields | {"checksum": checksum_of(fields)}, indent=1).encode()

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        with storage.reporting_damage(path):
            fields = dict(json.loads(path.read_bytes()))
        storage.require_known_format(str(path), fields)
        with storage.reporting_damage(path):
            if fields.pop("checksum") != checksum_of(fields):
                raise ValueError("it does not match its checksum")
            segments, log = fields.pop("segments"), Log(**fields.pop("removed"))
            return cls(fields, segments, log)


def _new_number() -> int:
    """Random, so that a name is not reused even if the folder is deleted and made again."""
    return secrets.randbits(63)


def _name_of(number: int) -> str:
    return f"{number:016x}.safetensors"


def _sweep(folder: Path, named: Iterable[str]) -> None:
    for name in set(os.listdir(folder)).difference(named):
        if _DATA_FILE.fullmatch(name):
            with suppress(OSError):  # Windows keeps a file until no reader maps it
                (folder / name).unlink()


def erase(folder: Path) -> None:
    """Deletes the corpus in a folder, if there is one, and nothing else."""
    if folder.exists():
        with durable.lock(folder / LOCK):
            (folder / MANIFEST).unlink(missing_ok=True)
            _sweep(folder, ())


class Folder(Store):
    spill_bytes = 1 << 26
    largest_spill_bytes = math.inf

    def __init__(self, path: Path, encoding: Encoding, device: torch.device, verify: bool) -> None:
        """`encoding` is for a folder that has no corpus yet."""
        super().__init__(State(encoding), device)
        self.path, self._verify = path.resolve(), verify
        self._manifest = Manifest({}, [], Log())  # that `state` was read from or written to
        if not (self.path / MANIFEST).exists():
            self._create()
        self._catch_up()

    def _create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with durable.lock(self.path / LOCK):
            if not (self.path / MANIFEST).exists():
                if any(map(_DATA_FILE.fullmatch, os.listdir(self.path))):
                    raise ValueError(f"{self.path} is a damaged corpus: it has no {MANIFEST}")
                self.commit(self.state, {})
                durable.sync_folder(self.path.parent)

    def to(self, device: torch.device) -> "Folder":
        with self._turn():
            moved = copy.copy(self)
        Store.__init__(moved, moved.state, device)
        return moved

    def refresh(self) -> None:
        with self._turn():
            self._catch_up()

    @contextmanager
    def writing(self) -> Iterator[State]:
        with self._turn(), durable.lock(self.path / LOCK):
            self._catch_up()
            self.state.require_unchanged_files()
            _sweep(self.path, self._manifest.files)  # first too, for the room
            try:
                yield self.state
            finally:  # by what is on disk, since a write can fail after its manifest is in place
                _sweep(self.path, Manifest.read(self.path / MANIFEST).files)

    def may_rewrite(self, segment: Segment) -> bool:
        return True

    def spill(self, merged: Merge, state: State) -> Segment:
        with tempfile.TemporaryFile(dir=self.path) as file:
            return self._written(file, merged, state, 0)

    def keep(self, merged: Merge, state: State) -> Segment:
        number = _new_number()
        with (self.path / _name_of(number)).open("x+b") as file:
            segment = self._written(file, merged, state, number)
            durable.sync(file)
        return self._placed(segment)

    def _written(self, file: IO[bytes], merged: Merge, state: State, number: int) -> Segment:
        storage.write_merge(file, merged, state)
        mapped = MappedFile(file, str(file.name))
        tensors = mapped.tensors()
        del tensors["ids"]
        return Segment(Tables(state.encoding, **tensors), indexed(merged.ids), mapped, number)

    def commit(self, state: State, removed: Mapping[int, np.ndarray]) -> None:
        names = [_name_of(segment.number) for segment in state.segments]
        manifest = Manifest(storage.metadata_of(state), names, self._logged(state, removed))
        if manifest.files - self._manifest.files:
            durable.sync_folder(self.path)
        with durable.replacing(self.path / MANIFEST, self.path / f".{MANIFEST}") as file:
            file.write(manifest.to_bytes())
        self.state, self._manifest = state, manifest

    def _logged(self, state: State, removed: Mapping[int, np.ndarray]) -> Log:
        log, needed = self._manifest.log, sum(len(segment.removed) for segment in state.segments)
        if not needed:
            return Log()
        if not log.name or log.count > 2 * needed + _STALE_TOMBSTONES:
            log = Log(f"{_new_number():016x}.removed")
            removed = {s.number: run for s in state.segments if (run := s.part.removed) is not None}
        if not removed:
            return log
        entries = np.empty(sum(map(len, removed.values())), _TOMBSTONE)
        entries["segment"] = np.repeat(list(removed), list(map(len, removed.values())))
        entries["position"] = np.concatenate(list(removed.values()))
        data = entries.tobytes()
        with (self.path / log.name).open("r+b" if log.count else "xb") as file:
            file.seek(log.count * _TOMBSTONE.itemsize)
            file.write(data)
            durable.sync(file)
        return Log(log.name, log.count + len(entries), zlib.crc32(data, log.checksum))

    def _catch_up(self) -> None:
        """Readers take no lock, so a writer may delete a file just after its manifest is read."""
        manifest = Manifest.read(self.path / MANIFEST)
        while manifest != self._manifest:
            try:
                self.state, self._manifest = self._read_state(manifest), manifest
            except FileNotFoundError as error:
                outdated, manifest = manifest, Manifest.read(self.path / MANIFEST)
                if manifest == outdated:
                    raise ValueError(f"{self.path} is a damaged corpus: {error}") from error

    def _read_state(self, manifest: Manifest) -> State:
        held = {_name_of(segment.number): segment for segment in self.state.segments}
        # Every file is opened before any is verified, which takes long.
        opened = {n: MappedFile.open(self.path / n) for n in manifest.segments if n not in held}
        tombstones = self._read_log(manifest.log)
        for name, file in opened.items():
            (segment,) = storage.read_mapped(file, self._verify).segments
            held[name] = self._placed(replace(segment, number=int(name[:16], 16)))
        segments = []
        for segment in map(held.__getitem__, manifest.segments):
            positions = tombstones["position"][tombstones["segment"] == segment.number]
            segments.append(replace(segment, removed=Tombstones().plus(positions)))
        return replace(storage.state_of(manifest.metadata), segments=tuple(segments))

    def _read_log(self, log: Log) -> np.ndarray:
        data = (self.path / log.name).read_bytes() if log.name else b""
        data = data[: log.count * _TOMBSTONE.itemsize]
        if zlib.crc32(data) != log.checksum:
            raise ValueError(f"{self.path} is a damaged corpus: {log.name} fails its checksum")
        return np.frombuffer(data, _TOMBSTONE)
