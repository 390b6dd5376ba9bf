"""Measures approximate search: time against recall. Each part runs by itself.

embed    encodes the folder, for a later `peers` in an environment that cannot
peers    every precision beside fast-plaid and xtr-warp-rs, and the chart of them
million  documents that are spliced from the folder's, built from a generator
gpu      a spliced collection on the GPU, beside fast-plaid
signed   Signed MaxSim on the negation task; the folder is that of a signed model
untuned  other k, batches, pages, other D, AVX2 alone, and 50 documents
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import record
import search_data
import search_indexes
import torch
from report import figure
from search_data import Embedded, recall
from search_indexes import K, timed_build
from timing import peak_bytes, race

import lateops
from lateops._backends import cpu

ROOT = Path(__file__).parents[1]
Rows = Iterator[list[str]]


def milliseconds(searches: dict[Any, Callable[[Any], Any]], queries: list[Any]) -> dict[Any, float]:
    """The mean time of a query. A sample runs through all of them, and the searches take turns."""
    calls: dict[Any, Any] = {
        name: partial(lambda s: [*map(s, queries)], s) for name, s in searches.items()
    }
    return {name: t["ms"] / len(queries) for name, t in race(calls, "cpu", 1.0).items()}


def ids_of(found: list[Any]) -> list[list[int]]:
    return [[hit[0] for hit in hits] for hits in found]


def peers(args: argparse.Namespace, data: Embedded) -> Rows:
    from beir_folder import read_collection
    from ranking import ndcg

    texts, best = read_collection(args.folder), lateops.topk(data.queries, data.documents, K).ids
    contenders = [*search_indexes.ours(data)]
    if not args.without_peers:
        contenders += search_indexes.fast_plaid(data, args.cache)
        contenders += search_indexes.xtr_warp(data, args.cache)
    found = [[*map(contender.search, data.queries)] for contender in contenders]
    times = milliseconds({n: c.search for n, c in enumerate(contenders)}, data.queries[::3])
    for n, (contender, hits) in enumerate(zip(contenders, found, strict=True)):
        # A short list repeats its last hit, which counts once.
        full = torch.tensor([(own + own[-1:] * K)[:K] if own else [(0, 0.0)] * K for own in hits])
        quality = ndcg(texts.judgements, [*texts.documents], full[..., 1], full[..., 0].long())
        share, size = recall(ids_of(hits), best.tolist()), contender.nbytes
        cells = [f"{times[n]:.3f}", f"{share:.3f}", f"{quality:.4f}"]
        cells += [f"{size / len(data.documents.values):.1f}", figure(contender.build_seconds)]
        yield [contender.name, contender.setting, *cells]


def million(args: argparse.Namespace, data: Embedded) -> Rows:
    spliced, queries = search_data.Spliced(data.documents, args.count or 10**6), data.queries
    best = [spliced.scores(query).topk(K).indices.tolist() for query in queries]
    with tempfile.TemporaryDirectory(dir=args.cache) as folder:
        corpus, start = lateops.Corpus.open(folder, precision="4bit"), time.perf_counter()
        peak = peak_bytes(lambda: corpus.add(spliced.batches()), "cpu")
        built = [figure(time.perf_counter() - start), f"{peak / 1e9:.2f}"]
        scanned, seconds = timed_build(spliced.batches(), precision="int8")
        search, scan = partial(corpus.search, k=K), partial(scanned.search, k=K)
        # The scan's time does not depend on the query, so a few do for it.
        scan_ms = milliseconds({"int8": scan}, queries[:4])["int8"]
        yield ['"int8"', figure(scan_ms), "", "", figure(scanned.nbytes / 1e6), figure(seconds), ""]
        searches = {"defaults": search}
        searches |= {f"shortlist={n}": partial(search, shortlist=n) for n in (256, 1024, 4096)}
        shares = {name: recall(ids_of([*map(s, queries)]), best) for name, s in searches.items()}
        for name, ms in milliseconds(dict(searches), queries).items():
            cells = [figure(ms), f"{scan_ms / ms:.1f}x", f"{shares[name]:.3f}"]
            yield [f'"4bit", {name}', *cells, figure(corpus.nbytes / 1e6), *built]


def gpu(args: argparse.Namespace, data: Embedded) -> Rows:
    spliced = search_data.Spliced(data.documents, args.count or 58_000)
    documents = lateops.pack([item for batch in spliced.batches() for item in batch])
    queries = torch.stack(data.queries).to("cuda", torch.float16)
    data = Embedded(list(queries), documents.to("cuda", torch.float16))
    best = lateops.topk(queries, data.documents, K).ids.tolist()
    contenders = [
        c for c in search_indexes.ours(data, ("exact", "4bit")) if c.setting == "defaults"
    ]
    if not args.without_peers:
        contenders += search_indexes.fast_plaid(data, args.cache / "gpu")
    searches = {n: contender.search for n, contender in enumerate(contenders)}
    shares = [recall(ids_of(search(queries)), best) for search in searches.values()]
    alone, together = milliseconds(searches, data.queries[::8]), milliseconds(searches, [queries])
    for n, contender in enumerate(contenders):
        cells = [figure(alone[n]), figure(together[n] / len(queries)), f"{shares[n]:.3f}"]
        yield [contender.name, contender.setting, *cells, figure(contender.build_seconds)]


def signed(args: argparse.Namespace, _: None) -> Rows:
    q, q_sign, d, signs, relevant = search_data.negation(
        args.folder, args.count or 10**5, args.cache
    )
    queries = list(zip(q, q_sign, strict=True))
    corpora = {p: lateops.Corpus(d, d_sign=signs, precision=p) for p in ("exact", "4bit", "2bit")}
    searches: dict[str, Any] = {
        name: partial(lambda c, query: c.search(query[0], K, q_sign=query[1]), corpus)
        for name, corpus in corpora.items()
    }
    found = {name: ids_of([*map(search, queries)]) for name, search in searches.items()}
    times, discounts = milliseconds(searches, queries[::3]), 1 / torch.arange(2, K + 2).log2()
    ideal = (torch.arange(K) < relevant.sum(1, keepdim=True)).float() @ discounts
    for name, ids in found.items():
        quality = (relevant.gather(1, torch.tensor(ids)).float() @ discounts / ideal).mean()
        cells = [figure(times[name]), f"{times['exact'] / times[name]:.1f}x", f"{quality:.4f}"]
        yield [f'"{name}"', *cells, f"{recall(ids, found['exact']):.3f}"]


def untuned(args: argparse.Namespace, data: Embedded) -> Rows:
    def compare(case: str, data: Embedded, corpora: Any = None, k: int = K, batch: int = 1) -> Any:
        exact, small = corpora or built(data)
        queries: list[Any] = data.queries[::3]
        if batch > 1:
            queries = [lateops.pack(data.queries[:batch])]
        searches = {"full": lambda q: lateops.topk(q, data.documents, k)}
        searches |= {"exact": partial(exact.topk, k=k), "4bit": partial(small.topk, k=k)}
        share = recall(*(corpus.topk(data.queries, k).ids.tolist() for corpus in (small, exact)))
        times = milliseconds(dict(searches), queries)
        return [
            case,
            *(f"{times['full'] / times[p]:.1f}x" for p in ("exact", "4bit")),
            f"{share:.3f}",
        ]

    def built(data: Embedded) -> list[lateops.Corpus]:
        return [lateops.Corpus(data.documents, precision=p) for p in ("exact", "4bit")]

    corpora = built(data)
    for k in (1, 100, 1000):
        yield compare(f"k = {k:,}", data, corpora, k)
    for batch in (8, 32):
        yield compare(f"batches of {batch}", data, corpora, batch=batch)
    if "avx2" in cpu.INSTRUCTION_SETS:
        with mock.patch.object(cpu, "instruction_set", "avx2"):
            yield compare("AVX2 alone", data, corpora)
    del corpora
    yield compare("50 documents", data.first(50))
    count = args.count or 1000
    yield compare(f"{count:,} pages of 1,030 tokens", search_data.pages(data, count))
    for dim in (48, 320):
        yield compare(f"D = {dim}", search_data.projected(data, dim))


PARTS: dict[str, tuple[Any, list[str]]] = {
    "peers": (peers, ["Index", "Setting", "ms", "Recall", "nDCG@10", "Bytes a token", "Build, s"]),
    "million": (million, ["Precision", "ms", "Speed", "Recall", "MB", "Build, s", "Peak, GB"]),
    "gpu": (gpu, ["Index", "Setting", "ms", "ms a query in a batch", "Recall", "Build, s"]),
    "signed": (signed, ["Precision", "ms", "Speed", "nDCG@10", "Recall"]),
    "untuned": (untuned, ["Case", '"exact"', '"4bit"', "Its recall"]),
}


def chart(rows: list[list[str]], path: Path) -> None:
    from matplotlib.figure import Figure

    lines: dict[str, list[tuple[float, float]]] = {}
    axes = (picture := Figure(figsize=(7, 4), layout="constrained")).subplots()
    for index, setting, ms, share, *_ in rows:
        lines.setdefault(index, []).append((float(ms), float(share)))
        if setting == "defaults":
            axes.plot(float(ms), float(share), "ko", markersize=11, fillstyle="none", mew=0.7)
    for index, points in lines.items():
        axes.plot(*zip(*sorted(points), strict=True), "o-", label=index)
    axes.set(xscale="log", xlabel="Milliseconds a query", ylabel="Share of the exact top 10")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend(title="Rings mark the defaults", loc="lower right")
    picture.savefig(path, dpi=110)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("part", choices=["embed", *PARTS])
    parser.add_argument("folder", type=Path, help="in BEIR's layout")
    parser.add_argument("--model", default="colbert-ir/colbertv2.0")
    parser.add_argument("--documents", type=int, help="use only that many of the folder's")
    parser.add_argument("--count", type=int, help="of spliced documents, signed ones or pages")
    parser.add_argument("--without-peers", action="store_true")
    parser.add_argument("--cache", type=Path, default=search_data.CACHE)
    parser.add_argument("--json", type=Path, help="by default bench/results/approximate-PART.json")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs/recall.png")
    args = parser.parse_args()
    args.cache /= args.folder.resolve().name
    data = None
    if args.part != "signed":
        args.cache /= Path(args.model).name
        data = search_data.embedded(args.folder, args.model, args.cache)
        data = data.first(args.documents) if args.documents else data
    if args.part == "embed":
        return
    measure, header = PARTS[args.part]
    rows: list[list[str]] = []

    def kept() -> Rows:
        for row in measure(args, data):
            rows.append(row)
            yield row

    path = args.json or ROOT / f"bench/results/approximate-{args.part}.json"
    record.tabulate(header, kept(), "cuda" if args.part == "gpu" else "cpu", path)
    if args.part == "peers":
        chart(rows, args.chart)


if __name__ == "__main__":
    main()
