"""`python -m lateops check`: what is installed, what runs, and whether it is right."""

import argparse
import platform
import sys
from importlib import metadata, util
from typing import Any

import torch

import lateops
from lateops._backends import COMPILED, cpu, triton
from lateops._core.folds import MAX
from lateops._input.calls import describe

OPS = ("maxsim", "signed_maxsim", "smooth_maxsim", "kernel_pool")
# Of each tensor's largest entry. Gradients are rounded to the input's 16 bits.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def _results(op: str, backend: str, device: str, dtype: torch.dtype) -> list[torch.Tensor]:
    """An op's scores and gradients on a small masked batch."""
    torch.manual_seed(0)
    q, d = (torch.randn(3, length, 64).div(8).to(dtype) for length in (20, 70))
    masks = [(torch.rand(side.shape[:2]) < 0.8).to(device) for side in (q, d)]
    extra: dict[str, Any] = {}
    if op == "signed_maxsim":
        extra = {"q_sign": torch.randn(3, 20).to(device), "d_sign": torch.randn(3, 70).to(device)}
    elif op == "kernel_pool":
        extra = {"shift": 1.0}  # no count is near the floor, where the gradient jumps
    held = torch.float64 if backend == "reference" else dtype
    q, d = (side.to(device, held).requires_grad_() for side in (q, d))
    scores = getattr(lateops, op)(q, d, *masks, **extra, backend=backend)
    return [t.detach().cpu().double() for t in (scores, *torch.autograd.grad(scores.sum(), (q, d)))]


def _mismatches(backend: str, device: str, dtype: torch.dtype) -> list[str]:
    def agrees(op: str) -> bool:
        pairs = zip(
            _results(op, backend, device, dtype),
            _results(op, "reference", "cpu", dtype),
            strict=True,
        )
        return all((a - b).abs().max() <= TOLERANCES[dtype] * b.abs().max() for a, b in pairs)

    return [op for op in OPS if not agrees(op)]


def _check_backend(name: str) -> bool:
    backend = COMPILED[name]
    device = "cuda" if name != "cpu" and torch.cuda.is_available() else "cpu"
    runs_here = device == "cuda" or name == "cpu" or (name == "triton" and triton.INTERPRETED)
    if reason := backend.MISSING or (None if runs_here else "torch finds no GPU"):
        print(f"{name}: not usable: {reason}")
        return True
    passed = True
    for dtype in TOLERANCES:
        token = torch.zeros(1, 64, dtype=dtype, device=device)
        if reason := backend.declines(describe(MAX, token, token)[0]):
            print(f"{name}, {dtype}: not usable: {reason}")
            continue
        wrong = _mismatches(name, device, dtype)
        verdict = f"MISMATCH in {', '.join(wrong)}" if wrong else "agrees with the reference"
        print(f"{name}, {dtype}: {verdict}")
        passed &= not wrong
    return passed


def check() -> bool:
    packages = [name for name in ("lateops", "torch", "triton", "numpy") if util.find_spec(name)]
    print(
        f"Python {platform.python_version()}",
        *(f"{name} {metadata.version(name)}" for name in packages),
        sep=", ",
    )
    kernels = f"instruction set {cpu.instruction_set or 'none'}"
    print(f"CPU: {platform.machine()}, {torch.get_num_threads()} threads, {kernels}")
    print(f"GPU: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none'}")
    return all([_check_backend(name) for name in COMPILED])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m lateops")
    parser.add_argument(
        "command", choices=["check"], help="test each usable backend against the reference"
    )
    parser.parse_args()
    sys.exit(0 if check() else 1)
