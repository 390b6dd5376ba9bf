"""What only search hands to the CPU kernels: residuals, scales and thresholds."""

import numpy as np
import pytest
import torch

from lateops._backends import cpu, reference
from lateops._core import codecs, passes
from lateops._core.codecs import CodecTables
from lateops._core.folds import MAX, Above, LogSumExp
from lateops._core.problem import Gradients, Pairing, Problem, Side
from lateops._core.rows import PackedRows, PaddedRows

LENGTHS = [70, 0, 1, 9, 133]
CENTROIDS = 40_000  # so that some ids are negative as int16
SIGNS = [codecs.BITS, codecs.OFFSET_BITS, codecs.LOW_FIRST_BITS]


def name_of(value):
    return getattr(value, "name", None)


@pytest.fixture
def on_cpu(backend):
    if backend.name != "cpu":
        pytest.skip("these problems go straight to the CPU backend")
    torch.manual_seed(0)


def stored(codec, shape, dim, scaled):
    """Random rows and their tables. Sums of their products are exact in float32."""
    if codec.bits >= 16:
        return torch.randint(-4, 5, (*shape, dim)).to(codec.dtype), CodecTables()
    width = -(-dim * codec.bits // 8)
    values = torch.randint(256, (*shape, width), dtype=torch.uint8).view(codec.dtype)
    if codec.is_integer:
        scale = torch.randint(1, 4, shape) * (torch.randint(2, shape) - 0.5)
        return values, CodecTables(scale=scale if scaled else None)
    return values, CodecTables(
        centroid_ids=torch.randint(CENTROIDS, shape).to(torch.int16),
        factors=torch.randint(1, 40, (*shape, 2)).div(8).bfloat16(),
        centroids=torch.randint(-8, 9, (CENTROIDS, dim), dtype=torch.int8).half(),
        levels=torch.randperm(1 << codec.bits).float() - 2,
    )


def problem_of(q_codec, d_codec, product, dim, scaled="", masked=True, fold=MAX, **settings):
    q_values, q_tables = stored(q_codec, (2, 19), dim, "q" in scaled)
    d_values, d_tables = stored(d_codec, (sum(LENGTHS),), dim, "d" in scaled)
    offsets = torch.tensor([0, *np.cumsum(LENGTHS)])
    q_mask, d_mask = (
        torch.rand(t.shape[:-1]) < 0.7 if masked else None for t in (q_values, d_values)
    )
    q = Side(PaddedRows(q_values, 2, 19), q_codec, q_mask, None, q_tables)
    d = Side(
        PackedRows(d_values, offsets, len(LENGTHS), max(LENGTHS)), d_codec, d_mask, None, d_tables
    )
    return Problem(q, d, Pairing(False, len(LENGTHS)), fold, product, dim, **settings)


def assert_as_reference(problem):
    found, expected = passes.forward(cpu, problem, False), reference.evaluate(problem)
    torch.testing.assert_close(found.scores, expected.scores, rtol=2e-6, atol=1e-5)
    problem = problem._replace(per_token=True)
    found, expected = passes.forward(cpu, problem, False), reference.evaluate(problem)
    torch.testing.assert_close(found.token_values, expected.token_values, rtol=2e-6, atol=1e-6)
    if not problem.normalize:
        assert torch.equal(found.winners.long(), expected.winners)


@pytest.mark.parametrize("codec", [codecs.RESIDUAL4, codecs.RESIDUAL2], ids=name_of)
@pytest.mark.parametrize("product", [codecs.FLOAT32, codecs.FLOAT16, codecs.BFLOAT16], ids=name_of)
def test_residuals(on_cpu, codec, product):
    for dim in (1, 7, 48, 60, 97, 128):
        problem = problem_of(
            codecs.FLOAT32, codec, product, dim, masked=dim % 2, normalize=dim == 48
        )
        assert_as_reference(problem)
    candidates = torch.tensor([4, -1, 0, 4])
    assert_as_reference(problem._replace(pairing=Pairing(False, 4, candidates)))


@pytest.mark.parametrize("scaled", ["", "q", "d", "qd"])
@pytest.mark.parametrize("product", [codecs.INT8, codecs.FLOAT32, codecs.BFLOAT16], ids=name_of)
def test_integers_with_and_without_scales(on_cpu, scaled, product):
    for dim, masked in ((3, False), (37, True), (64, True)):
        assert_as_reference(problem_of(codecs.INT8, codecs.INT8, product, dim, scaled, masked))
        for pair in ((codecs.INT8, codecs.LOW_FIRST_BITS), (codecs.LOW_FIRST_BITS, codecs.INT8)):
            assert_as_reference(problem_of(*pair, product, dim, scaled, masked))


@pytest.mark.parametrize("q_codec", SIGNS, ids=name_of)
@pytest.mark.parametrize("d_codec", SIGNS, ids=name_of)
def test_bits_against_bits(on_cpu, q_codec, d_codec):
    odd = [5, 70] if q_codec is d_codec is codecs.LOW_FIRST_BITS else []
    for dim, scaled in ((dim, scaled) for dim in (24, 128, 544, *odd) for scaled in ("", "qd")):
        assert_as_reference(problem_of(q_codec, d_codec, codecs.BITS, dim, scaled))


@pytest.mark.parametrize("q_value, d_value", [(-128, -128), (-128, 127), (127, -128)])
def test_the_widest_rows_of_extreme_codes_do_not_overflow(on_cpu, q_value, d_value):
    q, d = (
        Side(PaddedRows(torch.full((1, 1, 4096), value, dtype=torch.int8), 1, 1), codecs.INT8)
        for value in (q_value, d_value)
    )
    problem = Problem(q, d, Pairing(False, 1), MAX, codecs.INT8, 4096)
    assert passes.forward(cpu, problem, False).scores.item() == 4096 * q_value * d_value


def test_every_float8_value(on_cpu):
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    q = Side(PaddedRows(torch.ones(1, 1, 1), 1, 1), codecs.FLOAT32)
    d = Side(PaddedRows(values.view(256, 1, 1), 256, 1), codecs.FLOAT8)
    scores = passes.forward(cpu, Problem(q, d, Pairing(False, 256), MAX, codecs.FLOAT32, 1), False)
    torch.testing.assert_close(scores.scores[0], values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("fold", [MAX, LogSumExp(50.0)], ids=name_of)
@pytest.mark.parametrize("codec", [codecs.RESIDUAL4, codecs.INT8], ids=name_of)
def test_queries_get_gradients_from_coded_documents(on_cpu, fold, codec):
    problem = problem_of(codecs.FLOAT32, codec, codecs.FLOAT32, 21, "d", fold=fold)
    upstream, saved = torch.randn(2, len(LENGTHS)), passes.forward(cpu, problem, True)
    found = passes.backward(cpu, problem, saved, upstream, Gradients(q=True)).q
    q = problem.q.values.requires_grad_()
    (expected,) = torch.autograd.grad(reference.evaluate(problem).scores, q, upstream)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_gives_exactly_the_scores_of_casting_first(on_cpu, backend, dtype, normalize):
    q, d = torch.randn(2, 9, 101), torch.randn(3, 130, 101)
    for op in (backend.maxsim, backend.smooth_maxsim):
        with torch.autocast("cpu", dtype):
            found = op(q, d, normalize=normalize)
        assert torch.equal(found, op(q.to(dtype), d.to(dtype), normalize=normalize))


@pytest.mark.parametrize("length", [50, 2000], ids=["whole", "in parts"])
def test_above_counts_the_very_similarities_of_max(on_cpu, length):
    def side(count, length):
        rows = PaddedRows(torch.randn(count, length, 20), count, length)
        return Side(rows, codecs.FLOAT32, torch.rand(count, length) < 0.8)

    q, d = side(2, 19), side(1, length)
    problem = Problem(q, d, Pairing(False, 1), MAX, codecs.FLOAT32, 20, True, per_token=True)
    best = passes.forward(cpu, problem, False).token_values.view(2, 19, 1)
    just_below = best.nextafter(best - 1)
    thresholds = torch.cat([best, just_below, torch.rand(2, 19, 6) - 0.5], -1)
    problem = problem._replace(fold=Above(thresholds))
    counts = passes.forward(cpu, problem, False).token_values[:, 0]
    assert not counts[..., 0].any() and torch.equal(counts[..., 1], q.mask.float())
    expected = reference.evaluate(problem).token_values[:, 0]
    assert torch.equal(counts[..., 2:], expected[..., 2:])
