"""Writes that a kill, a full disk or another writer cannot leave half done."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from lateops.search.store.files import checksum_of


def lock(path: Path) -> Any:
    """A context that excludes other threads and processes. A process that dies lets go."""
    from filelock import FileLock  # which is slow to import

    return FileLock(path)


def sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Makes new names durable. Windows cannot open a folder."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path, unfinished: Path) -> Iterator[IO[bytes]]:
    """A new file, which takes the place and permissions of `path` once it is whole and on disk."""
    try:
        with unfinished.open("wb") as file:
            with suppress(FileNotFoundError):
                unfinished.chmod(path.stat().st_mode)
            yield file
            sync(file)
        unfinished.replace(path)
        sync_folder(path.parent)
    finally:
        unfinished.unlink(missing_ok=True)


@contextmanager
def saving(path: Path) -> Iterator[IO[bytes]]:
    """Saves to one path take turns, so whatever unfinished file one finds was left by a kill."""
    path = path.resolve()
    hidden = f".lateops-{checksum_of(path.name)}"  # short, however long the name is
    lock_path = path.with_name(f"{hidden}.lock")
    path.parent.stat()  # or the lock would make a folder that was mistyped
    with lock(lock_path):
        try:
            for left in path.parent.glob(f"{hidden}-*"):
                left.unlink(missing_ok=True)
            with replacing(path, path.with_name(f"{hidden}-{uuid.uuid4().hex}")) as file:
                yield file
        finally:
            with suppress(OSError):  # on Windows the lock deletes its own file
                lock_path.unlink()
