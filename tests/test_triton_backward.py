"""Triton's backward kernels: every tile, and the paths that the shared suite's shapes miss."""

from unittest import mock

import pytest
import torch
from support.cases import Case, Inputs
from support.oracle import check

import lateops

pytest.importorskip("triton")
from lateops._backends.triton.backward_pass import Call

BACKENDS = ("triton", "compiled")
FOLD_OPS = ("signed_maxsim", "smooth_maxsim", "kernel_pool")
SMALL = {"queries": 2, "slots": 2, "q_length": 3, "d_length": 6}
MOST_TILES = 2


def on_tile(number):
    """Backward passes take that tile, and few programs, so that each has several turns."""
    run = Call.run

    def run_tile(call, *_):
        assert len(call.tiles()) <= MOST_TILES
        return run(call, call.tiles()[number]._replace(programs=2), 1)

    return mock.patch.object(Call, "run", run_tile)


@pytest.mark.parametrize("number", range(MOST_TILES))
@pytest.mark.parametrize("op", FOLD_OPS)
def test_every_tile(backend, op, number):
    shape = {"queries": 2, "slots": 3, "q_length": 5, "d_length": 100, "dim": 128}
    pairing = ("all", "candidates")[number % 2]
    case = Case(op, pairing, dtype=torch.bfloat16, normalize=True, kernels=0, **shape)
    with on_tile(number):
        check(backend, case)


@pytest.mark.parametrize(
    "op, pairing, queries, q_length",
    [("maxsim", "all", 41, 45), ("token_scores", "candidates", 19, 150)],
)
def test_a_block_that_wins_more_entries_than_its_list_holds(
    backend, op, pairing, queries, q_length
):
    """Queries of int8 have no gradient, whose kernel would take long to simulate."""
    shape = {"queries": queries, "slots": 1 + (pairing != "all"), "q_length": q_length}
    types = {"q_dtype": torch.int8, "dtype": torch.bfloat16}
    check(backend, Case(op, pairing, d_length=5, masks="none", weighted=False, **shape, **types))


def test_a_query_with_more_slots_than_one_gather(backend):
    shape = {"queries": 1, "slots": 35, "q_length": 3, "d_length": 2}
    check(backend, Case("maxsim", dtype=torch.float16, d_dtype=torch.int8, **shape))


@pytest.mark.parametrize(
    "op, q_dtype, d_dtype, dim",
    [
        ("signed_maxsim", torch.float64, torch.float16, 24),
        ("signed_maxsim", torch.int8, "bits", 136),
        ("signed_maxsim", "offset_bits", torch.float16, 24),
        ("token_scores", torch.float8_e4m3fn, torch.bfloat16, 136),
        ("smooth_maxsim", torch.bfloat16, torch.float64, 24),
        ("smooth_maxsim", torch.float16, "bits", 24),
        ("kernel_pool", torch.int8, torch.float32, 24),
        ("kernel_pool", torch.bfloat16, torch.float8_e4m3fn, 136),
    ],
    ids=str,
)
def test_mixed_codecs(backend, op, q_dtype, d_dtype, dim):
    check(backend, Case(op, q_dtype=q_dtype, d_dtype=d_dtype, dim=dim, normalize=True, **SMALL))


@pytest.mark.parametrize("op", FOLD_OPS)
def test_a_gradient_is_the_same_when_it_alone_is_wanted(backend, op):
    """The document kernels need the query kernels' notes, whether or not queries are trained."""
    inputs = Inputs(Case(op, "pairwise", normalize=True, kernels=1, **SMALL), backend.device)
    leaves = list(inputs.leaves.values())
    together = torch.autograd.grad(getattr(backend, op)(**inputs.arguments()).sum(), leaves)
    for wanted, expected in zip(leaves, together, strict=True):
        for leaf in leaves:
            leaf.requires_grad_(leaf is wanted)
        result = getattr(backend, op)(**inputs.arguments())
        torch.testing.assert_close(torch.autograd.grad(result.sum(), wanted)[0], expected)


def gradients(op, q, d, **options):
    q, d = q.detach().requires_grad_(), d.detach().requires_grad_()
    result = op(q, d, **options)
    upstream = torch.linspace(1, 2, result.numel(), device=q.device).view(result.shape)
    return torch.autograd.grad(result, (q, d), upstream.to(result))


@pytest.mark.parametrize("temperature", [1e-6, 1e-12])
@pytest.mark.parametrize(
    "dtype, dim, normalize", [(torch.float32, 48, True), (torch.bfloat16, 128, False)], ids=str
)
def test_a_tiny_temperature_shares_the_gradient_among_equal_best_tokens(
    backend, dtype, dim, normalize, temperature
):
    """Each document holds its tokens twice, in different tiles, so each copy gets half."""
    torch.manual_seed(0)
    q, half = (backend.tokens(torch.randn(2, length, dim), dtype) for length in (5, 32))
    options = {"normalize": normalize, "temperature": temperature}
    found = gradients(backend.smooth_maxsim, q, half.repeat(1, 2, 1), **options)
    of_q, of_half = gradients(lateops.maxsim, q.double(), half.double(), normalize=normalize)
    torch.testing.assert_close(found, (of_q.to(dtype), of_half.repeat(1, 2, 1).to(dtype) / 2))


@pytest.mark.parametrize(
    "count, step, sigma, nudge",
    [
        (12, -0.15, 0.1, 0),
        (6, 0.25, 0.2, 0),
        (11, 0.2, 0.05, 0),
        (11, -0.2, 0.1, 0.01),
        (21, 0.1, 0.1, 0),
    ],
    ids=["long", "short", "too narrow", "uneven", "too many"],
)
def test_slopes_of_other_ladders_across_all_cosines(backend, count, step, sigma, nudge):
    angles = torch.linspace(0, torch.pi, 32)
    d = backend.tokens(torch.stack([angles.cos(), angles.sin()], 1))
    q = backend.tokens([[1.0, 0.0]])
    mu = [step * (k - count // 2) + nudge * (k == 3) for k in range(count)]
    kernels = {"mu": mu, "sigma": [0.3] + [sigma] * (count - 1)}
    found = gradients(backend.kernel_counts, q, d, **kernels)
    exact = gradients(lateops.kernel_counts, q.double(), d.double(), **kernels)
    torch.testing.assert_close([g.double() for g in found], exact, rtol=1e-4, atol=2e-4)


def test_zeros_upstream_pass_nothing(backend):
    """Their rows are not even loaded, so one that has become NaN does no harm."""
    torch.manual_seed(0)
    q, d = (backend.tokens(torch.randn(2, length, 16)) for length in (4, 7))
    upstream = torch.ones(2, 2, 4, device=backend.device)
    upstream[0, :, 1] = 0
    spoiled = q.clone()
    spoiled[0, 1] = torch.nan
    d.requires_grad_()
    found, expected = (
        torch.autograd.grad(backend.token_scores(queries, d), d, upstream)[0]
        for queries in (spoiled, q)
    )
    assert torch.equal(found, expected) and expected.any()
