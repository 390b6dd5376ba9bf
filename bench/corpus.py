"""Times top-10 search by `Corpus` beside lateops's own full scoring."""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import record
import search_data
import torch
from report import figure
from timing import Call, race
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence
from workloads import Workload, make_data

import lateops
from lateops._core.padding import offsets_of
from lateops.search.query import scoring

K = 10
HEADER = ["Documents", "Queries", "exact", "Rescored", "int8", "binary"]
GPU_HEADER = ["exact, ms", "LIK + topk, ms"]


def rescored(search: Call, queries: int) -> float:
    """How many documents were scored exactly for each query, the first k guesses included."""
    with mock.patch.object(scoring, "run", wraps=scoring.run) as spy:
        search()
    pairings = [call.args[0].pairing for call in spy.call_args_list]
    pairs = [
        p.slots * queries if p.candidates is None else int((p.candidates >= 0).sum())
        for p in pairings
    ]
    return sum(pairs) / queries


def rows_for(
    name: str, q: Tensor, d: Any, d_sign: Any = None, **per_token: Tensor
) -> Iterator[list[str]]:
    corpora = {
        p: lateops.Corpus(d, d_sign=d_sign, precision=p) for p in ("exact", "int8", "binary")
    }
    for count in sorted({1, len(q)}):
        own: dict[str, Any] = {key: value[:count] for key, value in per_token.items()}
        calls: dict[str, Call] = {
            "full": partial(lateops.topk, q[:count], d, K, d_sign=d_sign, **own)
        }
        calls |= {p: partial(corpus.topk, q[:count], K, **own) for p, corpus in corpora.items()}
        torch.testing.assert_close(calls["exact"]().values, calls["full"]().values)
        if q.is_cuda and isinstance(d, Tensor) and find_spec("late_interaction_kernels"):
            import late_interaction_kernels as peer

            calls["peer"] = partial(lambda part: peer.maxsim(part, d).topk(K), q[:count])
        ms = {key: found["ms"] for key, found in race(calls, q.device.type, 0.5).items()}
        exact, *approximate = (f"{ms['full'] / ms[p]:.2f}x" for p in corpora)
        scored = figure(rescored(calls["exact"], count))
        others = figure(ms["peer"]) if "peer" in ms else ""
        yield [name, str(count), f"**{exact}**", scored, *approximate, figure(ms["exact"]), others]


def measure(args: argparse.Namespace) -> Iterator[list[str]]:
    torch.manual_seed(0)
    dtype = "bfloat16" if args.device == "cuda" else "float32"
    random = make_data(Workload("", (1, 10000, 32, 300), dtype=dtype), args.device)
    yield from rows_for(f"10,000 x 300 random tokens, {dtype}", random.q, random.d)
    alike = random.d[:1, :50] + 1e-4 * random.d[:, :50]
    yield from rows_for("10,000 near-duplicates, where nothing is pruned", random.q, alike)
    del random, alike
    if args.signed:
        task = search_data.negation(args.signed, 3600, search_data.CACHE / args.signed.name)
        q, q_sign = (pad_sequence(t, True).to(args.device) for t in (task.q, task.q_sign))
        q_mask = pad_sequence([torch.ones_like(t) for t in task.q_sign], True).to(args.device)
        d, d_sign = task.d.to(args.device), task.d_sign.to(args.device)
        name = f"{len(d):,} of the negation task, signed"
        yield from rows_for(name, q, d, d_sign, q_mask=q_mask, q_sign=q_sign)
    if args.folder:
        data = make_data(Workload("", (0, 0, 0, 0), folder=args.folder), args.device)
        q, d = data.q, lateops.pack(data.d, data.d_mask)
        del data
        yield from rows_for(f"{len(d):,} of {args.folder.name}", q, d)
        # Each copy's tokens are turned by about 0.2 rad.
        copies = [
            normalize(d.values + 0.2 * normalize(torch.randn_like(d.values))) for _ in range(10)
        ]
        offsets = offsets_of(d.offsets.diff().repeat(10))
        d = lateops.Packed(torch.cat(copies), offsets)
        del copies
        yield from rows_for("the same ten times, with noise", q, d)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--folder", type=Path, help="in BEIR's layout")
    parser.add_argument("--signed", type=Path, help="the folder that `negation.py --save` wrote")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    header = HEADER + GPU_HEADER * (args.device == "cuda")
    record.tabulate(header, (row[: len(header)] for row in measure(args)), args.device, args.json)


if __name__ == "__main__":
    main()
