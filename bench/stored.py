"""What documents cost in the forms that people keep them in, beside lateops on its fastest form."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import record
import torch
from contenders import RAGGED_FORMS
from timing import Call, peak_bytes, race

import lateops

NEAR = "at most 1.15x"


def rows(what: str, base: Call, others: dict[str, Call], target: str) -> Iterator[list[str]]:
    timings = race({"base": base, **others}, "cpu", 0.5)
    base_ms = timings["base"]["ms"]
    for name, call in others.items():
        ms, peak = timings[name]["ms"], peak_bytes(call, "cpu") / 1e6
        yield [
            name,
            f"{ms:.3g}",
            f"{peak:.1f}",
            f"{what}: {base_ms:.3g}",
            f"{ms / base_ms:.2f}x",
            target,
        ]


def under_autocast(call: Call) -> Any:
    with torch.autocast("cpu"):
        return call()


def measure() -> Iterator[list[str]]:
    torch.manual_seed(0)
    q, count = torch.randn(1, 32, 128), 20000
    lengths = torch.randint(20, 101, (count,))
    packed = lateops.pack(list(torch.randn(int(lengths.sum()), 128).split(lengths.tolist())))
    stored = {name: packed.to(getattr(torch, name)) for name in ("float16", "bfloat16")}
    elsewhere = {
        "read-only memory map": RAGGED_FORMS["mapped"](packed),
        "Arrow column": RAGGED_FORMS["arrow"](packed),
    }
    for scope, ids in (("all 20,000", None), ("100 candidates", torch.randperm(count)[None, :100])):
        score = partial(lateops.maxsim, q, candidates=ids)
        base = partial(score, packed)
        calls: dict[str, Call] = {
            f"{name}, {scope}": partial(score, d) for name, d in (stored | elsewhere).items()
        }
        calls[f"float32 under autocast, {scope}"] = partial(under_autocast, base)
        yield from rows("float32 `Packed`", base, calls, NEAR)

    def as_bits(values: torch.Tensor) -> np.ndarray:
        return np.packbits(values.numpy() > 0, axis=-1)

    codes = partial(lateops.maxsim, (30 * q).char(), packed.to(torch.int8))
    bits = lateops.Bits(lateops.Packed(as_bits(packed.values), packed.offsets))
    popcount = partial(lateops.maxsim, lateops.Bits(as_bits(q)), bits)
    yield from rows(
        "int8 against int8", codes, {"`Bits` against `Bits`": popcount}, "at most 0.33x"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    header = ["Documents", "ms", "Peak MB", "Beside, ms", "Its time over that", "Target"]
    record.tabulate(header, measure(), "cpu", parser.parse_args().json)
