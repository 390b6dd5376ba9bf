"""Times each installed host's own losses and scoring, with and without lateops's adapter.

The encoder is a one-layer toy, so that the scoring shows; a real one adds the same time to both.
Rows "on embeddings" have no encoder at all.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import record
import torch
from report import figure
from timing import Call, peak_bytes, race
from tiny_model import DOCUMENTS, QUERIES, save_tiny_bert
from torch.nn.functional import normalize

from lateops.integrations import colpali, pylate, sentence_transformers

BATCH = 60
TEXTS = [text * 5 for text in QUERIES] * 10, [(text + " ") * 12 for text in DOCUMENTS] * 10
Race = tuple[str, Call, Call]


def training(loss: Callable[..., torch.Tensor], *arguments: Any) -> Call:
    return lambda: loss(*arguments).backward()


def on_embeddings(scorers: list[Callable[..., torch.Tensor]], *document_axes: int) -> list[Call]:
    """Each scorer's step, for 32 queries of 32 tokens, once they have agreed."""
    q, d = (normalize(torch.randn(32, *axes, 128), dim=-1) for axes in ([32], document_axes))
    sides = (q.requires_grad_(), d.requires_grad_())
    masks = [torch.ones(side.shape[:-1], dtype=torch.bool) for side in sides]

    def step(scorer: Callable[..., torch.Tensor]) -> torch.Tensor:
        loss = scorer(*sides, *masks).square().mean()
        torch.autograd.grad(loss, sides)
        return loss

    torch.testing.assert_close(*map(step, scorers), rtol=1e-3, atol=0)
    return [partial(step, scorer) for scorer in scorers]


def races_of_sentence_transformers(folder: str) -> Iterator[Race]:
    from sentence_transformers import MultiVectorEncoder
    from sentence_transformers.multi_vector_encoder import losses, scoring

    ours, model = sentence_transformers, MultiVectorEncoder(folder, device="cpu").eval()
    q, d = (
        dict(model.preprocess(texts, task=task))
        for texts, task in zip(TEXTS, ("query", "document"), strict=True)
    )
    for loss, scorer, labels in (
        (losses.MultiVectorMultipleNegativesRankingLoss, ours.colbert_scores, None),
        (losses.MultiVectorDistillKLDivLoss, ours.colbert_kd_scores, torch.randn(BATCH, 2)),
        (losses.MultiVectorMarginMSELoss, ours.colbert_scores_pairwise, torch.randn(BATCH)),
    ):
        calls = [
            training(loss(model, similarity_fct=f), [q, d, dict(d)], labels) for f in (None, scorer)
        ]
        yield f"sentence-transformers, {loss.__name__} step", calls[0], calls[1]
    for name, scorer_name, axes in (
        ("XTR step on 32x64x32x180 embeddings, `top_k=256`", "xtr_scores", (2, 180)),
        ("distillation step on 32x(8 each)x32x180 embeddings", "colbert_kd_scores", (8, 180)),
        ("margin step on 32 pairs of 32x180 embeddings", "colbert_scores_pairwise", (180,)),
    ):
        calls = on_embeddings([getattr(module, scorer_name) for module in (scoring, ours)], *axes)
        yield f"sentence-transformers, {name}", calls[0], calls[1]
    fused = MultiVectorEncoder(folder, device="cpu", kernel_config=ours.kernel_config())
    items = model.encode_query(TEXTS[0]), model.encode_document(TEXTS[1] * 10)
    host = partial(model.similarity, *items)
    yield "sentence-transformers, `model.similarity`", host, partial(fused.similarity, *items)
    yield "sentence-transformers, an evaluator's `maxsim`", host, partial(ours.maxsim, *items)


def races_of_pylate(folder: str) -> Iterator[Race]:
    from pylate import losses, models, scores

    model = models.ColBERT(folder, device="cpu").eval()
    q, d = (
        model.tokenize(TEXTS[0], is_query=True),
        model.tokenize(TEXTS[1] * 2, is_query=False, pad=True),
    )
    halves = [
        {key: value[part] for key, value in d.items()}
        for part in (slice(BATCH), slice(BATCH, None))
    ]
    for loss, metric, features in (
        (losses.Contrastive, pylate.colbert_scores, [q, *halves]),
        (losses.Distillation, pylate.colbert_kd_scores, [q, d]),
    ):
        settings: list[dict[str, Any]] = [{}, {"score_metric": metric}]
        calls = [
            training(loss(model, **options), features, torch.randn(BATCH, 2))
            for options in settings
        ]
        yield f"PyLate, {loss.__name__} step", calls[0], calls[1]
    calls = on_embeddings([scores.xtr_scores, pylate.xtr_scores], 2, 180)
    yield "PyLate, XTR step on 32x64x32x180 embeddings, `k=256`", calls[0], calls[1]


def races_of_colpali(_: str) -> Iterator[Race]:
    from colpali_engine.loss import late_interaction_losses as theirs
    from colpali_engine.utils.processing_utils import BaseVisualRetrieverProcessor as Processor

    q, d = (normalize(torch.randn(32, n, 128), dim=-1).requires_grad_() for n in (24, 1030))
    for name, options in (
        ("ColbertLoss", {}),
        ("smooth ColbertLoss", {"use_smooth_max": True, "norm_tol": 9}),
    ):
        calls = [training(module.ColbertLoss(**options), q, d) for module in (theirs, colpali)]
        yield f"colpali-engine, {name} on 32x32x24x1030 embeddings", calls[0], calls[1]
    items = list(q.detach()[:8]), list(d.detach().repeat(8, 1, 1))
    calls = [partial(host.score_multi_vector, *items) for host in (Processor, colpali)]
    yield "colpali-engine, `score_multi_vector` on 8x256 pages", calls[0], calls[1]


def measure(folder: str) -> Iterator[list[str]]:
    hosts = [races_of_pylate if find_spec("pylate") else races_of_sentence_transformers]
    for races in hosts + [races_of_colpali] * bool(find_spec("colpali_engine")):
        for name, host, adapted in races(folder):
            ms = [
                found["ms"] for found in race({"host": host, "adapted": adapted}, "cpu", 1).values()
            ]
            peaks = [f"{peak_bytes(call, 'cpu') / 1e6:.1f}" for call in (host, adapted)]
            yield [name, *map(figure, ms), f"**{ms[0] / ms[1]:.1f}x**", *peaks]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    with tempfile.TemporaryDirectory() as temporary:
        header = ["Through the host", "Alone, ms", "With lateops", "Ratio"]
        header += ["Alone, peak MB", "With lateops"]
        record.tabulate(header, measure(save_tiny_bert(temporary)), "cpu", parser.parse_args().json)
