"""Every op, layout and dtype on every backend, element by element against float64."""

from dataclasses import replace

import pytest
import torch
from support.cases import FORMS, MASKS, OPS, PAIRINGS, Case
from support.oracle import check

import lateops

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FOLD_OPS = ("signed_maxsim", "smooth_maxsim", "kernel_pool")


def run(backend, **fields):
    check(backend, Case(**{"dtype": backend.dtype, **fields}))


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("op", OPS)
def test_pairings(backend, op, pairing):
    run(backend, op=op, pairing=pairing, seed=1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", FOLD_OPS)
def test_dtypes_with_cosines(backend, op, dtype):
    if dtype not in backend.dtypes:
        pytest.skip(f"{backend.name} declines {dtype}")
    run(backend, op=op, dtype=dtype, normalize=True, dim=33, slots=2)


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("op", FOLD_OPS)
def test_forms(backend, op, form):
    run(backend, op=op, q_form=form, d_form=form, mean=True, masks=MASKS[FORMS.index(form) % 4])


@pytest.mark.parametrize("pairing", PAIRINGS[1:])
@pytest.mark.parametrize("form", ["strided", "list"])
def test_forms_of_listed_pairs(backend, form, pairing):
    run(backend, op="signed_maxsim", pairing=pairing, d_form=form, masks="none", slots=3)


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("op", FOLD_OPS)
def test_documents_past_one_tile(backend, op, masks):
    run(backend, op=op, masks=masks, queries=2, slots=2, d_length=150, kernels=2, weighted=False)


@pytest.mark.parametrize("pairing", ["all", "candidates"])
@pytest.mark.parametrize("op", OPS[1:])
def test_queries_past_one_tile(backend, op, pairing):
    length = 140 if backend.simulated else 1300
    run(backend, op=op, pairing=pairing, queries=2, slots=2, q_length=length, d_length=7, kernels=1)


@pytest.mark.parametrize("q_length", [1, 5, 17, 32, 39])
def test_queries_that_share_a_tile(backend, q_length):
    run(backend, queries=19 if q_length == 1 else 5, slots=2, q_length=q_length, weighted=False)


@pytest.mark.parametrize("dim", [8, 12, 1032])
def test_one_query_of_every_length(backend, dim):
    """On the CPU, a last vector with few tokens gives each of them several lanes."""
    if backend.name != "cpu":
        pytest.skip("for the CPU's query lanes")
    for q_length in range(1, 4 if backend.simulated else 42):
        op, dtype = FOLD_OPS[q_length % 3], DTYPES[q_length // 3 % 3]
        run(backend, op=op, dtype=dtype, queries=1, q_length=q_length, dim=dim, masks="none")


@pytest.mark.parametrize("dim", [1, 2, 7, 48, 128, 129, 300, 776])
@pytest.mark.parametrize("op", ["signed_maxsim", "smooth_maxsim"])
def test_dims(backend, op, dim):
    dtype = backend.dtypes[dim % 5 % len(backend.dtypes)]
    shape = {"queries": 1, "slots": 2, "q_length": 3, "d_length": 6}
    run(backend, op=op, dim=min(dim, backend.max_dim), dtype=dtype, normalize=dim % 3 == 0, **shape)


@pytest.mark.parametrize("kernels", [0, 1, 21, 64])
def test_kernel_sets(backend, kernels):
    shape = {"pairing": "pairwise", "queries": 1, "dim": 5}
    run(backend, op="kernel_pool", kernels=kernels, shift=float(kernels == 21), **shape)


@pytest.mark.parametrize("op", ["kernel_counts", "kernel_pool"])
@pytest.mark.parametrize("dim", [1, 2, 3])
def test_the_default_kernels_across_all_cosines(backend, op, dim):
    count = 1 if backend.simulated else 40
    run(backend, op=op, kernels=0, dim=dim, queries=count, slots=count, d_length=2, masks="none")


@pytest.mark.parametrize("count, step, sigma", [(21, 0.1, 0.1), (7, -0.25, 0.2), (11, 0.2, 0.05)])
def test_other_evenly_spaced_kernels(backend, count, step, sigma):
    angles = torch.linspace(0, torch.pi, 12 if backend.simulated else 500)
    q, d = (
        backend.tokens(torch.stack([angles.cos(), angles.sin()], 1)),
        backend.tokens([[1.0, 0.0]]),
    )
    kernels = {"mu": [step * (k - count // 2) for k in range(count)], "sigma": [sigma] * count}
    exact = lateops.kernel_counts(q.double(), d.double(), **kernels)
    found = backend.kernel_counts(q, d, **kernels).double()
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize("temperature", [0.001, 30.0])
def test_temperatures(backend, temperature):
    run(backend, op="smooth_maxsim", temperature=temperature, slots=2)


@pytest.mark.parametrize("queries, q_length", [(1, 3), (1, 21), (3, 17)])
def test_a_vanishing_temperature_gives_the_gradient_of_the_max(backend, queries, q_length):
    """Rounding in the backward pass's similarities must not be divided by the temperature."""
    torch.manual_seed(0)
    q, d = (
        backend.tokens(torch.randn(*shape, 32)).requires_grad_()
        for shape in ((queries, q_length), (2, 9))
    )
    soft = backend.smooth_maxsim(q, d, normalize=True, temperature=1e-12)
    hard = backend.maxsim(q, d, normalize=True)
    torch.testing.assert_close(*(torch.autograd.grad(s.sum(), (q, d)) for s in (soft, hard)))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    "shape",
    [
        {"queries": 70, "slots": 40, "q_length": 20, "d_length": 30, "dim": 64},
        {"queries": 1, "slots": 3, "d_length": 5000, "masks": "left"},
        {"queries": 300, "pairing": "pairwise", "d_length": 70, "dim": 128, "d_form": "packed"},
        {"queries": 6, "slots": 90, "pairing": "candidates", "q_length": 40, "d_length": 130},
        {"queries": 2, "slots": 50, "pairing": "grouped", "dim": 4096, "d_length": 5},
    ],
    ids=["batch", "long", "pairs", "candidates", "deep"],
)
def test_large(backend, op, shape, two_threads):
    if backend.simulated:
        pytest.skip("too large to simulate")
    case = Case(op=op, dtype=backend.dtype, kernels=2, **shape)
    check(backend, replace(case, dim=min(case.dim, backend.max_dim)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("pairing", PAIRINGS)
def test_large_queries_meet_each_document_in_several_turns(backend, pairing, dtype):
    if backend.simulated or dtype not in backend.dtypes:
        pytest.skip("too large to simulate, or declined")
    shape = {"queries": 4, "slots": 33, "q_length": 150, "d_length": 5, "dim": 300}
    run(backend, op="smooth_maxsim", pairing=pairing, dtype=dtype, normalize=True, **shape)


def test_float64_is_served_by_the_reference():
    from support.backends import Backend

    for op in OPS:
        check(Backend("auto"), Case(op=op, dtype=torch.float64))
