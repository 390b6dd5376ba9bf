"""What Triton's real launcher hands to NVIDIA's driver."""

from dataclasses import replace

import pytest
import torch
from support.backends import HAS_GPU
from support.cases import Case
from support.processes import fresh_process

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(HAS_GPU, reason="the real driver is here, and runs the whole suite")

BASE = Case(dtype=torch.bfloat16, dim=32, queries=2, slots=2)


@pytest.fixture(scope="module")
def launching():
    with fresh_process(TRITON_INTERPRET="0") as call:
        yield lambda name, argument: call(f"support.triton_launches:{name}", argument)


def test_a_repeat_launches_what_triton_itself_would(launching):
    changes = [
        {},
        {"d_length": 22},
        {"q_length": 8},
        {"slots": 3},
        {"masks": "none"},
        {"d_form": "strided"},
        {"dtype": torch.float16},
        {"normalize": True},
        {"pairing": "pairwise"},
        {"pairing": "candidates"},
        {"d_dtype": torch.int8},
        {"op": "token_scores"},
        {"op": "kernel_pool"},
        {"op": "kernel_pool", "shift": 1.0},
    ]
    cases = [replace(BASE, seed=seed, **change) for seed in (0, 1) for change in changes]
    repeated, found, expected = zip(*launching("forward_launches", cases), strict=True)
    assert found == expected and all(len(parameters) > 20 for *_, parameters in found)
    assert repeated == (False,) * len(changes) + (True,) * len(changes)


def test_a_repeated_backward_pass_does_so_too(launching):
    changes = [
        {},
        {"d_length": 40},
        {"op": "token_scores", "weighted": False},
        {"op": "signed_maxsim", "pairing": "candidates", "normalize": True},
        {"op": "kernel_pool"},
    ]
    cases = [replace(BASE, seed=seed, **change) for seed in (0, 1) for change in changes]
    repeated, found, expected = zip(*launching("backward_launches", cases), strict=True)
    assert found == expected and all(len(launches) > 1 for launches in found)
    assert repeated == (False,) * len(changes) + (True,) * len(changes)


@pytest.mark.parametrize("masked", [False, True])
def test_a_replayed_call_does_so_too(launching, masked):
    described, found, expected = launching("replayed_launches", masked)
    assert found == expected and not described


@pytest.mark.parametrize(
    "op, backward",
    [
        ("signed_maxsim", ["sparse_query_kernel", "sparse_document_kernel"]),
        ("kernel_pool", ["dense_query_kernel", "finish_kernel", "dense_document_kernel"]),
    ],
)
def test_a_training_step_takes_few_launches(launching, op, backward):
    assert launching("training_launches", replace(BASE, op=op)) == ["forward_kernel", *backward]
