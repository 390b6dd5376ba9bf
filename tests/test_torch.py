"""The ops inside torch's machinery."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support.backends import HAS_GPU
from support.cases import OPS, Case, Inputs
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import lateops
from lateops._core import library
from lateops._input import calls

DEVICE = "cuda" if HAS_GPU else "cpu"


def leaves(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same_step(first, second, inputs):
    results = first(), second()
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(r.square().sum(), inputs) for r in results))


@pytest.mark.parametrize(
    "layout",
    [{}, {"pairing": "candidates", "q_form": "packed", "d_form": "packed"}],
    ids=["padded", "packed"],
)
@pytest.mark.parametrize("op", [*OPS, "matches"])
def test_opcheck(op, layout, monkeypatch):
    seen, problems, original = [], [], library.call

    def record(problem, backend, for_backward):
        seen.append((*library.flatten(problem).values(), backend, for_backward))
        problems.append(problem)
        return original(problem, backend, for_backward)

    monkeypatch.setattr(library, "call", record)
    monkeypatch.setattr("lateops._core.dispatch.is_plain_eager", lambda: False)
    getattr(lateops, op)(**Inputs(Case(op=op, **layout), DEVICE).arguments())
    # opcheck compares inputs before and after, which the poison in masked rows would fail.
    clean = [
        a.detach().nan_to_num(0, 0, 0).requires_grad_(a.requires_grad and op != "matches")
        if torch.is_tensor(a)
        else a
        for a in seen[0]
    ]
    assert set(torch.library.opcheck(torch.ops.lateops.forward.default, clean).values()) == {
        "SUCCESS"
    }
    if op != "matches":
        plain = [a.detach() if torch.is_tensor(a) else a for a in clean]
        scores, values, winners = torch.ops.lateops.forward(*plain)
        wanted = [t is not None for t in problems[0].differentiable]
        arguments = (
            *plain[:-1],
            values if op in ("kernel_counts", "token_scores") else scores,
            values,
            winners,
            wanted,
        )
        assert set(
            torch.library.opcheck(torch.ops.lateops.backward.default, arguments).values()
        ) == {"SUCCESS"}


def all_ops(q, d, q_mask, d_mask, q_sign, d_sign):
    masks = (q, d, q_mask, d_mask)
    total = lateops.maxsim(*masks, reduce="mean") + lateops.smooth_maxsim(*masks, normalize=True)
    total = total + lateops.signed_maxsim(*masks, q_sign=q_sign, d_sign=d_sign)
    total = (
        total + lateops.kernel_pool(*masks).mean(-1) + lateops.kernel_counts(*masks).sum((-1, -2))
    )
    total = total + lateops.token_scores(*masks, q_sign=q_sign, d_sign=d_sign).square().sum(-1)
    total = total + lateops.xtr_maxsim(*masks, top_k=7)
    return total + lateops.matches(*masks)[1].sum(-1)


def sized_inputs(packed, queries, documents, q_length, d_length):
    shapes = [(queries, q_length), (documents, d_length)]
    if packed:
        shapes = [(count * length,) for count, length in shapes]
    tensors = leaves(*((*shape, 16) for shape in shapes), *shapes)
    q, d = tensors[:2]
    if packed:
        q = lateops.Packed(q, torch.arange(queries + 1) * q_length)
        d = lateops.Packed(d, torch.arange(documents + 1) * d_length)
    return (
        q,
        d,
        *(torch.rand(shape, device=DEVICE) < 0.9 for shape in shapes),
        *tensors[2:],
    ), tensors


@pytest.mark.parametrize("packed, compiler", [(False, "inductor"), (True, "aot_eager")])
def test_compile_makes_one_graph_for_all_lengths(packed, compiler):
    torch.compiler.reset()
    compiled = torch.compile(all_ops, fullgraph=True, dynamic=True, backend=compiler)
    for n, sizes in enumerate([(3, 4, 5, 9), (6, 2, 39, 70), (2, 7, 8, 3)]):
        arguments, tensors = sized_inputs(packed, *sizes)
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            results = compiled(*arguments), all_ops(*arguments)
        torch.testing.assert_close(*results)
        gradients = (torch.autograd.grad(r.sum(), tensors) for r in results)
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


class AllOps(torch.nn.Module):
    forward = staticmethod(all_ops)


def test_export_with_dynamic_shapes_saves_loads_and_trains():
    arguments, _ = sized_inputs(False, 3, 4, 5, 9)
    axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    detached = tuple(a.detach() for a in arguments)
    file = io.BytesIO()
    torch.export.save(torch.export.export(AllOps(), detached, dynamic_shapes=[axes] * 6), file)
    exported = torch.export.load(file).module()
    arguments, tensors = sized_inputs(False, 5, 2, 11, 30)
    assert_same_step(lambda: exported(*arguments), lambda: all_ops(*arguments), tensors)


def test_export_of_packed_input():
    arguments, _ = sized_inputs(True, 3, 4, 5, 9)
    exported = torch.export.export(AllOps(), arguments).module()
    torch.testing.assert_close(exported(*arguments), all_ops(*arguments))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_casts_as_a_matmul_would_except_for_the_kernels(backend, dtype):
    q, d = (t.detach().to(backend.device) for t in leaves((2, 3, 8), (2, 4, 8)))
    expected = backend.maxsim(q.to(dtype), d.to(dtype)), lateops.kernel_pool(q, d)
    with torch.autocast(backend.device, dtype):
        assert torch.equal(backend.maxsim(q, d), expected[0])
        assert torch.equal(lateops.kernel_pool(q, d), expected[1])


def test_grad_scaler_skips_overflowing_steps_and_then_trains():
    (x,), model = leaves((4, 6, 8)), torch.nn.Linear(8, 8, device=DEVICE)
    scaler, optimizer = (
        torch.amp.GradScaler(DEVICE, 2.0**20),
        torch.optim.SGD(model.parameters(), 0.05),
    )
    losses = []
    for _ in range(20):
        with torch.autocast(DEVICE, torch.float16):
            loss = lateops.maxsim(model(x), x).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses[1] == losses[0] and scaler.get_scale() < 2**20 and losses[-1] < 0.9 * losses[0]


def test_inference_mode_leaves_later_training_alone():
    lateops._input.kernel_defaults._kept.cache_clear()
    arguments, tensors = sized_inputs(False, 2, 3, 4, 5)
    with torch.inference_mode():
        expected = all_ops(*arguments)
    trained = all_ops(*arguments)
    assert torch.equal(trained, expected) and all(
        g.any() for g in torch.autograd.grad(trained.sum(), tensors)
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    arguments, tensors = sized_inputs(False, 2, 3, 4, 5)
    checkpoint(all_ops, *arguments, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(
        [t.grad for t in tensors], list(torch.autograd.grad(all_ops(*arguments).sum(), tensors))
    )


def test_repeated_backward_as_in_grad_cache():
    arguments, tensors = sized_inputs(False, 2, 3, 4, 5)
    scores = all_ops(*arguments)
    for row in scores:
        row.sum().backward(retain_graph=True)
    torch.testing.assert_close(
        [t.grad for t in tensors], list(torch.autograd.grad(scores.sum(), tensors))
    )


@pytest.mark.parametrize("op", ["maxsim", "smooth_maxsim", "kernel_pool", "kernel_counts"])
def test_scores_may_be_edited_in_place(op):
    q, d = leaves((3, 4, 8), (3, 5, 8))
    call = lambda: getattr(lateops, op)(q, d, pairwise=True)  # noqa: E731
    assert_same_step(lambda: call().mul_(2).add_(1), lambda: call() * 2 + 1, (q, d))


def test_only_the_gradients_that_are_asked_for(backend):
    """D is past the 128 columns that one Triton program sums."""
    for op in ("signed_maxsim", "kernel_pool"):
        inputs = Inputs(
            Case(op=op, dtype=backend.dtype, queries=1, slots=2, kernels=2, dim=136), backend.device
        )
        everything = torch.autograd.grad(
            getattr(backend, op)(**inputs.arguments()).sum(), list(inputs.leaves.values())
        )
        for leaf, expected in zip(inputs.leaves.values(), everything, strict=True):
            for other in inputs.leaves.values():
                other.requires_grad_(other is leaf)
            (alone,) = torch.autograd.grad(getattr(backend, op)(**inputs.arguments()).sum(), leaf)
            torch.testing.assert_close(alone, expected)


def test_meta_tensors_give_shapes():
    q, d = (
        torch.empty(2, 3, 8, device="meta", requires_grad=True),
        torch.empty(2, 4, 5, 8, device="meta"),
    )
    assert (
        lateops.kernel_counts(q, d).shape == (2, 4, 3, 11)
        and lateops.matches(q, d)[1].dtype == torch.int64
    )
    for backend in ("auto", "cpu"):
        assert (
            torch.autograd.grad(lateops.maxsim(q, d, backend=backend).sum(), q)[0].shape == q.shape
        )


def test_vmap_and_tracing():
    q, d = (t.detach() for t in leaves((4, 2, 3, 8), (5, 6, 8)))
    expected = torch.stack([lateops.maxsim(batch, d) for batch in q])
    torch.testing.assert_close(torch.vmap(lambda batch: lateops.maxsim(batch, d))(q), expected)
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda a, b: lateops.maxsim(a, b))(q[0], d)
    torch.testing.assert_close(graph(q[1], d), expected[1])


def test_higher_derivatives_raise_and_name_the_reference():
    q, d = leaves((2, 3, 4), (2, 5, 4))
    (gradient,) = torch.autograd.grad(lateops.smooth_maxsim(q, d).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match='backend="reference"'):
        gradient.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match='backend="reference"'):
        lateops.maxsim(forward_ad.make_dual(q.detach(), q.detach()), d.detach())
    with pytest.raises(NotImplementedError, match='backend="reference"'):
        torch.func.jvp(lambda x: lateops.maxsim(x, d), (q,), (q,))
    with pytest.raises(NotImplementedError, match='backend="reference"'):
        torch.func.grad(lambda x: lateops.maxsim(x, d).sum())(q)
    torch.testing.assert_close(
        torch.func.grad(lambda x: lateops.reference.smooth_maxsim(x, d).sum())(q), gradient
    )


def test_batched_upstream_gradients():
    q, d = leaves((2, 3, 4), (2, 5, 4))
    jacobians = [
        torch.autograd.functional.jacobian(op, (q, d), vectorize=True)
        for op in (lateops.maxsim, lateops.reference.maxsim)
    ]
    torch.testing.assert_close(*jacobians)


def test_a_training_step_is_checked_once(monkeypatch):
    names, read_side = [], calls.read_side
    monkeypatch.setattr(calls, "read_side", lambda *a: names.append(a[0]) or read_side(*a))
    lateops.maxsim(*leaves((2, 3, 4), (2, 5, 4))).sum().backward()
    assert names == ["q", "d"]


def test_compile_takes_mixed_codecs_and_autocast():
    def score(q, d, bits):
        with torch.autocast(DEVICE, torch.bfloat16):
            cast = lateops.maxsim(q, q)
        return lateops.maxsim(q, d) + lateops.maxsim(q, lateops.Bits(bits)) + cast

    (q,), (d,) = leaves((2, 3, 16)), leaves((2, 5, 16), dtype=torch.float16)
    bits = torch.randint(256, (2, 5, 2), dtype=torch.uint8, device=DEVICE)
    compiled = torch.compile(score, fullgraph=True, backend="aot_eager")
    assert_same_step(lambda: compiled(q, d, bits), lambda: score(q, d, bits), (q, d))


@pytest.mark.parametrize("op", ["maxsim", "smooth_maxsim", "kernel_counts"])
def test_the_reference_has_higher_derivatives(op):
    inputs, mask = leaves((1, 2, 3), (2, 3, 3), dtype=torch.float64), [[1, 0, 1], [0, 0, 0]]
    extra = {} if op == "kernel_counts" else {"empty_score": 0.0}
    function = lambda q, d: getattr(lateops.reference, op)(q, d, None, mask, **extra)  # noqa: E731
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_eight_threads_at_once(two_threads):
    arguments, tensors = sized_inputs(False, 8, 20, 32, 100)

    def step(_):
        scores = all_ops(*arguments)
        return scores, *torch.autograd.grad(scores.sum(), tensors)

    expected = step(0)
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(step, range(24)):
            torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("start", ["fork", "forkserver"])
def test_data_loader_workers(two_threads, start):
    torch.manual_seed(0)
    q, d = torch.randn(4, 32, 64), torch.randn(200, 50, 64)
    expected = lateops.maxsim(q, d)  # which starts the parent's threads before the fork
    loader = torch.utils.data.DataLoader(
        list(q),
        num_workers=2,
        timeout=60,
        collate_fn=partial(lateops.maxsim, d=d),
        multiprocessing_context=start,
    )
    assert torch.equal(torch.cat(list(loader)), expected)


def test_packed_copies_and_moves():
    packed = lateops.pack([torch.ones(2, 3), torch.ones(1, 3)])
    assert copy.deepcopy(packed).offsets.tolist() == [0, 2, 3]
    moved = packed.to("meta", torch.float16)
    assert (
        moved.offsets.is_meta
        and moved.offsets.dtype == torch.int64
        and moved.values.dtype == torch.float16
    )
