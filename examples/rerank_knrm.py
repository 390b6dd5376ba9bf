"""Reranks BM25's top 100 with K-NRM and Conv-KNRM, trained on a BEIR folder's own judgements.

Five folds by query: three train, one picks the step to stop at, and one is scored.
"""

import argparse
import copy
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import bm25s
import torch
from beir_folder import read_collection
from ranking import ndcg
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

from lateops.nn import KNRM, ConvKNRM, KernelPooling

EMBEDDINGS = "sentence-transformers/all-MiniLM-L6-v2"  # only its table of word pieces
FOLDS, BATCH, LONGEST, CHECKS = 5, 32, 128, 6
RANKERS: dict[str, Callable[[int], nn.Module]] = {
    "exact match only": lambda dim: KNRM(KernelPooling([1.0], [0.001])),
    "K-NRM": lambda dim: KNRM(),
    "Conv-KNRM": ConvKNRM,
}


class Reranking:
    """Token ids, with 0 for padding, and each query's BM25 candidates."""

    def __init__(self, folder: Path) -> None:
        documents, queries, self.judgements = read_collection(folder)
        self.names, texts = list(documents), [*queries.values(), *documents.values()]
        index = bm25s.BM25()
        index.index(bm25s.tokenize(texts[len(queries) :], show_progress=False), show_progress=False)
        asked = bm25s.tokenize(texts[: len(queries)], show_progress=False)
        found = index.retrieve(asked, k=min(100, len(documents)), show_progress=False)
        self.candidates, self.bm25 = (
            torch.tensor(found.documents).long(),
            torch.tensor(found.scores),
        )
        self.relevant = torch.tensor(
            [
                [judged.get(self.names[n], 0) > 0 for n in row]
                for judged, row in zip(
                    self.judgements.values(), self.candidates.tolist(), strict=True
                )
            ]
        )
        options = {"add_special_tokens": False, "truncation": True, "max_length": LONGEST}
        ids = AutoTokenizer.from_pretrained(EMBEDDINGS)(
            texts, padding=True, return_tensors="pt", **options
        )
        used, renumbered = nn.functional.pad(ids.input_ids, (0, 1)).unique(return_inverse=True)
        self.queries, self.documents = renumbered.split([len(queries), len(documents)])
        self.table = (
            AutoModel.from_pretrained(EMBEDDINGS).get_input_embeddings().weight.detach()[used]
        )

    def ndcg(self, queries: Tensor, scores: Tensor) -> float:
        judged = list(self.judgements.items())
        return ndcg(dict(judged[n] for n in queries), self.names, scores, self.candidates[queries])


class Model(nn.Module):
    def __init__(self, table: Tensor, ranker: nn.Module) -> None:
        super().__init__()
        self.embedding, self.ranker = (
            nn.Embedding.from_pretrained(table.clone(), freeze=False),
            ranker,
        )

    def forward(self, q: Tensor, d: Tensor) -> Tensor:
        """Ids `[Nq, Lq]` and `[Nq, C, Ld]` to scores `[Nq, C]`."""
        q, d = (ids[..., : max(int((ids > 0).sum(-1).max()), 1)] for ids in (q, d))
        return self.ranker(self.embedding(q), self.embedding(d), q > 0, d > 0)


class PlainPooling(KernelPooling):
    """Kernel pooling as other libraries write it, storing every kernel's every similarity."""

    def forward(self, q: Any, d: Any, *masks: Any, **_: Any) -> Tensor:
        q, d = nn.functional.normalize(q, dim=-1), nn.functional.normalize(d, dim=-1)
        cosines = torch.einsum("nid,ncjd->ncij", q, d)[..., None]
        heights = torch.exp(-0.5 * ((cosines - self.mu) / self.sigma) ** 2)
        counts = (heights * masks[1][:, :, None, :, None]).sum(3)
        return (counts.clamp(min=1e-10).log() * masks[0][:, None, :, None]).sum(2)


def training_steps(model: Model, data: Reranking, queries: Tensor) -> Iterator[float]:
    """Takes one step of the pairwise hinge loss each time, and yields the loss."""
    usable = queries[data.relevant[queries].any(1) & ~data.relevant[queries].all(1)]
    if not len(usable):
        raise ValueError("no training query has both a relevant and another candidate")
    generator = torch.Generator().manual_seed(0)
    last = list(model.ranker.get_submodule("linear").parameters())
    rest = [p for p in model.parameters() if all(p is not other for other in last)]
    optimizer = torch.optim.Adam(
        [{"params": last, "lr": 2e-2}, {"params": rest, "lr": 1e-4}], fused=True
    )
    while True:
        batch = usable[torch.randint(len(usable), (BATCH,), generator=generator)]
        kinds = (data.relevant[batch], ~data.relevant[batch])
        slots = torch.cat([kind.float().multinomial(1, generator=generator) for kind in kinds], 1)
        scores = model(data.queries[batch], data.documents[data.candidates[batch].gather(1, slots)])
        loss = (1 - scores[:, 0] + scores[:, 1]).relu().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


@torch.no_grad()
def rerank(model: Model, data: Reranking, queries: Tensor) -> Tensor:
    return torch.cat(
        [model(data.queries[n], data.documents[data.candidates[n]]) for n in queries.split(1)]
    )


def new_model(name: str, data: Reranking) -> Model:
    torch.manual_seed(0)
    return Model(data.table, RANKERS[name](data.table.shape[1]))


def cross_validate(name: str, data: Reranking, steps: int) -> float:
    order = torch.randperm(len(data.queries), generator=torch.Generator().manual_seed(0))
    folds, scores = order.tensor_split(FOLDS), torch.empty_like(data.bm25)
    for n in tqdm(range(FOLDS), desc=name, disable=None):
        test, validation, *training = (folds[(n + k) % FOLDS] for k in range(FOLDS))
        model, best = new_model(name, data), -1.0
        trainer = training_steps(model, data, torch.cat(training))
        for _ in range(CHECKS):
            for _ in range(max(steps // CHECKS, 1)):
                next(trainer)
            if (quality := data.ndcg(validation, rerank(model, data, validation))) > best:
                best, chosen = quality, copy.deepcopy(model)
        scores[test] = rerank(chosen, data, test)
    return data.ndcg(torch.arange(len(scores)), scores)


def follow_plain_torch(name: str, data: Reranking, steps: int) -> str:
    """Trains the model beside two plain torch twins, on the same batches.

    One runs free. The other takes the model's weights before each step, since training can amplify
    any rounding difference: under Conv-KNRM, plain torch in float32 soon leaves its own float64.
    """
    models = fused, in_step, free = [new_model(name, data) for _ in range(3)]
    pooling = fused.ranker.get_submodule("pooling")
    for twin in (in_step, free):
        twin.ranker.pooling = PlainPooling(pooling.get_buffer("mu"), pooling.get_buffer("sigma"))
    trainers = [training_steps(model, data, torch.arange(len(data.queries))) for model in models]
    records = torch.empty(steps, len(models), 2, dtype=torch.float64)  # the loss, and milliseconds
    for step in range(steps):
        in_step.load_state_dict(fused.state_dict())
        for n, trainer in enumerate(trainers):
            start = time.perf_counter()
            records[step, n, 0] = next(trainer)
            records[step, n, 1] = 1e3 * (time.perf_counter() - start)
    gaps, times = (
        (records[:, :, 0] - records[:, :1, 0]).abs().amax(0),
        records[:, :, 1].median(0).values,
    )
    if not gaps[1] < 1e-4:
        raise ArithmeticError(f"{name}: the loss left plain torch's by {gaps[1]:.2g}")
    return f"{times[0]:.1f} | {times[1]:.1f} | {gaps[1]:.0e} | {gaps[2]:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=240)
    args = parser.parse_args()
    data = Reranking(args.folder)
    if len(data.queries) < FOLDS:
        parser.error(f"the folder needs at least {FOLDS} judged queries")
    print(
        "| Ranker | nDCG@10 | ms per step | In plain torch "
        "| Loss gap, same weights | Loss gap, own weights |"
    )
    print(f"| BM25 | {data.ndcg(torch.arange(len(data.queries)), data.bm25):.3f} | | | | |")
    for name in RANKERS:
        quality = cross_validate(name, data, args.steps)
        print(
            f"| {name} | {quality:.3f} | {follow_plain_torch(name, data, min(args.steps, 40))} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
