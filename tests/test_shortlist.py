"""Each backend's centroid scan picks the documents that the plain formula does."""

import pytest
import torch
from torch.nn.functional import normalize

import lateops
from lateops._core.padding import offsets_of
from lateops._core.parts import picked
from lateops.search.coding.codes import directions_of, norms
from lateops.search.coding.sketches import reference_estimates, sketched
from lateops.search.coding.tables import Encoding
from lateops.search.query import steps
from lateops.search.query.queries import read_queries

KINDS = ["even", "uneven", "mixed", "signed"]


@pytest.fixture
def scanner(backend):
    if backend.name not in steps.SHORTLIST and backend.name != "reference":
        pytest.skip("it has no centroid scan of its own")
    return backend


def make_runs(kind, centroids, counts, device, longest=20):
    """Sketches, and the documents that they stand for exactly, as arguments of `maxsim`."""
    runs, rows, signs, sizes = [], [], [], []
    for n, count in enumerate(counts):
        sizes.append(torch.randint(longest + 1, (count,)))
        ids = torch.randint(len(centroids), (int(sizes[-1].sum()),))
        is_even = kind == "even" or (kind == "mixed" and n % 2)
        lengths = torch.full(ids.shape, 2.0) if is_even else 3 * torch.rand(ids.shape)
        rows.append(centroids[ids] * lengths[:, None])
        signs.append(torch.randn(ids.shape) if kind == "signed" else None)
        run = sketched(offsets_of(sizes[-1]), ids, lengths, signs[-1])
        runs.append(type(run)(*(t if t is None else t.to(device) for t in run)))
    d = lateops.Packed(torch.cat(rows), offsets_of(torch.cat(sizes)))
    return runs, d, torch.cat(signs) if kind == "signed" else None


def queries_of(q, q_mask=None, q_weight=None):
    like = q[0]
    encoding = Encoding("4bit", like.shape[-1])
    return read_queries(q, q_mask, None, q_weight, "sum", encoding, like.device)[0]


def assert_picks_the_best(found, q, centroids, runs, allowed):
    """Rounding may move a table's entry by one level, which changes an estimate by `slack`."""
    assert found.dtype is torch.int64
    largest = max(float(run.scales.max()) for run in runs if len(run.scales))
    for n, positions in enumerate(found):
        one = picked(q, torch.tensor([n], device=found.device))[0]
        estimates = reference_estimates(one, centroids, runs)
        weights = norms(one.values).nan_to_num(0, 0) * (1 if q.weight is None else one.weight.abs())
        slack = 1.1 * largest * float(weights.where(one.mask, 0).max()) / 127
        best = (estimates if allowed is None else estimates[allowed]).topk(len(positions)).values
        assert len(positions.unique()) == len(positions)
        assert allowed is None or allowed[positions].all()
        torch.testing.assert_close(estimates[positions], best, rtol=0, atol=slack)
        assert torch.isclose(estimates[positions], best, rtol=1e-4, atol=1e-5).float().mean() > 0.8


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dim, length", [(3, 1), (50, 17), (128, 32), (1100, 70)])
def test_it_picks_what_the_formula_does(scanner, kind, dim, length):
    if scanner.simulated and dim != 50:
        pytest.skip("one shape is enough where it is slow")
    torch.manual_seed(0)
    rows = normalize(torch.randn(101, dim))
    counts = [60, 0, 35] if scanner.simulated else [1100, 0, 300]
    runs, centroids = make_runs(kind, rows, counts, scanner.device)[0], scanner.tensor(rows)
    centroids = directions_of(centroids)
    q, mask = (
        scanner.tensor(torch.randn(3, length, 2 * dim))[..., :dim],
        torch.rand(3, length) < 0.8,
    )
    mask[:, 0], mask[1] = True, True
    q[~mask] = torch.nan
    weight, mask = scanner.tensor(torch.randn(3, length)), scanner.tensor(mask)
    half = scanner.tensor(torch.rand(sum(counts)) < 0.5)
    packed = [item[real] for item, real in zip(q, mask, strict=True)]
    for queries, allowed, size in [
        (queries_of(q, mask, weight), None, 20),
        (queries_of(packed), half, int(half.sum())),
        (queries_of(q[1]), half, 1),
    ]:
        found = steps.shortlist(scanner.name, queries, centroids, runs, allowed, size)
        assert found.shape == (queries.rows.count, size)
        assert_picks_the_best(found, queries, centroids, runs, allowed)


@pytest.mark.parametrize("kind", KINDS)
def test_estimates_are_the_scores_of_tokens_that_lie_on_their_centroids(kind):
    torch.manual_seed(0)
    rows, q, weight = normalize(torch.randn(4000, 8)), torch.randn(1, 5, 8), torch.randn(1, 5)
    runs, d, signs = make_runs(kind, rows, [200, 200], "cpu", longest=6)
    one = picked(queries_of(q, None, weight), torch.tensor([0]))[0]
    estimates = reference_estimates(one, directions_of(rows), runs)
    signs = torch.ones(len(d.values)) if signs is None else signs
    scores = lateops.signed_maxsim(q, d, q_sign=weight, d_sign=signs)[0]
    has_tokens = d.offsets.diff() > 0
    assert (estimates[~has_tokens] == -torch.inf).all()
    errors = (estimates - scores)[has_tokens].abs() / scores[has_tokens].std()
    # Under signs, a near tie may go to another token, with another sign.
    assert errors.quantile(0.9 if kind == "signed" else 1.0) < 0.05


def test_ids_past_32767_and_queries_without_a_usable_token(scanner):
    if scanner.simulated:
        pytest.skip("the table is too large")
    torch.manual_seed(0)
    rows = normalize(torch.randn(65535, 4))
    runs = make_runs("even", rows, [50], scanner.device, longest=2)[0]
    centroids, q = directions_of(scanner.tensor(rows)), scanner.tensor(torch.randn(4, 2, 4))
    q[1], q[2, 0, 0], q[3, 1, 2] = 0, torch.nan, torch.inf
    found = steps.shortlist(scanner.name, queries_of(q), centroids, runs, None, 10)
    assert_picks_the_best(found, queries_of(q), centroids, runs, None)
    assert torch.equal(
        found[1], runs[0].offsets.diff().nonzero()[:10, 0]
    )  # ties go to the earliest


@pytest.mark.parametrize("queries", [1, 9])
def test_threads_do_not_change_the_shortlist(two_threads, queries):
    torch.manual_seed(0)
    rows = normalize(torch.randn(1000, 16))
    runs = make_runs("even", rows, [3000], "cpu", longest=3)[0] * 2  # so every estimate ties
    arguments = queries_of(torch.randn(queries, 40, 16)), directions_of(rows), runs, None, 101
    together = steps.shortlist("cpu", *arguments)
    torch.set_num_threads(1)
    assert torch.equal(together, steps.shortlist("cpu", *arguments))
