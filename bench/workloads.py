"""What gets timed: named workloads, random ones, and their inputs."""

import math
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lateops._input.kernel_defaults import DEFAULT_MU, DEFAULT_SIGMA

RAGGED = ("packed", "list", "mapped", "arrow")  # "mapped" is Packed over a read-only file
STORED = ("float16", "bfloat16", "float64", "float8_e4m3fn", "int8", "bits")


@dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, int, int, int]  # Nq, documents per query, Lq, Ld
    op: str = "maxsim"
    dim: int = 128
    dtype: str = "float32"
    grouped: bool = False  # each query has documents of its own, as [Nq, C, Ld, D]
    # "dense"; "padded" or "holes" with a mask; or one of RAGGED. Lengths run from Ld / 10 to Ld.
    form: str = "dense"
    normalize: bool = False
    train: bool = False  # forward and backward
    learned: bool = False  # mu and sigma get gradients
    target: float = 2.0  # times the fastest peer
    against: str = ""  # the peer that the target names, if it is not the fastest
    stored: str = ""  # the documents' own dtype, or "bits". Peers get them converted to `dtype`.
    folder: Path | None = None  # a BEIR folder whose ColBERT embeddings replace random ones

    def __str__(self) -> str:
        parts = [self.op, "x".join(map(str, self.shape)), f"D={self.dim}", self.dtype]
        parts += [f"over {self.stored}"] * bool(self.stored)
        parts += [self.form] * (self.form != "dense")
        flags = ("grouped", "normalize", "train", "learned")
        return " ".join(parts + [flag for flag in flags if getattr(self, flag)])


RERANK = (1, 1000, 32, 300)
POOL: dict[str, Any] = {"op": "kernel_pool", "grouped": True}
ST = "sentence-transformers"

CPU = [
    Workload("rerank", RERANK, target=3.3),
    Workload("rerank, bfloat16", RERANK, dtype="bfloat16", target=3),
    Workload("rerank, float16", RERANK, dtype="float16"),
    Workload("rerank, stored in float16", RERANK, stored="float16"),
    Workload("rerank, cosine", RERANK, normalize=True),
    Workload("rerank, holes", RERANK, form="holes"),
    Workload("rerank, signed", RERANK, op="signed_maxsim"),
    Workload("rerank, Lq = 5", (1, 1000, 5, 300)),
    Workload("rerank, Lq = 39", (1, 1000, 39, 300)),
    Workload("small", (1, 100, 32, 180), target=2.1),
    Workload("tiny", (1, 1, 8, 8), target=1, against="eager"),
    Workload("pages", (1, 500, 32, 1030), target=3),
    Workload("long documents", (1, 3, 32, 30000)),
    Workload("list of 10,000", (1, 10000, 32, 100), form="list"),
    Workload("all pairs", (32, 64, 32, 300), target=2.3),
    Workload("in-batch training", (64, 64, 32, 180), train=True, target=6, against="eager"),
    Workload(
        "small training", (4, 2, 32, 64), grouped=True, train=True, target=1.2, against="eager"
    ),
    Workload("distillation", (32, 16, 32, 180), grouped=True, form="padded", train=True),
    Workload("smooth training", (32, 32, 32, 300), "smooth_maxsim", train=True, against="compiled"),
    Workload("K-NRM", (256, 1, 32, 300), **POOL, target=6),
    Workload("K-NRM training", (256, 1, 32, 300), **POOL, train=True, target=7),
    Workload("K-NRM, learned", (256, 1, 32, 300), **POOL, train=True, learned=True),
    Workload("K-NRM on GloVe", (1000, 1, 10, 200), **POOL, dim=300, target=6),
    Workload("K-NRM counts", (256, 1, 32, 300), "kernel_counts", grouped=True),
]

_BATCH, _PAGES = (128, 128, 32, 300), (128, 128, 1024, 1024)
GPU = [
    replace(workload, dtype="bfloat16") if "float32" not in workload.name else workload
    for workload in (
        Workload("tiny", (1, 1, 8, 8), target=3),
        Workload("rerank", RERANK, target=2.3),
        Workload("rerank 10,000", (1, 10000, 32, 300), target=1),
        Workload("rerank 10,000, ragged", (1, 10000, 32, 300), form="padded", target=1.6),
        Workload("all pairs", _BATCH, target=2.3),
        Workload("search", (4, 4096, 32, 256), target=3),
        Workload("in-batch training", (256, 256, 32, 300), train=True, target=2.5),
        Workload("K-NRM", (32, 1000, 32, 300), **POOL, against="compiled"),
        Workload("all pairs, float32", _BATCH),
        Workload("large-batch training", (1024, 1024, 32, 180), train=True),
        Workload("K-NRM training", (32, 1000, 32, 300), **POOL, train=True, against="compiled"),
        Workload("pages", _PAGES),
        Workload("pages, D = 512", _PAGES, dim=512, target=2.3),
        Workload("distillation", (64, 32, 32, 300), grouped=True, form="padded", train=True),
        Workload(
            "smooth training", (64, 64, 32, 300), "smooth_maxsim", train=True, against="compiled"
        ),
    )
]


def collection(folder: Path) -> list[Workload]:
    """Ragged search over a real collection. Its shapes are filled in from the data."""
    return [
        Workload("search, 1 query, Packed", (1, 0, 0, 0), form="packed", target=4, folder=folder),
        Workload("search, 1 query, list", (1, 0, 0, 0), form="list", target=2.5, folder=folder),
        Workload(
            "search, all queries", (0, 0, 0, 0), form="list", target=12, against=ST, folder=folder
        ),
    ]


def draw(seed: int, count: int, most_flops: float) -> list[Workload]:
    rng, found = random.Random(seed), list[Workload]()

    def spread(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    while len(found) < count:
        op = rng.choice(["maxsim"] * 4 + ["signed_maxsim", "smooth_maxsim", "kernel_pool"])
        q_length = rng.choice([1, 5, 17, 32, 39, spread(1, 1030), spread(8, 128)])
        shape = (rng.choice([1, spread(1, 64)]), spread(2, 10000), q_length, spread(8, 4000))
        grouped, train = rng.random() < 0.3, rng.random() < 0.3
        forms = ["dense", "dense", "padded", "holes"] + list(RAGGED) * (not grouped and not train)
        workload = Workload(
            f"seed {seed}, {len(found)}",
            shape,
            op,
            rng.choice([32, 48, 64, 96, 128, 128, 300, 320, 768]),
            rng.choice(["float32", "float32", "bfloat16", "float16"]),
            grouped,
            rng.choice(forms),
            normalize=op != "kernel_pool" and rng.random() < 0.25,
            train=train,
            learned=op == "kernel_pool" and train and rng.random() < 0.5,
        )
        if workload.dtype == "float32" and rng.random() < 0.5:
            arrow_lacks = ("bfloat16", "float8_e4m3fn") * (workload.form == "arrow")
            bits = ("bits",) * bool(workload.dim % 8)
            kinds = [kind for kind in STORED if kind not in arrow_lacks + bits]
            workload = replace(workload, stored=rng.choice(STORED[:3] if train else kinds))
        elif workload.form == "arrow" and workload.dtype == "bfloat16":
            continue
        cost = 2 * math.prod(shape) * (workload.dim + 400 * (op == "kernel_pool") + 50)
        elements = shape[1] * shape[3] * workload.dim * (shape[0] if grouped else 1)
        if most_flops / 300 < cost < most_flops and elements < 6e7:
            found.append(workload)
    return found


@dataclass
class Data:
    """Padded inputs with finite padding. Contenders turn them into whatever suits them best."""

    q: Tensor
    d: Tensor
    d_mask: Tensor | None
    extra: dict[str, Any]  # the op's further arguments
    stored: Tensor | None = None  # the values of `d` as lateops gets them, if in another dtype

    @property
    def leaves(self) -> list[Tensor]:
        tensors = (self.q, self.d, self.stored, *self.extra.values())
        return [t for t in tensors if isinstance(t, Tensor) and t.requires_grad]

    def documents(self) -> list[Tensor]:
        assert self.d_mask is not None
        return [rows[real] for rows, real in zip(self.d, self.d_mask, strict=True)]


def make_data(workload: Workload, device: str) -> Data:
    if workload.folder:
        return _embeddings(workload, workload.folder, device)
    queries, slots, q_length, d_length = workload.shape
    d_shape = (queries, slots, d_length) if workload.grouped else (slots, d_length)

    def tokens(*shape: int) -> Tensor:
        unit = torch.nn.functional.normalize(
            torch.randn(*shape, workload.dim, device=device), dim=-1
        )
        return unit.to(getattr(torch, workload.dtype)).requires_grad_(workload.train)

    mask = None
    if workload.form != "dense":
        lengths = torch.randint(
            max(d_length // 10, 1), d_length + 1, (*d_shape[:-1], 1), device=device
        )
        mask = torch.arange(d_length, device=device) < lengths
        if workload.form == "holes":
            mask[..., 1:] &= torch.rand(d_shape, device=device)[..., 1:] < 0.85
    extra: dict[str, Any] = {"normalize": True} if workload.normalize else {}
    if workload.op == "signed_maxsim":
        extra["q_sign"] = torch.randn(
            queries, q_length, device=device, requires_grad=workload.train
        )
        extra["d_sign"] = torch.randn(d_shape, device=device, requires_grad=workload.train)
    if workload.op.startswith("kernel"):
        for name, values in (("mu", DEFAULT_MU), ("sigma", DEFAULT_SIGMA)):
            extra[name] = torch.tensor(values, device=device, requires_grad=workload.learned)
    data = Data(tokens(queries, q_length), tokens(*d_shape), mask, extra)
    return _with_stored(data, workload) if workload.stored else data


def _with_stored(data: Data, work: Workload) -> Data:
    q, d = data.q.detach(), data.d.detach()
    if work.stored == "bits":
        stored = torch.from_numpy(np.packbits(d.cpu().numpy() > 0, axis=-1)).to(d.device)
        q, d = q / work.dim**0.5, (d > 0).to(d.dtype) * 2 - 1
    else:
        scale = 127 if work.stored == "int8" else 1
        stored = (d * scale).to(getattr(torch, work.stored))
        q, d = q / scale, stored.to(d.dtype)
    q, d, stored = (t.requires_grad_(work.train and t.is_floating_point()) for t in (q, d, stored))
    return replace(data, q=q, d=d, stored=stored)


def _embeddings(workload: Workload, folder: Path, device: str) -> Data:
    from beir_folder import read_collection
    from colbert_embeddings import embed

    texts = read_collection(folder)
    queries, documents = embed(list(texts.queries.values()), list(texts.documents.values()))
    d = torch.nn.utils.rnn.pad_sequence(documents, batch_first=True)
    mask = torch.arange(d.shape[1]) < torch.tensor([len(rows) for rows in documents])[:, None]
    q = torch.stack(queries[: workload.shape[0] or None])
    return Data(q.to(device), d.to(device), mask.to(device), {})
