"""The collections on which approximate search is measured."""

import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import torch
from beir_folder import read_collection
from precision import fast_precision
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import normalize

import lateops
from lateops._core.padding import offsets_of

CACHE = Path.home() / ".cache" / "lateops" / "approximate"
SPLICED_BATCH = 2000


class Embedded(NamedTuple):
    queries: list[Tensor]
    documents: lateops.Packed

    @property
    def items(self) -> list[Tensor]:
        return list(self.documents)

    def first(self, documents: int | None) -> "Embedded":
        return Embedded(self.queries, lateops.pack(self.items[:documents]))


class Signed(NamedTuple):
    q: list[Tensor]
    q_sign: list[Tensor]
    d: lateops.Packed
    d_sign: Tensor
    relevant: Tensor  # [queries, documents]


def embedded(folder: Path, model: str, cache: Path) -> Embedded:
    """Kept in `cache`, where an environment without a recent sentence-transformers can read it."""
    path = cache / "embeddings.safetensors"
    if not path.exists():
        from colbert_embeddings import embed

        texts = read_collection(folder)
        _save(path, *embed(list(texts.queries.values()), list(texts.documents.values()), model))
    return _load(path)


def negation(model: Path, documents: int, cache: Path) -> Signed:
    """The negation task in words that the signed model has not seen, with 100 queries."""
    import negation_task

    rng = random.Random(0)
    task = negation_task.generate(rng, negation_task.UNSEEN, 100, max(documents // 400, 1))
    path = cache / f"negation-{len(task.documents)}.safetensors"
    if not path.exists():
        from lateops.integrations.sentence_transformers import SignedMultiVectorEncoder

        encoder = SignedMultiVectorEncoder(str(model))
        with fast_precision(encoder.device):
            asked = encoder.query_arguments(task.queries)
            held = encoder.document_arguments(
                task.documents, batch_size=256, show_progress_bar=True
            )
        _save(
            path, _sign_first(asked["q"], asked["q_sign"]), _sign_first(held["d"], held["d_sign"])
        )
    saved = _load(path)
    values, offsets = saved.documents.values, saved.documents.offsets
    q, q_sign = ([row[:, at].contiguous() for row in saved.queries] for at in (slice(1, None), 0))
    d = lateops.Packed(values[:, 1:], offsets)
    return Signed(q, q_sign, d, values[:, 0].contiguous(), task.relevant)


def _sign_first(items: list[Tensor], signs: list[Tensor]) -> list[Tensor]:
    pairs = zip(items, signs, strict=True)
    return [torch.cat([sign[:, None].float(), rows.float()], 1).cpu() for rows, sign in pairs]


def _save(path: Path, queries: list[Tensor], documents: list[Tensor]) -> None:
    q, d = lateops.pack(queries), lateops.pack(documents)
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {"q": q.values, "q_offsets": q.offsets, "d": d.values, "d_offsets": d.offsets}
    save_file(tensors, path.with_suffix(".partial"))
    path.with_suffix(".partial").replace(path)


def _load(path: Path) -> Embedded:
    saved = load_file(path)
    queries = [item.clone() for item in saved["q"].split(saved["q_offsets"].diff().tolist())]
    return Embedded(queries, lateops.Packed(saved["d"].clone(), saved["d_offsets"].clone()))


class Spliced:
    """Documents made of the first, middle and last third of three random ones."""

    def __init__(self, source: lateops.Packed, count: int) -> None:
        starts, lengths = source.offsets[:-1, None], source.offsets.diff()[:, None]
        cuts = (starts + lengths * torch.arange(3) // 3).flatten()
        self.thirds = lateops.Packed(source.values, torch.cat([cuts, source.offsets[-1:]]))
        chosen = torch.randint(len(starts), (count, 3), generator=torch.Generator().manual_seed(0))
        self.parts = 3 * chosen + torch.arange(3)

    def batches(self) -> Iterator[lateops.Packed]:
        offsets = self.thirds.offsets
        for parts in self.parts.split(SPLICED_BATCH):
            lengths = (offsets[parts + 1] - offsets[parts]).flatten()
            own = offsets_of(lengths)
            tokens = (offsets[parts].flatten() - own[:-1]).repeat_interleave(lengths)
            tokens += torch.arange(len(tokens))
            yield lateops.Packed(self.thirds.values[tokens], own[::3].contiguous())

    def scores(self, query: Tensor) -> Tensor:
        """Exact, from each third's best similarities, and so without the documents' tokens."""
        best, winners = lateops.matches(query, self.thirds)
        best = best.where(winners >= 0, -torch.inf)
        return torch.cat([best[parts].amax(1).sum(1) for parts in self.parts.split(1 << 14)])


def pages(data: Embedded, count: int, length: int = 1030) -> Embedded:
    """Each page is a run of tokens from shuffled documents."""
    items, rng = data.items, random.Random(0)
    each = 2 * length * len(items) // len(data.documents.values) + 1
    rows = [torch.cat(rng.choices(items, k=each))[:length] for _ in range(count)]
    return Embedded(data.queries, lateops.pack(rows))


def projected(data: Embedded, dim: int) -> Embedded:
    """The same tokens in another D, through a random matrix."""
    values, generator = data.documents.values, torch.Generator().manual_seed(0)
    matrix = torch.randn(values.shape[1], dim, generator=generator)
    documents = lateops.Packed(normalize(values @ matrix), data.documents.offsets)
    return Embedded([normalize(query @ matrix) for query in data.queries], documents)


def recall(found: list[Any], best: list[Any]) -> float:
    """The mean share of each query's best ids that were found."""
    shares = [
        len({*ids} & {*wanted}) / len(wanted) for ids, wanted in zip(found, best, strict=True)
    ]
    return sum(shares) / len(shares)
