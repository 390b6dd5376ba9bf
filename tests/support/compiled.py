"""Runs Triton's launches on the CPU, as they are compiled for sm_90, with `ttsem`.

It executes each kernel's final TTGIR, so pipelining and bfloat16 are the compiler's own. An access
out of bounds, or a race between programs, raises `ttsem.sanitize.KernelFault` at the kernel's line.
The process must have TRITON_INTERPRET=0, and Triton prints its IR in another form ever after.
"""

import contextlib
from functools import cache
from unittest import mock

import torch
from ttsem import _fakedriver, harness, mlir, sanitize

import lateops._backends.triton

_parse = cache(mlir.parse)
TTGIR = {}  # of each variant that has been launched


def _final_ttgir(record, _stage, target):
    """In place of ttsem's own, which gives the IR before it is laid out and pipelined."""
    key = record.fn, repr(harness._specialize(record.fn, record.args, record.kwargs, target))
    if key not in TTGIR:
        TTGIR[key] = harness._stage_text(record, "ttgir", target)
    return TTGIR[key]


def _too_large():
    raise AssertionError("the launch is too large to be checked for races")


@contextlib.contextmanager
def _poisoned_allocations():
    """torch then fills new tensors with NaN, or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def executed(races="raise"):
    """Gives ttsem's session, which counts the launches. `races="off"` allows larger ones."""
    mlir.enable_generic_printing()
    with (
        sanitize.session(90, cuda_is_cpu=False, races=races, on_unchecked=_too_large) as session,
        mock.patch.object(harness, "ir_for_launch", _final_ttgir),
        mock.patch.object(mlir, "parse", _parse),
        mock.patch.object(lateops._backends.triton, "INTERPRETED", True),
        _poisoned_allocations(),
    ):
        _fakedriver.unstub_torch_cuda()
        yield session
