"""Searches a BEIR-layout folder with ColBERT embeddings, and prints nDCG@10 and the time taken."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from beir_folder import read_collection
from colbert_embeddings import CACHE, MODEL, embed
from ranking import ndcg
from sentence_transformers import util

import lateops


def timed(call: Callable[[], Any], repeats: int = 3) -> tuple[Any, float]:
    """The result, and the shortest of the times."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return result, min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--cache", type=Path, default=CACHE, help="a folder for the embeddings")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--no-compare", action="store_true", help="leave out sentence-transformers' scoring"
    )
    args = parser.parse_args()
    try:
        texts = read_collection(args.folder, args.split)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    embeddings = embed(
        list(texts.queries.values()), list(texts.documents.values()), args.model, args.cache
    )
    queries, documents = ([item.to(args.device) for item in side] for side in embeddings)
    names, k = list(texts.documents), min(10, len(documents))
    print(f"{len(queries)} queries, {len(documents)} documents, on {args.device}")

    def report(label: str, found: Any, seconds: float, remark: str = "") -> None:
        quality = ndcg(texts.judgements, names, *found)
        print(f"{label:30} nDCG@10 {quality:.4f} {seconds:8.3f} s  {remark}")

    for precision in ("exact", "int8", "binary", "4bit", "2bit"):
        corpus = lateops.Corpus(documents, precision=precision)
        report(
            f"Corpus, {precision}",
            *timed(partial(corpus.topk, queries, k)),
            f"{corpus.nbytes / 1e6:.0f} MB",
        )
    scores, seconds = timed(partial(lateops.maxsim, queries, documents))
    report("lateops.maxsim", scores.topk(k), seconds)
    if not args.no_compare:
        theirs, slower = timed(partial(util.maxsim, queries, documents), repeats=1)
        gap = (theirs - scores).abs().max()
        remark = f"{slower / seconds:.1f}x the time; scores differ by at most {gap:.1e}"
        report("sentence-transformers' maxsim", theirs.topk(k), slower, remark)


if __name__ == "__main__":
    main()
