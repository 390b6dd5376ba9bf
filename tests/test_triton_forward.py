"""Triton's forward kernel in every tile, with many documents for each program, and every codec."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import oracle
from support.cases import Case, Inputs

from lateops._backends import reference
from lateops._backends import triton as kernels
from lateops._backends.triton.tiles import Chip, forward_tiles
from lateops._core import codecs, passes
from lateops._core.codecs import CODECS, CodecTables, product_of
from lateops._core.folds import CEILING, MAX, Above
from lateops._core.limits import THRESHOLDS
from lateops._core.problem import Pairing, Problem, Side
from lateops._core.rows import PaddedRows

forward_pass = pytest.importorskip("lateops._backends.triton.forward_pass")

CHIPS = [Chip(capability, 1) for capability in (90, 80, 86, 0)]


@pytest.fixture
def triton(backend):
    if backend.name != "triton":
        pytest.skip("these are Triton's own")
    return backend


@contextlib.contextmanager
def running_in(choose):
    """Calls take the tile `choose(call)`, in as few programs as can be."""
    run = forward_pass.Call.run

    def forced(call, *_, **__):
        run(call, choose(call)._replace(programs=1), 1)

    with mock.patch.object(forward_pass.Call, "run", forced):
        yield


def tiles_of(backend, case, every_chip):
    found = []

    def note(call):
        chips = CHIPS if backend.simulated and every_chip else ()
        found.extend([*call.tiles(), *(t for c in chips for t in forward_tiles(c, call.variant))])
        return found[0]

    inputs = Inputs(replace(case, slots=1, d_length=1), backend.device)
    with running_in(note), torch.no_grad():
        getattr(backend, case.op)(**inputs.arguments())
    return dict.fromkeys(tile._replace(programs=1) for tile in found)


def with_gaps(inputs):
    """Amid the documents, one has no real token and one only its last."""
    if inputs.d.has_mask and inputs.d.form == "padded":
        with torch.no_grad():
            inputs.d.mask[1:3] = False
            inputs.d.mask[2, -1], inputs.d.values[2, -1], inputs.d.weight[2, -1] = True, 0.25, -2
    return inputs


def check_forward(backend, inputs):
    case, exact = inputs.case, oracle.Exact(inputs)
    if case.is_kernel_op:
        fold = oracle.CountsFold(exact)
    elif case.op == "smooth_maxsim":
        fold = oracle.SmoothFold(exact)
    else:
        fold = oracle.MaxFold(exact, *backend.matches(**inputs.arguments("matches")))
    expected, bound = oracle._expected(exact, fold)
    with torch.no_grad():
        result = getattr(backend, case.op)(**inputs.arguments())
    oracle.assert_within("result", result, expected.detach(), bound.detach())


WIDE = Case(dtype=torch.bfloat16, dim=128, queries=7, q_length=20, slots=4, d_length=140)
FEW = replace(WIDE, queries=1, d_length=70)
WORK = {
    "crowded": WIDE,
    "pages": replace(FEW, q_length=260, dim=512, masks="left", dtype=torch.float16),
    "medium": replace(FEW, op="signed_maxsim", queries=3, dim=192, normalize=True),
    "rerank": replace(FEW, pairing="candidates", d_form="packed", masks="none", slots=6),
    "deep": replace(FEW, queries=2, dim=576, normalize=True, d_length=40),
    "float32": replace(FEW, queries=2, dtype=torch.float32, masks="right"),
    "mixed": replace(FEW, q_dtype=torch.float32, d_length=40),
    "smooth": replace(FEW, op="smooth_maxsim", queries=2),
    "ladder": replace(FEW, op="kernel_pool", kernels=0, d_length=40),
    "kernels": replace(FEW, op="kernel_counts", queries=2, dim=100, d_length=40),
}


@pytest.mark.parametrize("work", WORK)
def test_every_tile_agrees_with_the_oracle(triton, work, request):
    inputs = with_gaps(Inputs(WORK[work], triton.device))
    for tile in tiles_of(
        triton, WORK[work], work == "crowded" or request.config.getoption("--full")
    ):
        with running_in(lambda _, tile=tile: tile):
            check_forward(triton, inputs)


def test_more_documents_than_one_program_takes(triton):
    with running_in(lambda call: call.tiles()[0]):
        check_forward(triton, Inputs(Case(queries=2, slots=33, d_length=3), triton.device))


def test_of_equal_rows_the_first_wins_in_any_lane_or_tile(triton):
    """Query token n is the nth unit vector, and its best rows are those from `firsts[n]` on."""
    firsts = torch.tensor([0, 1, 2, 7, 8, 9, 31, 62, 63, 64, 65, 129])
    d = torch.arange(130)[:, None] >= firsts
    q, d = (triton.tokens(t, torch.float16) for t in (torch.eye(len(firsts)), d))
    assert triton.matches(q, d)[1].tolist() == firsts.tolist()


def test_a_nan_query_leaves_an_empty_documents_counts_at_zero(triton):
    q, d = triton.tokens(torch.full((1, 1, 16), torch.nan)), triton.tokens(torch.ones(2, 3, 16))
    counts = triton.kernel_counts(q, d, d_mask=triton.tensor([[0, 0, 0], [0, 1, 0]]))
    assert not counts[0, 0].any() and counts[0, 1].isnan().all()


def random_side(codec, count, length, dim, device, scaled=False):
    shape, tables = (count, length), {}
    if codec.has_gradient or codec is codecs.FLOAT8:
        values = torch.randn(*shape, dim).to(codec.dtype)
    else:
        values = torch.randint(256, (*shape, -(-dim * codec.bits // 8))).to(codec.dtype)
    if scaled:
        tables["scale"] = torch.rand(shape) + 0.1
    if isinstance(codec, codecs.Residuals):
        centroids = torch.zeros(40000, dim, dtype=torch.float16)
        centroids[-8:] = torch.randn(8, dim)
        tables = {
            "centroid_ids": torch.randint(39992, 40000, shape).to(torch.int16),
            "factors": torch.rand(*shape, 2).bfloat16(),
            "centroids": centroids,
            "levels": torch.randn(1 << codec.bits),
        }
    tables = CodecTables(**{name: table.to(device) for name, table in tables.items()})
    mask = (torch.rand(shape) < 0.8).to(device)
    return Side(PaddedRows(values.to(device), count, length), codec, mask, None, tables)


def random_problem(backend, q_codec, d_codec, dim, scaled=False, **fields):
    torch.manual_seed(0)
    q_codec, d_codec = CODECS[q_codec], CODECS[d_codec]
    q = random_side(q_codec, 2, 5, dim, backend.device, scaled and q_codec.is_integer)
    d = random_side(d_codec, 2, 11, dim, backend.device, scaled)
    product = product_of(q_codec, d_codec, True)
    return Problem(q, d, Pairing(False, 2), MAX, product, dim, per_token=True)._replace(**fields)


def assert_like_reference(problem):
    found, expected = passes.forward(kernels, problem, False), reference.evaluate(problem)
    sizes = [
        side.codec.decode(side.values, side.tables, problem.dim, torch.float32).norm(dim=-1).max()
        for side in (problem.q, problem.d)
    ]
    bound = oracle.SIMILARITY_ERROR * (1 if problem.normalize else float(sizes[0] * sizes[1]))
    torch.testing.assert_close(found.token_values, expected.token_values, rtol=0, atol=bound)


STORED = [name for name in CODECS if not name.startswith("residual")]
CODEC_PAIRS = [
    *(("float32", name) for name in CODECS),
    *((name, "bfloat16") for name in STORED),
    *((name, "int8") for name in ("float8", "int8", "bits")),
    ("bits", "offset_bits"),
    ("int8", "low_first_bits"),
]


@pytest.mark.parametrize("q_codec, d_codec", CODEC_PAIRS)
def test_codecs_are_decoded_as_they_load(triton, q_codec, d_codec):
    """A corpus's bits and residuals may end within a byte."""
    dim = 45 if d_codec in ("low_first_bits", "residual4", "residual2") else 40
    assert_like_reference(random_problem(triton, q_codec, d_codec, dim))


@pytest.mark.parametrize("d_codec", ["bits", "residual4", "residual2"])
def test_packed_codecs_over_several_slices_of_d(triton, d_codec):
    assert_like_reference(random_problem(triton, "float32", d_codec, 208))


@pytest.mark.parametrize("q_codec", ["float32", "float16", "int8"])
@pytest.mark.parametrize("normalize", [False, True])
def test_integers_take_their_scales(triton, q_codec, normalize):
    assert_like_reference(random_problem(triton, q_codec, "int8", 32, True, normalize=normalize))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
@pytest.mark.parametrize("q_dtype", [torch.float32, torch.bfloat16])
def test_every_byte_has_its_exact_value(triton, dtype, q_dtype):
    stored = torch.arange(256, dtype=torch.uint8, device=triton.device).view(dtype)
    values, _ = triton.matches(stored.view(256, 1), triton.tokens([[1]], q_dtype))
    torch.testing.assert_close(values, stored.float(), rtol=0, atol=0, equal_nan=True)


def test_all_queries_may_share_their_candidates(triton):
    pairing = Pairing(False, 4, triton.tensor([1, -1, 0, 1]))
    assert_like_reference(random_problem(triton, "float16", "float16", 16, pairing=pairing))


@pytest.mark.parametrize("codec, dim", [("float32", 72), ("bfloat16", 192)])
def test_counts_above_thresholds_see_the_maximums_own_similarities(triton, codec, dim):
    problem = random_problem(triton, codec, codec, dim)
    best = passes.forward(kernels, problem, False).token_values[:, 0]
    thresholds = torch.randn(2, 5, THRESHOLDS, device=triton.device) * dim**0.5
    thresholds[..., 0], thresholds[..., 1] = best, best.nextafter(best - 1)
    problem = problem._replace(fold=Above(thresholds))
    counts, real = passes.forward(kernels, problem, False).token_values, problem.q.mask
    assert not counts[:, 0, :, 0].any() and torch.equal(counts[:, 0, :, 1], real.float())
    assert torch.equal(counts[..., 2:], reference.evaluate(problem).token_values[..., 2:])


def test_the_ceiling_covers_the_signs_of_near_winners_only(triton):
    """Similarities are a document's own numbers. The best is 10, and 9.5 is near it."""
    d, signs = torch.zeros(1, 70, 32, dtype=torch.int8), torch.full((1, 70), 100.0)
    d[0, [3, 66], 0], signs[0, [3, 66]] = torch.tensor([19, 20]).to(d), torch.tensor([3.0, -2.0])
    q, weights = torch.eye(1, 32, dtype=torch.int8).expand(2, 1, 32), torch.tensor([[1.0], [-1.0]])
    halves = CodecTables(triton.tensor(torch.full((2, 1), 0.5)))
    q = Side(PaddedRows(triton.tensor(q), 2, 1), codecs.INT8, None, triton.tensor(weights), halves)
    d = Side(PaddedRows(triton.tensor(d), 1, 70), codecs.INT8, None, triton.tensor(signs))
    problem = Problem(q, d, Pairing(False, 1), CEILING, codecs.INT8, 32)
    assert passes.forward(kernels, problem, False).scores.tolist() == [[30], [20]]
