"""Bad input gets an error that names the argument, and never reaches outside a tensor."""

import runpy

import pytest
import torch
from support.builds import ROOT

import lateops
from lateops import Packed, _backends, maxsim
from lateops._core import library
from lateops._core.folds import MAX, Counts
from lateops._core.problem import Gradients, allocate_results
from lateops._input.calls import describe

Q, D, ROWS = torch.ones(2, 3, 4), torch.ones(5, 6, 4), torch.ones(6, 4)

BAD_CALLS = [
    ("q must have shape", lambda: maxsim(Q[0, 0], D)),
    ("q must have shape", lambda: maxsim(Q[None], D)),
    ("d must be a tensor", lambda: maxsim(Q, "text")),
    ("d must be a dense", lambda: maxsim(Q, D.to_sparse())),
    ("d must be float32.*int64", lambda: maxsim(Q, D.long())),
    ("d is uint8.*lateops.Bits", lambda: maxsim(Q, D.byte())),
    ("Bits must wrap uint8", lambda: maxsim(Q, lateops.Bits(D))),
    ("d has D = 32, expected 4", lambda: maxsim(Q, lateops.Bits(D.byte()))),
    ("candidates.*a mask's dtype", lambda: maxsim(Q, D, candidates=D[:2, :5, 0].byte())),
    ("candidates.*a mask's dtype", lambda: maxsim(Q[0], D, candidates=[True, False])),
    ("between -1 and 1, got 2", lambda: maxsim(Q[0], [ROWS, ROWS], candidates=[2])),
    ("d has D = 3, expected 4", lambda: maxsim(Q, D[..., :3])),
    ("d is on meta, expected cpu", lambda: maxsim(Q, D.to("meta"))),
    ("q_mask is on meta", lambda: maxsim(Q, D, Q[..., 0].to("meta"))),
    (r"d_mask must have shape \[5, 6\], got \[5, 5\]", lambda: maxsim(Q, D, None, D[:, 1:, 0])),
    ("q_mask must hold numbers", lambda: maxsim(Q, D, [[1, 1, 1], [1]])),
    (r"q_weight must have shape \[2, 3\]", lambda: maxsim(Q, D, q_weight=torch.ones(3))),
    (
        r"d_mask\[0\] must have shape \[2\]",
        lambda: maxsim(Q, [ROWS[:2], ROWS[:3]], None, [[1] * 3, [1] * 2]),
    ),
    ("every item of d.*index 1", lambda: maxsim(Q, [ROWS, ROWS[:, :3]])),
    ("every item of d.*index 1", lambda: maxsim(Q, [ROWS, ROWS[0]])),
    (r"d_mask\[0\] must have shape \[2\]", lambda: maxsim(Q, [ROWS[:2], ROWS], None, D[:2, :, 0])),
    (r"q must have shape.*got \[4\]", lambda: maxsim([1.0] * 4, D)),
    ("q has 2 and d has 5", lambda: maxsim(Q, D, pairwise=True)),
    ("q has 2 and d has 1", lambda: maxsim(Q, D[:1], pairwise=True)),
    ("q has 2 and d has 1", lambda: maxsim(Q, D[None])),
    ("exclude one another", lambda: maxsim(Q, D[:2], pairwise=True, candidates=[[0], [1]])),
    ("candidates must hold integers", lambda: maxsim(Q, D, candidates=[[0.0], [1.0]])),
    (r"candidates must have shape \[2, C\]", lambda: maxsim(Q, D, candidates=[0, 1])),
    ("between -1 and 4, got 5", lambda: maxsim(Q, D, candidates=[[0], [5]])),
    ("between -1 and 4, got -2", lambda: lateops.reference.maxsim(Q, D, candidates=[[0], [-2]])),
    ("offsets of d.*6 rows, got 7", lambda: maxsim(Q, Packed(ROWS, [0, 7]))),
    ("offsets of d.*step of -1", lambda: maxsim(Q, Packed(ROWS, [0, 3, 2]))),
    ("max_length = 2, got a step of 3", lambda: maxsim(Q, Packed(ROWS, [0, 3], 2))),
    (r"offsets must have shape \[N \+ 1\]", lambda: Packed(ROWS, [])),
    ("reduce must be", lambda: maxsim(Q, D, reduce="max")),
    ("backend must be one of", lambda: maxsim(Q, D, backend="fast")),
    ("takes no float64", lambda: maxsim(Q.double(), D.double(), backend="cpu")),
    ("empty_score must be a Python number", lambda: maxsim(Q, D, empty_score="low")),
    ("q_sign and d_sign", lambda: lateops.signed_maxsim(Q, D, q_sign=None, d_sign=D[..., 0])),
    ("temperature must be positive", lambda: lateops.smooth_maxsim(Q, D, temperature=0)),
    ("sigma must be positive", lambda: lateops.kernel_pool(Q, D, mu=[0], sigma=[0])),
    ("sigma must be positive", lambda: lateops.kernel_pool(Q, D, mu=[0], sigma=[torch.nan])),
    (r"sigma must have shape \[1\]", lambda: lateops.kernel_pool(Q, D, mu=[0])),
    ("floor not negative", lambda: lateops.kernel_pool(Q, D, floor=-1)),
]


@pytest.mark.parametrize("message, call", BAD_CALLS, ids=[message for message, _ in BAD_CALLS])
def test_bad_calls(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_freed_storage_is_refused():
    d = D.clone().requires_grad_()
    total = maxsim(Q, d).sum()
    d.untyped_storage().resize_(0)
    for call in (total.backward, lambda: maxsim(Q, d)):
        with pytest.raises(ValueError, match="storage of d has been freed"):
            call()


def test_a_named_backend_that_cannot_run_says_why():
    with pytest.raises((RuntimeError, ValueError), match=r'backend="cuda".*: \w+'):
        maxsim(Q, D, backend="cuda")


def unchecked(backend, fold, *sides, **arguments):
    """Forward and backward as on a GPU, where nothing looks at ids or offsets beforehand."""
    if backend.name == "cpu":
        pytest.skip("it only ever sees CPU tensors, which are checked")
    problem, _ = describe(fold, *sides, **arguments)
    if backend.name == "reference":
        return _backends.reference.evaluate(problem).scores
    results = allocate_results(problem, True)
    _backends.COMPILED[backend.name].forward(problem, results)
    upstream = torch.ones_like(results.scores if fold is MAX else results.token_values)
    _backends.COMPILED[backend.name].backward(problem, results, upstream, Gradients(q=True, d=True))
    return results.scores


@pytest.mark.parametrize("fold", [MAX, Counts([0.0], [1.0], floor=1.0)], ids=["max", "counts"])
def test_on_a_gpu_bad_ids_and_offsets_give_nan(backend, fold):
    def nan_in(*sides, **arguments):
        return (
            unchecked(backend, fold, *sides, **arguments, normalize=fold is not MAX)
            .isnan()
            .flatten(1)
            .tolist()
        )

    q, d, rows = map(backend.tokens, (Q, D, ROWS))
    ids = [[0, 5, -1, -2], [2**62, 4, -(2**63), 2**32]]
    assert nan_in(q, d, candidates=ids) == [[False, True, False, True], [True, False, True, True]]
    ragged = Packed(rows, torch.tensor([0, 2, 2**62, -(2**62), 1, 6, 4, 6, 7]), 4)
    bad = [False, True, True, True, True, True, False, True]
    assert nan_in(q, ragged) == [bad, bad]
    assert nan_in(ragged, d[:1]) == [[flag] for flag in bad]


def test_on_a_gpu_a_bad_sigma_gives_nan(backend):
    q, d = backend.tokens(Q), backend.tokens(D[:1])
    fold = Counts([0.0] * 4, [1.0, 0.0, -1.0, torch.nan], floor=1.0)
    scores = unchecked(backend, fold, q, d, normalize=True)
    assert scores.isnan().tolist() == [[[False, True, True, True]]] * 2


def raw_arguments(**changes):
    d = Packed(ROWS, [0, 2, 6])
    problem, _ = describe(MAX, Q, d, None, torch.ones(6), candidates=[[0], [1]])
    return library.flatten(problem) | {"backend": "cpu"} | changes


@pytest.mark.parametrize(
    "changes",
    [
        {"d_offsets": torch.tensor([0, 2, 99])},
        {"d_offsets": torch.tensor([0.0, 2, 6])},
        {"d_offsets": torch.zeros(0, dtype=torch.int64)},
        {"d_length": 1},
        {"d_length": -1},
        {"d_length": 2**40},
        {"d_mask": torch.ones(2)},
        {"candidates": torch.tensor([[0], [2]])},
        {"candidates": torch.tensor([[0]])},
        {"d_values": ROWS.half()},
        {"d_values": ROWS.to(torch.uint8), "d_codec": "residual4"},
        {"d_values": ROWS.to(torch.uint8), "d_codec": "bits"},
        {"product": "int8"},
        {"fold": "above", "thresholds": torch.ones(2, 3)},
        {"q_weight": torch.ones(1)},
        {"fold": "ceiling"},
        {"mu": torch.ones(3), "sigma": torch.ones(3)},
        {"fold": "counts", "mu": torch.ones(65), "sigma": torch.ones(65)},
    ],
    ids=str,
)
def test_the_raw_ops_check_their_arguments(changes):
    with pytest.raises((ValueError, TypeError)):
        torch.ops.lateops.forward(**raw_arguments(**changes), for_backward=True)
    saved = {
        "upstream": torch.ones(2, 1),
        "token_values": None,
        "winners": torch.zeros(2, 1, 3).short(),
    }
    with pytest.raises((ValueError, TypeError)):
        torch.ops.lateops.backward(
            **raw_arguments(**changes), **saved, wanted=[True, False] * 2 + [False] * 2
        )


def test_the_raw_backward_ignores_winners_outside_their_document(backend):
    if backend.name == "reference":
        pytest.skip("it is not behind the ops")
    problem, _ = describe(MAX, backend.tokens(Q), backend.tokens(D))
    winners = backend.tensor([6, 30000, -2]).short().expand(2, 5, 3)
    arguments = (
        *library.flatten(problem).values(),
        backend.name,
        backend.tensor(torch.ones(2, 5)),
        None,
    )
    wanted = [True, False, True, False, False, False]
    assert not any(g.any() for g in torch.ops.lateops.backward(*arguments, winners, wanted))
    with pytest.raises(ValueError, match="winners must have shape"):
        torch.ops.lateops.backward(*arguments, winners[:1], wanted)


def test_the_native_structs_are_those_of_the_table():
    header = runpy.run_path(ROOT / "csrc" / "write_fields.py")["header"]()
    assert (ROOT / "csrc" / "fields.h").read_text() == f"{header}\n", "run `make fields`"
