"""How time and memory grow on the CPU, and the fixed costs of lateops."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import record
import torch
from compare import step
from contenders import ours
from timing import Call, peak_bytes, race, seconds
from workloads import POOL, Workload, make_data

import lateops
from lateops._backends import cuda, triton
from lateops._backends.plans import trust

BATCH = Workload("MaxSim", (32, 64, 32, 300))
GROWING = [
    Workload("MaxSim", (8, 1000, 32, 100)),
    Workload("MaxSim training", (8, 500, 32, 100), train=True),
    Workload("kernel pooling training", (8, 50, 32, 100), **POOL, train=True),
]


def prepare(work: Workload) -> Call:
    data = make_data(work, "cpu")
    return step(next(ours("cpu", work, data)), data, work.train)


def ratio(slower: Call, faster: Call) -> float:
    found = race({"slower": slower, "faster": faster}, "cpu", 1)
    return found["slower"]["ms"] / found["faster"]["ms"]


def with_threads(count: int, call: Call) -> None:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    call()
    torch.set_num_threads(before)


def python_microseconds(backend: str, *arguments: torch.Tensor) -> float:
    """All of a repeated call but the launch, on CPU tensors that are planned as a GPU's are."""
    from lateops._backends.triton import forward_pass

    def on_any_grid(function: Any) -> Any:
        return defaultdict(lambda: function)

    compiled = on_any_grid(lambda *_: None)
    module = SimpleNamespace(MAX_DIM=512, forward=lambda *_: None)
    stand_ins: Any = {
        "_module": lambda: module,
        "_device_refusal": lambda _: None,
        "_multiprocessors": int,
    }
    with (
        mock.patch.multiple(cuda, MISSING=None, **stand_ins),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", int, create=True),
        mock.patch.object(triton, "INTERPRETED", True),
        mock.patch.object(forward_pass, "forward_kernel", on_any_grid(lambda *_, **__: compiled)),
        mock.patch.multiple(trust, needs_trials=lambda _: True, fault_in=lambda _: None),
    ):
        call = partial(lateops.maxsim, *arguments, backend=backend)
        call()
        return 1e3 * race({"call": call}, "cpu", 1)["call"]["ms"]


def import_milliseconds() -> float:
    """With compiled bytecode, as after an install. The first run writes it."""
    code = "import torch, timeit; print(timeit.timeit('import lateops', number=1))"
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        runs = [
            subprocess.check_output([sys.executable, "-c", code], env=settings) for _ in range(4)
        ]
    return 1e3 * min(map(float, runs))


def measure() -> Iterator[list[str]]:
    for work in (BATCH, replace(BATCH, train=True), Workload("", (256, 1, 32, 300), **POOL)):
        call = prepare(work)
        gain = ratio(partial(with_threads, 1, call), partial(with_threads, 2, call))
        yield [f"Two threads over one: {work}", f"{gain:.2f}x", "at least 1.8x"]
    for work in (BATCH, replace(BATCH, shape=(1, 1000, 32, 300))):
        cost = ratio(prepare(replace(work, op="signed_maxsim")), prepare(work))
        yield [f"Signed over plain: {work}", f"{cost:.2f}x the time", "at most 1.3x"]
    for work in GROWING:
        queries, slots, q_length, d_length = work.shape
        large = replace(work, shape=(queries, 10 * slots, q_length, d_length))
        calls = prepare(work), prepare(large)
        yield [
            f"Ten times the documents: {work}",
            f"{ratio(calls[1], calls[0]):.1f}x the time",
            "at most 12x",
        ]
        peaks = [peak_bytes(call, "cpu") / 1e6 for call in calls]
        rows = slots * d_length * (queries if work.grouped else 1)
        sizes = [work.train * n * rows * work.dim * 4 / 1e6 for n in (1, 10)]
        wanted = (
            f"the gradients: {sizes[0]:.1f} and {sizes[1]:.1f} MB"
            if work.train
            else "the results and a tile"
        )
        yield ["Its peak memory, at both sizes", f"{peaks[0]:.1f} and {peaks[1]:.1f} MB", wanted]
    q, d = torch.ones(2, 1, 8, 128, dtype=torch.bfloat16)
    mask = torch.ones(1, 8, dtype=torch.bool)
    for backend in ("CUDA", "Triton"):
        for name, arguments in (("no masks", (q, d)), ("two masks", (q, d, mask, mask))):
            what = f"Python per {backend} call, launch left out, {name}"
            yield [
                what,
                f"{python_microseconds(backend.lower(), *arguments):.1f} µs",
                "at most 20 µs",
            ]
    yield ["Importing lateops after torch", f"{import_milliseconds():.0f} ms", "under 100 ms"]
    cars = partial(lateops.geometry.cars, torch.randn(10000, 768), torch.randn(10000, 768), 64)
    yield ["`cars` at p = 768, n = 10,000, 20 splits", f"{seconds(cars, 'cpu'):.1f} s", "seconds"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    record.tabulate(["What", "Measured", "Target"], measure(), "cpu", parser.parse_args().json)
