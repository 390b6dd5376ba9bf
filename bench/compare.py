"""Runs one workload on every contender: results checked first, then timed side by side."""

import math
from contextlib import nullcontext
from dataclasses import replace
from textwrap import shorten
from typing import Any

import torch
from ceilings import multiplying, reading
from contenders import Call, Contender
from timing import available_bytes, in_turn, memory_cap, peak_bytes, race, seconds
from torch import Tensor
from workloads import Data, Workload, make_data

import lateops

GPU_CACHE_BYTES = 200e6  # inputs are copied until they are this large together
MOST_BARE_FLOPS = 5e9
EVERYWHERE = 2  # the ratio to the fastest peer that every shape should reach
SHARE_OF_CEILING = 0.85  # a target that would need more is capped here


def _expected(work: Workload, data: Data) -> Tensor:
    """The first query's first few results, in float64."""
    part = (slice(1), slice(16)) if work.grouped else slice(16)
    extra = dict(data.extra)
    if work.op == "signed_maxsim":
        extra |= {"q_sign": extra["q_sign"][:1], "d_sign": extra["d_sign"][part]}
    mask = None if data.d_mask is None else data.d_mask[part]
    with torch.no_grad():
        op = getattr(lateops.reference, work.op)
        return op(data.q[:1].double(), data.d[part].double(), None, mask, **extra)


def _verify(name: str, work: Workload, result: Tensor, expected: Tensor) -> None:
    """Peers round similarities to their input's dtype, and are allowed to."""
    rounds = work.dtype != "float32" and not name.startswith("lateops")
    if rounds and work.op not in ("maxsim", "smooth_maxsim"):
        return  # rounding changes winners and exact matches, by any amount
    error = (result[:1, :16].detach() - expected).abs() / (1 + expected.abs())
    exact = 1e-3 if work.op.startswith("kernel") else 5e-5 * math.sqrt(work.shape[2])
    if not error.max() < (2e-2 if rounds else exact):
        raise ArithmeticError(f"not exact: off by {error.max():.2g}")


def step(call: Call, data: Data, train: bool) -> Call:
    if not train:
        return call
    leaves = data.leaves

    def forward_and_backward() -> Tensor:
        result = call()
        torch.autograd.grad(result, leaves, torch.ones_like(result), allow_unused=True)
        return result

    return forward_and_backward


def _prepare(
    name: str, contender: Contender, work: Workload, copies: list[Data], expected: Tensor
) -> tuple[Call, dict[str, float]] | None:
    """The contender's fastest setting, with its first-call time and memory."""
    device = expected.device.type
    by_copy = [[step(call, data, work.train) for call in contender(work, data)] for data in copies]
    settings = [in_turn(list(calls)) for calls in zip(*by_copy, strict=True)]
    if not settings:
        return None
    first = seconds(lambda: _verify(name, work, by_copy[0][0](), expected), device)
    best = settings[0]
    if len(settings) > 1:
        laps = [[seconds(call, device) for call in settings] for _ in range(1 + 3 * (first < 0.5))]
        fastest = int(torch.tensor(laps).amin(0).argmin())
        best = settings[fastest]
        _verify(name, work, by_copy[0][fastest](), expected)
    return best, {"first_ms": first * 1e3, "peak_mb": peak_bytes(best, device) / 1e6}


def _least_work(work: Workload, data: Data) -> tuple[int, int]:
    """The FLOPs of the real tokens' products, and the bytes of the documents' real tokens."""
    rows = math.prod(data.d.shape[:-1]) if data.d_mask is None else int(data.d_mask.sum())
    stored = data.d if data.stored is None else data.stored
    flops = 2 * rows * work.dim * work.shape[2] * (1 if work.grouped else work.shape[0])
    if work.train and work.op not in ("maxsim", "signed_maxsim"):
        flops *= 3  # a dense backward pass has a product for each side
    return flops, rows * stored.shape[-1] * stored.element_size()


def _race_with_floor(
    calls: dict[str, Call],
    work: Workload,
    data: Data,
    limits: dict[str, float] | None,
    budget: float,
) -> tuple[dict[str, dict[str, float]], float]:
    """The calls' timings, and the milliseconds that the products or the reading alone would take.

    A CPU's ceilings move with the load on its host, so its bare loops run in the same race.
    """
    device, (flops, size) = data.q.device.type, _least_work(work, data)
    if not limits:
        return race(calls, device, budget), 0
    if device == "cuda":
        floor = max(flops / limits[work.dtype], size / limits["bandwidth"])
        return race(calls, device, budget), 1e3 * floor
    # A short loop gets many samples, of which the best is the ceiling.
    parts = math.ceil(flops / MOST_BARE_FLOPS)
    bare = {"products": multiplying(flops // parts, work.dtype), "reading": reading(data.d, size)}
    timings = race(calls | bare, device, budget)
    return timings, max(
        parts * timings.pop("products")["best_ms"], timings.pop("reading")["best_ms"]
    )


def compare(
    work: Workload,
    contenders: dict[str, Contender],
    device: str,
    ceilings: dict[str, float] | None,
    budget: float,
) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.compiler.reset()
    copies = [make_data(work, device)]
    data = copies[0]
    work = replace(work, shape=(len(data.q), data.d.shape[-3], data.q.shape[1], data.d.shape[-2]))
    if device == "cuda" and not work.folder:
        copies += [
            make_data(work, device) for _ in range(min(int(GPU_CACHE_BYTES / data.d.nbytes), 7))
        ]
    expected = _expected(work, data)

    calls, rows = {}, dict[str, dict[str, Any]]()
    for name, contender in contenders.items():
        try:
            with memory_cap(available_bytes() * 3 // 4) if device == "cpu" else nullcontext():
                if prepared := _prepare(name, contender, work, copies, expected):
                    calls[name], rows[name] = prepared
        except Exception as error:
            if name == "lateops":
                raise
            rows[name] = {"failed": f"{type(error).__name__}: {shorten(str(error), 140)}"}
    timings, floor = _race_with_floor(calls, work, data, ceilings, budget)
    for name, timing in timings.items():
        rows[name] |= timing

    ms = rows["lateops"]["ms"]
    found = {"name": work.name, "work": str(work), "contenders": rows, "roofline": floor / ms}
    if peers := [name for name in calls if not name.startswith("lateops")]:
        best = min(peers, key=lambda name: rows[name]["ms"])
        named = work.against if work.against in peers else best
        reached = rows[named]["ms"] / ms
        found |= {"best_peer": best, "ratio": rows[best]["ms"] / ms}
        found |= {"target": work.target, "target_peer": named, "target_ratio": reached}
        found["met"] = _verdict(reached >= work.target, found["ratio"], work, floor / ms)
    return found


def _verdict(has_own_target: bool, ratio: float, work: Workload, roofline: float) -> str:
    """A target that names a peer does not replace the one against the fastest."""
    if has_own_target and (ratio >= EVERYWHERE or not work.against):
        return "yes"
    if roofline >= SHARE_OF_CEILING:
        return "at the ceiling"
    return f"only against {work.against}" if has_own_target else "no"
