"""A run's record: its command, hardware and versions, saved as JSON."""

import json
import os
import platform
import re
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import report
import torch

from lateops._backends import cpu

SETTINGS = ("LATEOPS_CPU", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA")
PACKAGES = ("torch", "triton", "sentence-transformers", "maxsim-cpu", "pylate", "colpali-engine")
PEERS = ("late-interaction-kernels", "flash-maxsim", "fast-plaid", "xtr-warp-rs")


def _hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    found = re.findall(r"(?:cpu family|model name)\s*: (.*)", Path("/proc/cpuinfo").read_text())
    model = f"{found[1]} (family {found[0]})" if found else platform.machine()
    return f"{model}, {torch.get_num_threads()} threads, {cpu.instruction_set}"


def begin(device: str) -> dict[str, Any]:
    """Paths are cut to their last part: where files lay is no part of a result."""
    settings = [f"{name}={os.environ[name]}" for name in SETTINGS if name in os.environ]
    script, *arguments = (re.sub(r"[^=]*/", "", argument) for argument in sys.argv)
    arguments = [argument for argument in arguments if not argument.startswith("--json")]
    found = reversed([*metadata.distributions()])  # of two versions, the first is imported
    installed = {d.name.replace("_", "-"): d.version for d in found}
    return {
        "command": " ".join([*settings, "python", f"bench/{script}", *arguments]),
        "hardware": _hardware(device),
        "versions": {name: installed[name] for name in PACKAGES + PEERS if name in installed},
    }


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value


def save(run: dict[str, Any], path: Path | None) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(_rounded(run), indent=1) + "\n")


def tabulate(header: list[str], rows: Iterable[list[str]], device: str, path: Path | None) -> None:
    """Prints and saves a plain table, row by row as it is measured."""
    run: dict[str, Any] = begin(device) | {"header": header, "cells": []}
    print(report.heading(run), report.markdown(header, []), sep="\n")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
        run["cells"].append(row)
        save(run, path)
