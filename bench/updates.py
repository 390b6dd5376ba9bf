"""Times a `Corpus`'s filters and updates, each beside the call that it should cost as much as."""

import argparse
import itertools
import pickle
import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import record
import torch
from report import figure
from timing import Call, race, seconds
from torch import Tensor
from torch.nn.functional import normalize

from lateops import Corpus

K, DIM = 10, 128
HEADER = ["Work", "ms", "Beside", "ms", "Ratio", "Target"]
NAMES: dict[str, Callable[[int], Any]] = {"integer": int, "string": "doc{}".format}
Rows = Iterator[list[str]]


def tokens(*shape: int) -> Tensor:
    return normalize(torch.randn(*shape, DIM), dim=-1)


def row(work: str, ms: float, beside: str, other_ms: float, target: str) -> list[str]:
    return [work, figure(ms), beside, figure(other_ms), f"{ms / other_ms:.2f}x", target]


def raced(calls: dict[str, Call], beside: str, other: Call, target: str) -> Rows:
    found = race(calls | {beside: other}, "cpu", 0.3)
    for work in calls:
        yield row(work, found[work]["ms"], beside, found[beside]["ms"], target)


def filters(count: int) -> Rows:
    q, d = tokens(32), tokens(count, 50)
    half = random.sample(range(count), count // 2)
    for kind, name in NAMES.items():
        search = partial(Corpus(d, ids=map(name, range(count))).search, q, K)
        ids = list(map(name, half))
        forms = {"list": ids, "set": set(ids), "array": np.array(ids)}
        forms |= {"tensor": torch.tensor(ids)} if name is int else {}
        calls: dict[str, Call] = {f"exclude 10 {kind} ids": partial(search, exclude=ids[:10])}
        for form, allowed in forms.items():
            calls[f"include half, {kind} {form}"] = partial(search, include=allowed)
        yield from raced(calls, f"all {count:,}, with {kind} ids", search, "1.15x")

    single, halved = Corpus(d), Corpus(d.half())
    for work, k, exclude in [("exclude 10", K, half[:10]), ("k = 1,000", 1000, None)]:
        ours, other = (partial(c.search, q, k, exclude=exclude) for c in (halved, single))
        yield from raced({f"{work}, float16 rows": ours}, "float32 rows", other, "1.15x")


def long_document(count: int) -> Rows:
    q, short = tokens(32), list(tokens(count, 8))
    with_long = [*short, tokens(2 * count)]
    work = f"{count:,} short documents and one of {2 * count:,} tokens"
    builds = [partial(Corpus, d) for d in (with_long, short)]
    yield from raced({f"build {work}": builds[0]}, "without it", builds[1], "about 1.25x")
    searches = [partial(build().search, q, K) for build in builds]
    yield from raced({"search those": searches[0]}, "without it", searches[1], "about 1.25x")


def narrow_filter(corpus: Corpus, kind: str) -> Rows:
    q, ids = tokens(32), random.sample(corpus.ids, 100)
    candidates = partial(corpus.topk, q, K, candidates=ids)
    work = f"include 100 {kind} ids of {len(corpus):,}"
    yield from raced(
        {work: partial(corpus.search, q, K, include=ids)}, "candidates", candidates, "1x"
    )


def updates(corpora: list[Corpus], label: str, name: Callable[[int], Any], repeats: int) -> Rows:
    """Means, so that the merges count. The first call, which indexes the ids, is left out."""
    d, (large, small) = tokens(100, 8), map(len, corpora)
    gone = [iter(random.sample(corpus.ids, 10 * repeats + 10)) for corpus in corpora]
    new = map(name, itertools.count(large))
    writes: dict[str, Callable[[int], Any]] = {
        "add 100": lambda n: corpora[n].add(d, ids=itertools.islice(new, 100)),
        "remove 10": lambda n: corpora[n].remove(itertools.islice(gone[n], 10)),
    }
    for work, write in writes.items():
        laps = [[seconds(partial(write, n), "cpu") for n in (0, 1)] for _ in range(repeats + 1)]
        ms, other_ms = 1e3 * np.mean(laps[1:], 0)
        yield row(f"{work} of {large:,}, {label}", ms, f"of {small:,}", other_ms, "3x")


def measure(scale: float, folder: Path) -> Rows:
    torch.manual_seed(0)
    random.seed(0)
    yield from filters(int(10_000 * scale))
    yield from long_document(int(20_000 * scale))
    batch = tokens(int(10_000 * scale), 8)
    for kind, name in NAMES.items():
        durable = [Corpus.open(folder / f"{kind}-{n}", precision="int8") for n in range(2)]
        for corpus, batches in zip(durable, (100, 1), strict=True):
            corpus.add([batch] * batches, ids=map(name, range(batches * len(batch))))
        yield from narrow_filter(durable[0], kind)
        repeats = max(int(50 * scale), 2)
        in_memory = [pickle.loads(pickle.dumps(corpus)) for corpus in durable]
        yield from updates(in_memory, f"{kind} ids, in memory", name, repeats)
        del in_memory
        yield from updates(durable, f"{kind} ids, on disk", name, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of every corpus's size")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        record.tabulate(HEADER, measure(args.scale, Path(folder)), "cpu", args.json)


if __name__ == "__main__":
    main()
