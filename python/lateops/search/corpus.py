"""A collection of documents, prepared once for many searches. docs/corpus.md is its guide."""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lateops import ops
from lateops.search.coding.tables import Encoding, nbytes_of, read_centroids
from lateops.search.query.searches import Search
from lateops.search.query.selection import TopK, read_k
from lateops.search.results import Explanation
from lateops.search.store import durable, storage, updates
from lateops.search.store.batches import read_batches
from lateops.search.store.files import Contents
from lateops.search.store.folder import Folder
from lateops.search.store.ids import Id, is_one_id, read_ids, read_new_ids
from lateops.search.store.memory import CPU, Store
from lateops.search.store.progress import progress_bar
from lateops.search.store.state import State

Device = torch.device | str


class Corpus:
    """Documents with ids, which can be searched, added, removed and read back.

    It keeps its own copy of the real tokens, on the device of the first ones. Any number of threads
    may search it while others change it. `Corpus.open` makes the durable kind.

    Args:
        d: Documents in any form that `maxsim` takes, or an iterable of such batches. A batch may be
            a dict with "d", and any of "d_mask", "d_sign" and "ids".
        d_mask: Non-zero for a real token, shaped as `maxsim` takes it.
        d_sign: A sign for each token, shaped like the mask, for Signed MaxSim.
        ids: One for each document: all integers, or all strings. By default they count up from 0.
        precision: What is kept of each token: "exact", "int8", "binary", "4bit" or "2bit". Only
            "exact" gives what sorting the full scores would.
        normalize: Whether to score cosines.
        centroids: Whether a search first scans centroids, or how many there are. By default only
            "4bit" and "2bit" have them.
        progress: Whether adding shows a bar. By default it does on a terminal.

    Example:
        >>> import torch, lateops
        >>> corpus = lateops.Corpus(torch.eye(3)[:, None], ids=["x", "y", "z"])
        >>> corpus.search(torch.tensor([[0.0, 2.0, 1.0]]), 2)
        [Hit(id='y', score=2.0), Hit(id='z', score=1.0)]
    """

    def __init__(
        self,
        d: Any,
        d_mask: Any = None,
        *,
        d_sign: Any = None,
        ids: Any = None,
        precision: str = "exact",
        normalize: bool = False,
        centroids: bool | int | None = None,
        progress: bool | None = None,
    ) -> None:
        self._store = Store(State(_encoding(precision, normalize, centroids)), None)
        self._progress = progress
        self._add(d, d_mask, d_sign, ids)
        if self.dim is None:
            raise ValueError("d has no documents; for an empty corpus pass a [0, L, D] tensor")

    @classmethod
    def _on(cls, store: Store, progress: bool | None) -> "Corpus":
        corpus = cls.__new__(cls)
        corpus._store, corpus._progress = store, progress
        return corpus

    @classmethod
    def open(
        cls,
        folder: str | os.PathLike[str],
        *,
        precision: str | None = None,
        normalize: bool | None = None,
        centroids: bool | int | None = None,
        device: Device = "cpu",
        verify: bool = True,
        progress: bool | None = None,
    ) -> "Corpus":
        """The durable corpus in a folder, which is made if it is absent.

        Each `add`, `remove` and `compact` is on disk, whole or not at all, when it returns. Writers
        take turns. On the CPU the files are mapped, so they may be larger than memory.

        Args:
            folder: Where the corpus lives.
            precision, normalize, centroids: As for `Corpus`. One that is left out is the folder's,
                or for a new folder the default. One that differs from the folder's is an error.
            device: Where the documents are kept for searching.
            verify: Whether to read every file once, to check its checksum.
            progress: As for `Corpus`.

        Returns:
            The corpus as it is now. It sees others' later changes after `refresh`, or a write.

        Example:
            >>> import tempfile, torch, lateops
            >>> folder = tempfile.TemporaryDirectory()
            >>> lateops.Corpus.open(folder.name).add(torch.randn(2, 5, 8))
            [0, 1]
            >>> len(lateops.Corpus.open(folder.name))
            2
        """
        wanted = _encoding("exact" if precision is None else precision, normalize, centroids)
        store = Folder(Path(folder), wanted, _resolved(device), verify)
        for name, given in dict(
            precision=precision, normalize=normalize, centroids=centroids
        ).items():
            held = getattr(store.state.encoding, name)
            if given is not None and getattr(wanted, name) != held:
                raise ValueError(f"the corpus in {folder} has {name}={held!r}, not {given!r}")
        return cls._on(store, progress)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: Device = "cpu",
        *,
        verify: bool = True,
        progress: bool | None = None,
    ) -> "Corpus":
        """The corpus that `save` wrote. Later changes stay in memory, and never reach the file.

        Args:
            path: The file. On the CPU it is mapped, except on Windows, so it may exceed memory.
            device, verify, progress: As for `open`.

        Returns:
            The corpus. A truncated, foreign, damaged or newer file raises `ValueError`.

        Example:
            >>> import tempfile, torch, lateops
            >>> folder = tempfile.TemporaryDirectory()
            >>> lateops.Corpus(torch.randn(2, 5, 8), ids=[7, 3]).save(f"{folder.name}/corpus")
            >>> lateops.Corpus.load(f"{folder.name}/corpus").ids
            [7, 3]
        """
        return cls._on(Store(storage.load(Path(path), verify), _resolved(device)), progress)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file, without the removed documents.

        Args:
            path: The file. An earlier one is only replaced once the new one is whole and on disk.

        Example:
            >>> import os, tempfile, torch, lateops
            >>> folder = tempfile.TemporaryDirectory()
            >>> lateops.Corpus(torch.randn(2, 5, 8)).save(f"{folder.name}/corpus.safetensors")
            >>> os.listdir(folder.name)
            ['corpus.safetensors']
        """
        with durable.saving(Path(path)) as file:
            storage.write(file, self._store.state)

    def add(self, d: Any, d_mask: Any = None, *, d_sign: Any = None, ids: Any = None) -> list[Id]:
        """Adds all the documents, or if it raises none of them.

        Args:
            d, d_mask, d_sign: As for `Corpus`. D, and having signs, must be as before.
            ids: One for each document, none of them in the corpus. Integer ids may be left out,
                and then count on from the highest that the corpus ever had.

        Returns:
            The new documents' ids.

        Example:
            >>> import torch, lateops
            >>> lateops.Corpus(torch.randn(3, 5, 8)).add([torch.randn(2, 8), torch.randn(9, 8)])
            [3, 4]
        """
        return self._add(d, d_mask, d_sign, ids).tolist()

    def _add(self, d: Any, d_mask: Any, d_sign: Any, ids: Any) -> Any:
        ids = None if ids is None else read_new_ids(ids)
        with torch.no_grad(), progress_bar(self._progress) as bar:
            return updates.add(self._store, read_batches(d, d_mask, d_sign), ids, bar)

    def remove(self, ids: Any) -> None:
        """Removes all those documents. If one is not there it raises `KeyError`, and removes none.

        Args:
            ids: A collection of ids, or one.

        Example:
            >>> import torch, lateops
            >>> corpus = lateops.Corpus(torch.randn(4, 5, 8))
            >>> corpus.remove([0, 2])
            >>> corpus.ids
            [1, 3]
        """
        updates.remove(self._store, read_ids("ids", ids))

    def compact(self) -> None:
        """Rewrites the corpus in one piece, and frees the room that removed documents took.

        Example:
            >>> import torch, lateops
            >>> corpus = lateops.Corpus(torch.randn(4, 5, 8))
            >>> corpus.remove(2)
            >>> before = corpus.nbytes
            >>> corpus.compact()
            >>> corpus.nbytes < before
            True
        """
        updates.compact(self._store)

    def refresh(self) -> None:
        """Shows what others have written to the folder since. In memory it does nothing.

        Example:
            >>> import tempfile, torch, lateops
            >>> folder = tempfile.TemporaryDirectory()
            >>> reader = lateops.Corpus.open(folder.name)
            >>> new_ids = lateops.Corpus.open(folder.name).add(torch.randn(2, 5, 8))
            >>> reader.refresh()
            >>> len(reader)
            2
        """
        self._store.refresh()

    @torch.no_grad()
    def search(
        self,
        q: ops.Tokens,
        k: int,
        q_mask: ops.Numbers | None = None,
        *,
        q_sign: ops.Numbers | None = None,
        q_weight: ops.Numbers | None = None,
        reduce: str = "sum",
        include: Any = None,
        exclude: Any = None,
        shortlist: int | None = None,
        backend: str = "auto",
    ) -> Any:
        """Each query's best documents. The work is done on the queries' device.

        Args:
            q: `[Lq, D]`, or Nq queries in any form that `maxsim` takes.
            k: The most hits for a query.
            q_mask, q_weight, reduce, backend: As for `maxsim`.
            q_sign: A sign for each token, if and only if the documents have signs.
            include: Only these ids may be hits: one collection for all queries, or one for each.
                Unknown ids are ignored.
            exclude: These ids are never hits. It is given as `include` is.
            shortlist: With centroids, how many documents their scan passes on to be scored.

        Returns:
            For each query a list of `Hit`, or for `[Lq, D]` just that list. It is best first, with
            equal scores in the order added. A document without tokens is never a hit.

        Example:
            >>> import torch, lateops
            >>> corpus = lateops.Corpus(torch.arange(4.0).view(4, 1, 1))
            >>> corpus.search(torch.ones(1, 1), 2, exclude={3})
            [Hit(id=2, score=2.0), Hit(id=1, score=1.0)]
        """
        search = self._search(q, q_mask, q_sign, q_weight, reduce)
        return search.hits(read_k(k), include, exclude, shortlist=shortlist, backend=backend)

    @torch.no_grad()
    def topk(
        self,
        q: ops.Tokens,
        k: int,
        q_mask: ops.Numbers | None = None,
        *,
        q_sign: ops.Numbers | None = None,
        q_weight: ops.Numbers | None = None,
        reduce: str = "sum",
        candidates: Any = None,
        shortlist: int | None = None,
        backend: str = "auto",
    ) -> TopK:
        """The tensor form of `search`, in which documents without tokens rank too.

        Args:
            q, k, q_mask, q_sign, q_weight, reduce, shortlist, backend: As for `search`.
            candidates: `[Nq, C]` ids, the only ones that are ranked. Every slot counts, and so do
                repeats and the padding -1.

        Returns:
            `(values, ids)`, both `[Nq, min(k, len(corpus))]`, or with candidates `[Nq, min(k, C)]`.
            String ids come as a NumPy array of objects, in which the padding is None.

        Example:
            >>> import torch, lateops
            >>> lateops.Corpus(torch.arange(4.0).view(4, 1, 1)).topk(torch.ones(1, 1, 1), 2)
            TopK(values=tensor([[3., 2.]]), ids=tensor([[3, 2]]))
        """
        search = self._search(q, q_mask, q_sign, q_weight, reduce)
        return search.top(read_k(k), candidates, shortlist, backend)

    @torch.no_grad()
    def explain(
        self,
        q: ops.Tokens,
        id: Id,
        q_mask: ops.Numbers | None = None,
        *,
        q_sign: ops.Numbers | None = None,
        q_weight: ops.Numbers | None = None,
        reduce: str = "sum",
        backend: str = "auto",
    ) -> Explanation:
        """What each query token adds to one document's score, and which token it matched.

        Args:
            q, q_mask, q_sign, q_weight, reduce, backend: As for `search`.
            id: The document.

        Returns:
            `(terms, tokens)`, both `[Lq]` or `[Nq, Lq]`. The terms sum to the score that `search`
            gives. The tokens are rows of `corpus[id]`. Without a match they are 0 and -1.

        Example:
            >>> import torch, lateops
            >>> lateops.Corpus(torch.eye(2)[None]).explain(torch.tensor([[0.0, 3], [2, 1]]), 0)
            Explanation(terms=tensor([3., 2.]), tokens=tensor([1, 0]))
        """
        return self._search(q, q_mask, q_sign, q_weight, reduce).explanation(id, backend)

    def _search(self, *queries: Any) -> Search:
        return Search(self._store.state, self.device, *queries)

    def to(self, device: Device) -> "Corpus":
        """The corpus on another device. This one stays where it is.

        Args:
            device: Where the documents are kept for searching.

        Returns:
            A corpus of its own, or for the durable kind another handle to the same folder.

        Example:
            >>> import torch, lateops
            >>> lateops.Corpus(torch.randn(4, 5, 8)).to("cpu").device
            device(type='cpu')
        """
        self._store.state.require_unchanged_files()
        return self._on(self._store.to(_resolved(device)), self._progress)

    def __getitem__(self, id: Id) -> Tensor:
        """A copy of the real tokens of the document `id`, `[L, D]`, decoded from what is stored.

        Example:
            >>> import torch, lateops
            >>> lateops.Corpus(torch.ones(1, 2, 3), [[1, 0]], ids=["a"])["a"]
            tensor([[1., 1., 1.]])
        """
        state = self._store.state
        state.require_unchanged_files()
        segment, position = state.locate(id)
        return segment.tables.document(position)

    def __contains__(self, id: Any) -> bool:
        try:
            return is_one_id(id) and bool(self._store.state.positions_of(read_ids("id", id)) >= 0)
        except TypeError:
            return False

    def __iter__(self) -> Iterator[Id]:
        return iter(self.ids)

    def __len__(self) -> int:
        return sum(segment.live for segment in self._store.state.segments)

    def __repr__(self) -> str:
        return f"Corpus({len(self)} documents, D={self.dim}, {self.precision!r}, on {self.device})"

    def __getstate__(self) -> dict[str, Any]:
        """What `save` would write. The empty tensor lets `torch.load` map the device."""
        storage.write(file := io.BytesIO(), self._store.state)
        data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        return {
            "file": data,
            "on": data.new_empty(0, device=self.device),
            "progress": self._progress,
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        contents = Contents(pickled["file"].cpu().numpy())
        storage.require_known_format("the pickle", contents.metadata)
        self._store = Store(storage.read(contents), pickled["on"].device)
        self._progress = pickled["progress"]

    @property
    def ids(self) -> list[Id]:
        """The documents' ids, in the order added."""
        return [id for segment in self._store.state.segments for id in segment.live_ids.tolist()]

    @property
    def precision(self) -> str:
        """What is kept of each token."""
        return self._store.state.encoding.precision

    @property
    def dim(self) -> int | None:
        """D, or None for a new folder, whose first documents settle it."""
        return self._store.state.encoding.dim or None

    @property
    def device(self) -> torch.device:
        """Where the documents are kept."""
        return self._store.device or CPU

    @property
    def nbytes(self) -> int:
        """The size of the stored documents, without ids. Removed ones count until freed."""
        return nbytes_of([segment.tables for segment in self._store.state.segments])

    @property
    def _default_id_span(self) -> int | None:
        """How many default ids were ever given out, or None if the user has given any id."""
        numbering = self._store.state.numbering
        return numbering.next_id if numbering.kind == "default" else None


def _encoding(precision: str, normalize: bool | None, centroids: Any) -> Encoding:
    return Encoding(precision, 0, False, bool(normalize), read_centroids(precision, centroids))


def _resolved(device: Device) -> torch.device:
    """With its index, so that it equals the device of the tensors on it."""
    return torch.empty(0, device=device).device
