"""Random problems on every backend. `--examples N` sets how many; every run has the same."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from support.cases import FORMS, MASKS, OPS, PAIRINGS, STORED, Case, Inputs
from support.oracle import check


def cases(backend, ops=OPS):
    def size(usual, *rare):
        return st.one_of(st.integers(1, usual), st.integers(1, usual), st.sampled_from(rare))

    most = 3 if backend.simulated else 6
    return st.builds(
        Case,
        op=st.sampled_from(ops),
        pairing=st.sampled_from(PAIRINGS),
        queries=st.integers(1, most),
        slots=st.integers(1, most),
        q_length=size(20, 31, 32, 33, 65, 130),
        d_length=size(20, 59, 60, 61, 64, 65, 130),
        dim=size(40, 48, 64, 96, 128, 130, 257, 300),
        dtype=st.sampled_from(backend.dtypes),
        masks=st.sampled_from(MASKS),
        q_form=st.sampled_from(FORMS),
        d_form=st.sampled_from(FORMS),
        normalize=st.booleans(),
        mean=st.booleans(),
        weighted=st.booleans(),
        kernels=st.integers(0, 3),
        shift=st.sampled_from([0.0, 1e-6, 1.0]),
        temperature=st.sampled_from([0.02, 0.1, 1.0]),
        seed=st.integers(0, 2**31),
    )


@pytest.fixture
def for_all(backend, request):
    """Runs a check on random cases, which differ from one backend to the next."""

    def run(test, share=1, **options):
        count = request.config.getoption("--examples") or (12 if backend.simulated else 60)
        limits = settings(
            max_examples=max(count // share, 3),
            deadline=None,
            phases=[Phase.generate] if backend.simulated else list(Phase),  # shrinking takes long
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        seed(request.node.name)(limits(given(cases(backend, **options))(test)))()

    return run


def test_against_float64(backend, for_all):
    for_all(lambda case: check(backend, case))


def test_mixed_codecs_against_float64(backend, for_all):
    def test(case):
        pick = random.Random(case.seed).choice
        stored = [pick(STORED), pick(STORED)]
        if backend.name == "cuda":  # which takes only what is exact in its 16 bits
            stored = random.Random(case.seed).sample([case.dtype, pick(STORED[4:])], 2)
        elif stored == [torch.float64] * 2:
            stored[0] = torch.float32
        dim = -(-case.dim // 8) * 8 if {"bits", "offset_bits"} & set(stored) else case.dim
        check(backend, replace(case, q_dtype=stored[0], d_dtype=stored[1], dim=dim))

    for_all(test, share=2 if backend.simulated else 1)


def test_padding_and_order_change_nothing(backend, for_all):
    def test(case):
        inputs, op = Inputs(case, backend.device), getattr(backend, case.op)
        q, d = inputs.q, inputs.d
        extra = {"shift": 1.0} if case.op == "kernel_pool" else {"normalize": True}
        with torch.no_grad():
            scores = op(q.values, d.values, q.mask, d.mask, **extra)
            bare = [
                [rows[real].flip(0) for rows, real in zip(s.values, s.mask, strict=True)][::-1]
                for s in (q, d)
            ]
            moved = op(*bare, **extra).flip(0, 1)
        # Twice the bound on a cosine, for each query token; and kernels of width 0.1 are steeper.
        bound = 4e-5 * case.q_length * (100 if case.op == "kernel_pool" else 1)
        torch.testing.assert_close(moved, scores, rtol=0, atol=bound)

    for_all(test, share=4, ops=("maxsim", "smooth_maxsim", "kernel_pool"))


def test_results_repeat_bit_for_bit_with_any_number_of_threads(backend, for_all, two_threads):
    if backend.name == "reference":
        pytest.skip("torch's own sums depend on the threads")

    def step(case, threads):
        torch.set_num_threads(threads)
        inputs = Inputs(case, backend.device)
        result = getattr(backend, case.op)(**inputs.arguments())
        return result, *torch.autograd.grad(
            result, list(inputs.leaves.values()), result.detach().cos()
        )

    def test(case):
        torch.testing.assert_close(step(case, 1), step(case, 3), rtol=0, atol=0)

    for_all(test, share=4)
    for op in () if backend.simulated else OPS:
        test(Case(op=op, dtype=backend.dtype, queries=40, slots=50, dim=64))
        test(Case(op=op, dtype=backend.dtype, queries=1, slots=2, d_length=5000))
