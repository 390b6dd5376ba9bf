"""Indexes under one interface: ours, fast-plaid and xtr-warp-rs, each at several settings."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from search_data import Embedded
from torch import Tensor

import lateops

K = 10
PRECISIONS = ("exact", "int8", "binary", "4bit", "2bit")
SHORTLISTS = (16, 32, 64, 256)
# n_full_scores and n_ivf_probe
PLAID_SETTINGS = ((1024, 4), (256, 4), (384, 2), (256, 2), (256, 1), (128, 1))
WARP_PROBES = (8, 32, 128)


class Contender(NamedTuple):
    name: str
    setting: str
    search: Callable[[Tensor], list[Any]]  # the best K with their scores, for one query or a batch
    nbytes: int
    build_seconds: float


def timed_build(documents: Any, **options: Any) -> tuple[lateops.Corpus, float]:
    start = time.perf_counter()
    corpus = lateops.Corpus(documents, **options)
    return corpus, time.perf_counter() - start


def ours(data: Embedded, precisions: tuple[str, ...] = PRECISIONS) -> Iterator[Contender]:
    for precision in precisions:
        corpus, seconds = timed_build(data.documents, precision=precision)
        for size in (None, *SHORTLISTS) if precision in ("4bit", "2bit") else (None,):
            search = partial(corpus.search, k=K, shortlist=size)
            setting = "defaults" if size is None else f"shortlist={size}"
            yield Contender(f"lateops {precision}", setting, search, corpus.nbytes, seconds)


def _built_once(folder: Path, build: Callable[[], Any]) -> tuple[int, float]:
    """The size of the index in that folder, and the seconds that building it took."""
    note = folder.with_name(f"{folder.name}.json")
    if not note.exists():
        shutil.rmtree(folder, ignore_errors=True)
        start = time.perf_counter()
        build()
        seconds = time.perf_counter() - start
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        note.write_text(json.dumps([size, seconds]))
    size, seconds = json.loads(note.read_text())
    return size, seconds


def _searching(search: Any, **options: Any) -> Any:
    of_batch = partial(search, top_k=K, show_progress=False, **options)
    return lambda q: of_batch(q) if q.ndim == 3 else of_batch(q[None])[0]


def _named(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items()) or "defaults"


def fast_plaid(data: Embedded, cache: Path) -> Iterator[Contender]:
    from fast_plaid.search import FastPlaid

    folder = cache / f"fast-plaid-{len(data.documents)}"
    opened = partial(FastPlaid, str(folder), device=str(data.documents.values.device))
    built = _built_once(folder, lambda: opened().create(data.items))
    index = opened()
    for options in [{}, *({"n_full_scores": n, "n_ivf_probe": p} for n, p in PLAID_SETTINGS)]:
        yield Contender("fast-plaid", _named(options), _searching(index.search, **options), *built)


def xtr_warp(data: Embedded, cache: Path) -> Iterator[Contender]:
    from xtr_warp import XTRWarp

    folder = cache / f"xtr-warp-{len(data.documents)}"
    built = _built_once(folder, lambda: XTRWarp(str(folder)).create(data.items, device="cpu"))
    index = XTRWarp(str(folder)).load("cpu")
    wide = {"centroid_score_threshold": 0.0, "num_threads": torch.get_num_threads()}
    for options in [{}, *({"nprobe": probes, **wide} for probes in WARP_PROBES)]:
        yield Contender("xtr-warp-rs", _named(options), _searching(index.search, **options), *built)
