"""A PyLate index on a durable `Corpus`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from lateops._input.arguments import axes_of
from lateops.search.corpus import Corpus
from lateops.search.store.folder import erase
from lateops.search.store.ids import Id, read_ids


class Index:
    """An end-to-end index for `pylate.retrieve.ColBERT`. Its `corpus` is the `Corpus` behind it.

    Args:
        index_folder, index_name: The corpus lives in `index_folder/index_name`, as in PyLate.
        override: Whether to delete the corpus that is there already.
        shortlist: As for `Corpus.search`.
        **options: Those of `Corpus.open`, such as `precision` and `device`.

    Example:
        >>> import tempfile, torch
        >>> from lateops.integrations.pylate_index import Index
        >>> folder = tempfile.TemporaryDirectory()
        >>> index = Index(folder.name).add_documents(["a", "b"], torch.eye(2)[:, None])
        >>> index([torch.tensor([[1.0, 3.0]])], k=1)
        [[{'id': 'b', 'score': 3.0}]]
    """

    is_end_to_end_index = True

    def __init__(
        self,
        index_folder: str | os.PathLike[str] = "indexes",
        index_name: str = "colbert",
        override: bool = False,
        *,
        shortlist: int | None = None,
        **options: Any,
    ) -> None:
        folder = Path(index_folder, index_name)
        if override:
            erase(folder)
        self.corpus, self.shortlist = Corpus.open(folder, **options), shortlist

    def add_documents(
        self, documents_ids: Any, documents_embeddings: Any, batch_size: int | None = None
    ) -> "Index":
        """Adds documents, and returns the index. An id that is there already raises.

        Args:
            documents_ids: N ids, or one.
            documents_embeddings: What the model's `encode` gave: N items `[L, D]`, or one.
            batch_size: PyLate's other indexes take it. Here it changes nothing.

        Example:
            >>> import tempfile, torch
            >>> from lateops.integrations.pylate_index import Index
            >>> folder = tempfile.TemporaryDirectory()
            >>> index = Index(folder.name).add_documents(["a", "b"], torch.eye(2)[:, None])
            >>> index.corpus.ids
            ['a', 'b']
        """
        self.corpus.add(documents_embeddings, ids=documents_ids)
        return self

    def remove_documents(self, documents_ids: Any) -> "Index":
        """Removes documents, and returns the index. As in PyLate, unknown ids are ignored.

        Args:
            documents_ids: A collection of ids, or one.

        Example:
            >>> import tempfile, torch
            >>> from lateops.integrations.pylate_index import Index
            >>> folder = tempfile.TemporaryDirectory()
            >>> index = Index(folder.name).add_documents(["a", "b"], torch.eye(2)[:, None])
            >>> index.remove_documents(["a", "z"]).corpus.ids
            ['b']
        """
        self.corpus.refresh()
        ids = read_ids("documents_ids", documents_ids).tolist()
        self.corpus.remove([id for id in ids if id in self.corpus])
        return self

    def get_documents_embeddings(self, documents_ids: Sequence[Sequence[Id]]) -> list[list[Tensor]]:
        """Reads documents back.

        Args:
            documents_ids: A list of ids for each query.

        Returns:
            Lists of the same lengths, with each document's tokens `[L, D]`.

        Example:
            >>> import tempfile, torch
            >>> from lateops.integrations.pylate_index import Index
            >>> folder = tempfile.TemporaryDirectory()
            >>> index = Index(folder.name).add_documents(["a", "b"], torch.eye(2)[:, None])
            >>> index.get_documents_embeddings([["b"]])
            [[tensor([[0., 1.]])]]
        """
        return [[self.corpus[id] for id in ids] for ids in documents_ids]

    def __call__(
        self, queries_embeddings: Any, k: int = 10, subset: Any = None
    ) -> list[list[dict[str, Any]]]:
        """Searches the documents.

        Args:
            queries_embeddings: Nq items `[Lq, D]`, or one.
            k: The most results for a query.
            subset: The ids that may be results: one list for all queries, or one for each.

        Returns:
            For each query, its results' "id" and "score", best first.

        Example:
            >>> import tempfile, torch
            >>> from lateops.integrations.pylate_index import Index
            >>> folder = tempfile.TemporaryDirectory()
            >>> index = Index(folder.name).add_documents(["a", "b"], torch.eye(2)[:, None])
            >>> index([torch.tensor([[1.0, 3.0]])], subset=["a"])
            [[{'id': 'a', 'score': 1.0}]]
        """
        hits = self.corpus.search(queries_embeddings, k, include=subset, shortlist=self.shortlist)
        rows = [hits] if axes_of(queries_embeddings) == 2 else hits
        return [[hit._asdict() for hit in row] for row in rows]
