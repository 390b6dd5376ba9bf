"""Kinds of fault that users of other libraries have hit, each with its right value."""

import math

import pytest
import torch

import lateops

E1, E2, PAD = [1.0, 0.0], [0.0, 1.0], [0.0, 0.0]
MINUS_E1 = [-1.0, 0.0]


def signs_for(backend, q, d):
    return {
        "q_sign": backend.tensor(torch.ones(q.shape[:-1])),
        "d_sign": backend.tensor(torch.ones(d.shape[:-1])),
    }


@pytest.mark.parametrize("rows, mask", [([MINUS_E1, PAD], [1, 0]), ([PAD, MINUS_E1], [0, 1])])
def test_padding_does_not_beat_a_negative_similarity(backend, rows, mask):
    q, d = backend.tokens([E1]), backend.tokens(rows)
    assert backend.maxsim(q, d, None, mask) == -1
    assert backend.signed_maxsim(q, d, None, mask, **signs_for(backend, q, d)) == -1
    assert backend.smooth_maxsim(q, d, None, mask).item() == pytest.approx(-1, abs=1e-6)
    assert backend.maxsim(q, d) == 0, "without a mask, a zero row is real"


def test_a_mask_is_not_a_length(backend):
    q, d = backend.tokens([E1]), backend.tokens([E2, E1, [0.5, 0.0]])
    assert backend.maxsim(q, d, None, [1, 0, 1]) == 0.5
    assert [x.tolist() for x in backend.matches(q, d, None, [1, 0, 1])] == [[0.5], [2]]


def test_the_mean_counts_real_tokens(backend):
    q, d = backend.tokens([E1, PAD, PAD]), backend.tokens([E1])
    assert backend.maxsim(q, d, [1, 0, 0], reduce="mean") == 1


def test_sixteen_bit_input_is_summed_in_float32(backend):
    q = backend.tokens([[1, 2**-8]], torch.bfloat16)
    d = backend.tokens([[[1, 0]], [[1, 0.25]]], torch.bfloat16)
    assert backend.maxsim(q, d).tolist() == [1, 1.0009765625]


@pytest.mark.parametrize("op", ["maxsim", "smooth_maxsim"])
def test_an_empty_document(backend, op):
    q = backend.tokens([[E1, E2]]).requires_grad_()
    values = backend.tokens([E1, E2, E1]).requires_grad_()
    d = lateops.Packed(values, [0, 2, 2, 3])
    scores = getattr(backend, op)(q, d)
    assert scores[0, 1] == -1e9
    scores.sum().backward(retain_graph=True)
    assert q.grad.isfinite().all() and values.grad.isfinite().all()
    assert not any(g.any() for g in torch.autograd.grad(scores[0, 1], (q, values)))
    assert getattr(backend, op)(q, d, empty_score=-math.inf)[0, 1] == -math.inf


def test_an_empty_query_scores_zero_unless_the_document_is_empty(backend):
    q, d = backend.tokens([E1]), backend.tokens([[E1], [E1]])
    for reduce in ("sum", "mean"):
        assert backend.maxsim(q, d, [0], [[1], [0]], reduce=reduce).tolist() == [0, -1e9]


def test_padding_does_not_enter_the_kernels(backend):
    q, d = backend.tokens([E1]), backend.tokens([E1, PAD])
    feature = backend.kernel_pool(q, d, None, [1, 0], mu=[0.0], sigma=[0.1])
    assert feature.item() == pytest.approx(math.log(1e-10))


def test_long_padding_leaves_features_and_gradients_alone(backend):
    torch.manual_seed(0)
    q, d = (backend.tokens(torch.randn(100, 8)).requires_grad_() for _ in "qd")
    features = backend.kernel_pool(
        q, d, backend.tensor(torch.arange(100) < 3), backend.tensor(torch.arange(100) < 5)
    )
    torch.testing.assert_close(features, backend.kernel_pool(q[:3], d[:5]))
    features.sum().backward()
    assert q.grad.isfinite().all() and d.grad.isfinite().all()
    assert not q.grad[3:].any() and not d.grad[5:].any()


def test_axes_of_size_one_stay(backend):
    one = backend.tokens([[E1]])
    assert backend.kernel_pool(one, one, pairwise=True).shape == (1, 11)
    assert backend.kernel_counts(one, one).shape == (1, 1, 1, 11)
    assert backend.maxsim(one, one[None]).shape == (1, 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bit_cosines_find_the_exact_match(backend, dtype):
    torch.manual_seed(0)
    tokens = backend.tokens(3 * torch.randn(8, 128), dtype)
    counts = backend.kernel_counts(tokens, tokens, mu=[1.0], sigma=[0.001])
    torch.testing.assert_close(counts.cpu(), torch.ones(8, 1), rtol=0, atol=2e-4)


@pytest.mark.parametrize("value", [1.0, -1.0])
@pytest.mark.parametrize("first", [0, 1, 9, 63, 64, 130])
def test_the_lowest_index_wins_a_tie_and_alone_gets_the_gradient(backend, value, first):
    d = backend.tokens([[-2.0, 0.0]] * first + [[value, 0.0]] * (200 - first)).requires_grad_()
    q = backend.tokens([E1])
    assert backend.matches(q, d)[1].tolist() == [first]
    backend.maxsim(q, d).backward()
    assert d.grad.nonzero().tolist() == [[first, 0]]


def test_signs_do_not_choose_the_winner(backend):
    q, d = backend.tokens([E1]), backend.tokens([[2.0, 0.0], E1, [-9.0, 0.0]])
    assert backend.signed_maxsim(q, d, q_sign=[3.0], d_sign=[-0.5, 7.0, -1.0]) == -3


@pytest.mark.parametrize("op", ["maxsim", "signed_maxsim", "smooth_maxsim", "kernel_pool"])
@pytest.mark.parametrize("position", [0, 37, 69])
def test_nan_reaches_exactly_the_scores_it_takes_part_in(backend, op, position):
    torch.manual_seed(0)
    q, d = backend.tokens(torch.randn(3, 20, 8)), backend.tokens(torch.randn(3, 70, 8))
    q[1, position % 20, 3] = d[2, position, 5] = torch.nan
    extra = signs_for(backend, q, d) if op == "signed_maxsim" else {}
    extra |= {"mu": [0.0], "sigma": [0.1]} if op == "kernel_pool" else {}
    scores = getattr(backend, op)(q, d, **extra).view(3, 3)
    assert scores.isnan().tolist() == [[False, False, True], [True] * 3, [False, False, True]]


@pytest.mark.parametrize("op", ["maxsim", "smooth_maxsim", "kernel_pool"])
def test_zero_rows_have_cosine_zero_and_no_gradient(backend, op):
    options = {"mu": [0.5], "sigma": [0.5]} if op == "kernel_pool" else {"normalize": True}
    for dtype in backend.dtypes:
        q, d = (backend.tokens(rows, dtype).requires_grad_() for rows in ([E1, PAD], [PAD, E2]))
        score = getattr(backend, op)(q, d, **options)
        expected = {"maxsim": 0, "smooth_maxsim": 0.2 * math.log(2), "kernel_pool": math.log(4) - 1}
        assert score.item() == pytest.approx(expected[op], abs=1e-5)
        score.sum().backward()
        assert not q.grad[1].any() and not d.grad[0].any()
        assert q.grad.isfinite().all() and d.grad.isfinite().all()


def test_long_rows_of_equal_values_keep_the_bound(backend):
    """Rounding errors of a running sum all point one way here."""
    q = backend.tokens(torch.full((1, backend.max_dim), 0.1))
    exact = (q.double() @ q.double().T).item()
    assert backend.maxsim(q, q).item() == pytest.approx(exact, rel=2e-5)


def test_winners_past_32767_are_unsigned(backend):
    mask = backend.tensor(torch.arange(65535) > 65500) if backend.simulated else None
    d = backend.tokens(torch.zeros(65535, 2))
    d[-1, 0] = 2
    q = backend.tokens([E1]).requires_grad_()
    assert backend.matches(q, d, None, mask)[1].tolist() == [65534]
    backend.maxsim(q, d, None, mask).backward()
    assert q.grad.tolist() == [[2, 0]]


def test_offsets_past_two_to_the_31_do_not_wrap(backend):
    """Only the last document's memory is ever written."""
    if backend.name == "reference" or (backend.name == "cpu" and backend.simulated):
        pytest.skip("it would copy the whole tensor")
    torch.manual_seed(0)
    whole = torch.empty(17000, 1024, 128, dtype=torch.bfloat16, device=backend.device)
    q = backend.tokens(torch.randn(4, 128), torch.bfloat16)
    whole[-1] = backend.tokens(torch.randn(1024, 128), torch.bfloat16)
    alone = backend.maxsim(q, whole[-1], candidates=[0])
    assert backend.maxsim(q, whole, candidates=[16999]) == alone
    packed = lateops.Packed(whole.flatten(0, 1), torch.arange(17001) * 1024)
    assert backend.maxsim(q, packed, candidates=[16999]) == alone
    if not backend.simulated:
        assert backend.maxsim(q, whole)[-1] == backend.maxsim(q, whole[-1])


def test_batches_past_65535(backend):
    if backend.simulated:
        pytest.skip("too large to simulate")
    many = backend.tokens(torch.arange(70000).remainder(100).view(-1, 1, 1)).requires_grad_()
    one, expected = backend.tokens([[[1.0]]]), many.detach().flatten().float()
    assert torch.equal(backend.maxsim(one, many)[0], expected)
    assert torch.equal(backend.maxsim(many, one)[:, 0], expected)
    backend.maxsim(many, torch.ones_like(many), pairwise=True).sum().backward()
    assert (many.grad == 1).all()
