"""Plans on simulated GPUs: planted faults are passed over, and right kernels never are."""

import json
import threading
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import emulated_cuda
from support.backends import HAS_GPU
from support.cases import Case, Inputs

import lateops
from lateops import __main__ as command_line
from lateops import _backends
from lateops._backends import cuda, triton
from lateops._backends.plans import Planner, orders, planner, survey, trials, trust, trusted, works
from lateops._backends.plans.jobs import BackwardJob, ForwardJob, plans_of
from lateops._backends.plans.plan import REFERENCE
from lateops._backends.plans.samples import Sizes, laid_out_like, sample_like
from lateops._core import passes
from lateops._core.codecs import FLOAT16
from lateops._core.problem import Pairing

pytestmark = pytest.mark.skipif(
    HAS_GPU or bool(triton.MISSING) or not emulated_cuda.IS_POSSIBLE,
    reason="for Triton's interpreter and the CUDA emulation",
)
CPU = torch.device("cpu")
WIDE = Case(queries=3, q_length=20, dim=16, dtype=torch.float16, weighted=False)


@pytest.fixture(autouse=True)
def simulated_gpu(monkeypatch, tmp_path):
    """CPU tensors go through plans, as in a fresh process. Any unexpected warning is an error."""
    monkeypatch.setattr(trust, "needs_trials", lambda _: True)
    monkeypatch.setattr(trust, "_trusted", {})
    monkeypatch.setattr(planner, "_faults", {})
    monkeypatch.setattr(trials, "LONG_DOCUMENT", 15)  # simulated kernels are slow
    monkeypatch.setattr(trials, "LONG_QUERY", 9)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    forget_choices(monkeypatch)
    with emulated_cuda.emulated(), warnings.catch_warnings():
        warnings.filterwarnings("error", "lateops")
        yield
    orders.measured.cache_clear()


def forget_choices(monkeypatch):
    fresh = {
        name: Planner(*old.backends, ends_in_reference=old.ends_in_reference)
        for name, old in _backends.PLANNERS.items()
    }
    monkeypatch.setattr(_backends, "PLANNERS", fresh)
    trust.warn_once.cache_clear()
    orders.measured.cache_clear()


class Planted:
    """Notes each run of a backend's pass. `fault` gets those of its first `tiles` tiles."""

    def __init__(self, monkeypatch, backend, name="forward", fault=None, tiles=99):
        self.runs = []
        make_call = getattr(backend, f"{name}_call")

        def planted_call(*job):
            call = make_call(*job)

            def run(tile=None, multiprocessors=None):
                place = [t._replace(programs=1) for t in call.tiles()].index(
                    tile._replace(programs=1)
                )
                self.runs.append(place)
                found = call.run(tile, multiprocessors)
                if fault and place < tiles:
                    fault(found or job[1], multiprocessors)
                return found

            return mock.Mock(variant=call.variant, tiles=call.tiles, run=run)

        monkeypatch.setattr(backend, f"{name}_call", planted_call)


def wrong(results, _):
    """One entry is off by a twentieth of the largest."""
    first = next(tensor for tensor in results if tensor is not None)
    first.view(-1)[0] += first.abs().max() / 20


def wrong_with_a_full_pipeline(results, multiprocessors):
    if multiprocessors == 1:
        wrong(results, multiprocessors)


def wrong_winners(results, _):
    results.winners.view(-1)[0] ^= 1


def oversized(*_):
    from triton.runtime.errors import OutOfResources

    raise OutOfResources(114688, 101376, "shared memory")


def step(case, backend, op=None):
    """The scores and all gradients."""
    inputs = Inputs(case)
    scores = (op or getattr(lateops, case.op))(**inputs.arguments(), backend=backend)
    return scores.detach(), *torch.autograd.grad(scores.sum(), list(inputs.leaves.values()))


def assert_right(case=WIDE, backend="auto", op=None):
    found, expected = step(case, backend, op), step(case, "reference")
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-3)


def ours(caught):
    return [str(each.message) for each in caught if "lateops" in str(each.message)]


@pytest.mark.parametrize(
    "fault, reason",
    [
        (wrong, "disagrees with the reference in scores"),
        (wrong_with_a_full_pipeline, "disagrees"),
        (wrong_winners, "disagrees with the reference in winners"),
        (oversized, "does not compile, fit or run .*114688"),
    ],
)
def test_a_faulty_plan_is_passed_over_with_one_warning(monkeypatch, fault, reason):
    planted = Planted(monkeypatch, cuda, fault=fault, tiles=1)
    with pytest.warns(UserWarning, match=rf"passing over cuda\(rows=128.*{reason}") as caught:
        assert_right(backend="cuda")
    assert len(ours(caught)) == 1
    planted.runs.clear()
    assert_right(replace(WIDE, d_length=33, slots=2), "cuda")
    assert planted.runs == [1]


def test_tritons_next_tile_takes_over(monkeypatch):
    planted, arguments = (
        Planted(monkeypatch, triton, fault=oversized, tiles=1),
        Inputs(WIDE).arguments(),
    )
    with pytest.warns(UserWarning, match=r"passing over triton\("):
        found = lateops.maxsim(**arguments)
    torch.testing.assert_close(found, lateops.reference.maxsim(**arguments))
    assert planted.runs == [0, 1, 1, 1]


def test_a_kernel_that_writes_nothing_is_passed_over(monkeypatch):
    monkeypatch.setattr(cuda.ForwardCall, "run", lambda *_: None)
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="disagrees"):
        step(WIDE, "cuda")


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_auto_reaches_cuda_when_triton_fails(monkeypatch, name):
    Planted(monkeypatch, triton, name, wrong)
    of_cuda = Planted(monkeypatch, cuda, name)
    with pytest.warns(UserWarning, match=f"passing over triton.* for {name}"):
        assert_right()
    assert of_cuda.runs == [0, 0, 0]  # twice on trial, and then for the user


def test_cuda_is_not_loaded_while_triton_works(monkeypatch):
    monkeypatch.setattr(cuda, "_module", mock.Mock(side_effect=AssertionError))
    assert_right()


def test_without_triton_auto_takes_cuda_or_says_once_that_it_has_nothing(monkeypatch):
    monkeypatch.setattr(triton, "MISSING", "Triton is not installed")
    of_cuda = Planted(monkeypatch, cuda)
    assert_right()
    assert of_cuda.runs
    with pytest.warns(UserWarning, match="slow reference path.*not installed.*float16") as caught:
        assert_right(replace(WIDE, dtype=torch.float32))
        assert_right(replace(WIDE, dtype=torch.float32, dim=8))
    assert len(ours(caught)) == 1


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_a_named_backend_raises_when_no_plan_is_left(monkeypatch, name):
    Planted(monkeypatch, cuda, name, wrong)
    message = f'backend="cuda" has no plan that works on cpu for {name}.*disagrees'
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match=message):
        step(WIDE, "cuda")
    with pytest.raises(RuntimeError, match=message):
        step(WIDE, "cuda")


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "op, broken",
    [
        ("signed_maxsim", "forward"),
        ("signed_maxsim", "backward"),
        ("smooth_maxsim", "forward"),
        ("kernel_pool", "backward"),
    ],
)
def test_the_reference_is_the_last_plan(monkeypatch, op, broken, compiles):
    monkeypatch.setattr(triton, "MISSING", "Triton is not installed")
    Planted(monkeypatch, cuda, broken, oversized)
    of_backward = Planted(monkeypatch, cuda, "backward")
    function = getattr(lateops, op)
    if compiles:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    with pytest.warns(UserWarning) as caught:
        assert_right(replace(WIDE, op=op, weighted=True, shift=1.0), op=function)
    assert sum("slow reference path: no plan works" in text for text in ours(caught)) >= 1
    # A soft maximum's backward kernel needs the very values of its own forward one.
    assert bool(of_backward.runs) == (op != "smooth_maxsim")


def test_backward_is_tried_when_first_needed(monkeypatch):
    planted = Planted(monkeypatch, cuda, "backward")
    scores = lateops.maxsim(**Inputs(WIDE).arguments(), backend="cuda")
    assert planted.runs == []
    scores.sum().backward()
    assert planted.runs == [0, 0, 0]


def test_a_trial_leaves_the_users_state_alone():
    arguments = Inputs(WIDE).arguments()
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", torch.float16):
        lateops.maxsim(**arguments, backend="cuda")
        assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled("cpu")
    torch.set_default_dtype(torch.float64)
    try:
        lateops.smooth_maxsim(arguments["q"], arguments["d"], backend="cuda").sum().backward()
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state) and torch.is_grad_enabled()


def test_running_out_of_memory_condemns_no_plan(monkeypatch):
    fault = mock.Mock(side_effect=[torch.OutOfMemoryError, None, None, None])
    planted = Planted(monkeypatch, cuda, fault=fault)
    with pytest.raises(torch.OutOfMemoryError):
        step(WIDE, "cuda")
    assert_right(backend="cuda")
    assert set(planted.runs) == {0}


def test_no_untried_kernel_is_recorded_in_a_graph(monkeypatch):
    planted, case = Planted(monkeypatch, cuda), replace(WIDE, op="smooth_maxsim")
    capturing = mock.patch.object(trust, "is_capturing", return_value=True)
    with capturing, pytest.warns(UserWarning, match="once before capturing"):
        assert_right(case, "cuda")
    assert planted.runs == []
    assert_right(case, "cuda")
    with capturing:
        assert_right(case, "cuda")
    assert planted.runs == [0] * 4


def test_threads_share_one_trial(monkeypatch):
    arguments, found, start = Inputs(WIDE).arguments(), [], threading.Barrier(4)
    planted = Planted(monkeypatch, cuda, fault=wrong, tiles=1)

    def score():
        start.wait()
        found.append(lateops.maxsim(**arguments, backend="cuda"))

    threads = [threading.Thread(target=score) for _ in range(4)]
    with pytest.warns(UserWarning) as caught:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert len(ours(caught)) == 1 and planted.runs == [0] + [1] * (2 + 4)
    torch.testing.assert_close(found, [lateops.maxsim(**arguments, backend="reference")] * 4)


def test_trusted_guards_any_kernel():
    def pick(variant, kernel):
        return trusted("sorting", CPU, variant, kernel, torch.sort, arguments)

    arguments = mock.Mock(return_value=[torch.tensor([3.0, 1.0, 2.0])])
    right = mock.Mock(wraps=torch.sort)
    with mock.patch.object(trust, "is_capturing", return_value=True), pytest.warns(UserWarning):
        assert pick(1, right) is torch.sort
    assert pick(1, right) is right and pick(1, right) is right and right.call_count == 1
    for variant, kernel in ((2, lambda x: torch.sort(-x)), (3, oversized)):
        with pytest.warns(UserWarning, match="passing over sorting"):
            assert pick(variant, kernel) is torch.sort
        assert pick(variant, kernel) is torch.sort


def jobs_of(case):
    """The passes of a call, of which none is run."""
    backend = mock.Mock(CHECKS_CONTENTS=False, reads=triton.reads, backward=mock.Mock())
    backend.backward.side_effect = REFERENCE.backward
    with mock.patch.object(_backends, "choose", return_value=backend):
        inputs = Inputs(case)
        getattr(lateops, case.op)(**inputs.arguments()).sum().backward()
    forward, backward = backend.forward.call_args.args, backend.backward.call_args.args
    return ForwardJob(*forward), BackwardJob(*backward)


ODD_CASES = {
    "strided": replace(WIDE, q_form="strided", d_form="strided", pairing="grouped", dim=22),
    "one of each": replace(WIDE, queries=1, slots=1, q_length=1, d_length=1, pairing="grouped"),
    "packed": replace(WIDE, pairing="candidates", q_form="packed", d_form="packed", masks="none"),
    "one dimension": replace(WIDE, op="signed_maxsim", dim=1, normalize=True),
    "two dimensions": replace(WIDE, op="smooth_maxsim", dim=2, normalize=True, q_length=300),
    "counts": replace(WIDE, op="kernel_counts", pairing="pairwise", dtype=torch.bfloat16),
    "per token": replace(WIDE, op="token_scores", weighted=True, dtype=torch.bfloat16),
    "int8": replace(WIDE, d_dtype=torch.int8, op="smooth_maxsim"),
    "float8": replace(WIDE, d_dtype=torch.float8_e4m3fn, queries=1),
    "bits": replace(WIDE, d_dtype="offset_bits", q_dtype=torch.float32, queries=1),
}


@pytest.mark.parametrize("case", ODD_CASES)
@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_right_kernels_pass_on_a_small_sample_of_the_same_variant(name, case, request):
    backend, is_full = _backends.COMPILED[name], request.config.getoption("--full")
    for job in jobs_of(ODD_CASES[case]):
        for plan in plans_of(job, backend)[:1]:
            trial = trials.Trial(job, backend)
            assert trial.job.call(backend).variant == job.call(backend).variant
            assert trial.sample.pairing.slots == trials.SLOTS and trial.sample.q.rows.count <= 3
            if is_full or name == "cuda":
                assert trial.fault(plan) is None


def test_tritons_variant_implies_that_of_cuda():
    seen = {}
    for work in (work for work in works.WORKS if work.d is None and work.q.bits == 16):
        for rows in (1, 32, 33, 128, 129):
            for trains in {False, work.trains}:
                changed = work._replace(sizes=Sizes(1, 2, rows, 3), trains=trains)
                for job in changed.jobs(changed.outline(CPU)):
                    of_cuda = job.call(cuda).variant
                    assert seen.setdefault(job.call(triton).variant, of_cuda) == of_cuda


def test_a_sample_fills_the_pipeline(monkeypatch):
    monkeypatch.undo()
    job = jobs_of(WIDE)[0]
    with emulated_cuda.emulated(132):
        trial, before = trials.Trial(job, cuda), emulated_cuda.launches.value
        assert trial.fault(plans_of(job, cuda)[0]) is None
    # Documents were split between blocks and merged; then one block took them all.
    assert emulated_cuda.launches.value - before == 3
    for plan in plans_of(job, triton):
        assert trial.sample.d.rows.length > plan.tile.columns * plan.tile.stages


def test_check_goes_through_every_plan_and_fails_on_one(monkeypatch, capsys):
    Planted(monkeypatch, cuda, fault=wrong, tiles=1)
    monkeypatch.setattr(trials, "SLOTS", 2)
    assert command_line.main(["check", "--dim=16", "--dtype=float16", "--only", "training"]) == 1
    lines, work = capsys.readouterr().out.splitlines(), works.WORKS[2].adapted(16, FLOAT16)
    for job in work.jobs(work.outline(CPU)):
        for plan in plans_of(job, triton) + plans_of(job, cuda):
            (line,) = [x for x in lines if x.startswith(f"{plan},") and x.endswith(f"{job.name})")]
            assert ("MISMATCH" in line) == (plan.tile == cuda.WIDE)
    assert lines[-1] == "1 failed."


@pytest.mark.parametrize("work", works.WORKS, ids=lambda work: work.name)
def test_every_plan_passes_its_whole_trial(work, request, monkeypatch):
    if not request.config.getoption("--full"):
        pytest.skip("make test-full runs it")
    monkeypatch.undo()
    with emulated_cuda.emulated():
        for job in work.jobs(work.outline(CPU)):
            plans = plans_of(job, triton) + plans_of(job, cuda)
            assert plans and [o.fault for o in survey.tried(job, plans)] == [None] * len(plans)


@pytest.mark.parametrize("name", ["thresholds", "int8", "ceilings", "bits", "residuals"])
def test_the_problems_of_search_and_xtr_go_through_plans(name):
    (work,) = [work.adapted(32, FLOAT16) for work in works.WORKS if work.name == name]
    sample = sample_like(work.outline(CPU), Sizes(2, 3, 9, 20))
    for problem in (sample, sample._replace(pairing=Pairing(False, 2, torch.tensor([2, 0])))):
        found = passes.forward(_backends.choose("auto", problem), problem, False)
        assert trust.close(found, ForwardJob(problem, found).expected())


def test_without_a_plan_a_ceiling_is_still_never_too_low(monkeypatch):
    Planted(monkeypatch, triton, fault=oversized)
    (work,) = [work for work in works.WORKS if work.name == "ceilings"]
    problem = sample_like(work.outline(CPU), Sizes(2, 3, 9, 20))
    with pytest.warns(UserWarning):
        ceilings = passes.forward(_backends.choose("auto", problem), problem, False).scores
    assert ceilings.isposinf().all()


SMALL = works.Work("small", Sizes(3, 2, 20, 9), q=FLOAT16, dim=16, trains=True)


def test_tune_stores_the_order_that_later_calls_follow(monkeypatch, capsys):
    def made_up_seconds(job, plan):
        job.run(plan)
        return 1.0 if plan.backend is cuda and plan.tile.rows == 32 else 2.0

    monkeypatch.setattr(trials, "SLOTS", 2)
    monkeypatch.setattr(survey, "seconds", made_up_seconds)
    assert command_line.tune([SMALL])
    stored = json.loads(orders.user_file(CPU).read_text())
    assert [names[0] for names in stored.values()] == [
        "cuda(rows=32, programs=4)",
        "cuda(rows=32, programs=16)",
    ]
    assert str(orders.user_file(CPU)) in capsys.readouterr().out

    forget_choices(monkeypatch)
    of_triton, of_cuda = Planted(monkeypatch, triton), Planted(monkeypatch, cuda)
    assert_right()  # with masks, which the timed work did not have
    assert of_triton.runs == [] and of_cuda.runs == [1, 1, 1]


def test_a_plan_is_timed_on_its_job():
    outline = SMALL.outline(CPU)
    job = next(SMALL.jobs(laid_out_like(sample_like(outline, SMALL.sizes), outline)))
    plan = mock.Mock()
    with mock.patch.object(survey, "TIMING_SECONDS", 0.001):
        assert survey.seconds(job, plan) > 0
    assert plan.forward.call_args.args[0] is job.problem


def test_the_users_order_beats_ours_and_a_stale_one_counts_for_nothing(monkeypatch, tmp_path):
    job = jobs_of(WIDE)[0]
    plans = plans_of(job, triton) + plans_of(job, cuda)
    monkeypatch.setattr(orders, "SHIPPED", tmp_path)
    orders.store(job, plans[::-1])
    orders.user_file(CPU).rename(tmp_path / orders.file_name(CPU))
    assert orders.ordered(job, plans) == plans[::-1]
    orders.store(job, [plans[1], plans[0]])
    assert orders.ordered(job, plans) == [plans[1], plans[0], *plans[2:]]
    orders.store(job, plans[:0:-1])
    assert orders.ordered(job, plans) == plans


@pytest.mark.parametrize("text", ["{", "[1]", '{"a": 1}'])
def test_a_damaged_file_of_orders_is_ignored(text):
    orders.user_file(CPU).parent.mkdir(parents=True)
    orders.user_file(CPU).write_text(text)
    with pytest.warns(UserWarning, match="ignoring"):
        assert_right(backend="cuda")
