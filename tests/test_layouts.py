"""Input as users have it gives the clean input's result."""

import numpy as np
import pytest
import torch

import lateops


@pytest.fixture
def batch(backend):
    torch.manual_seed(0)
    q, d = backend.tokens(torch.randn(2, 5, 8)), backend.tokens(torch.randn(3, 7, 8))
    return q, d, backend.tensor(torch.rand(2, 5) < 0.8), backend.tensor(torch.rand(3, 7) < 0.7)


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.long,
        torch.Tensor.half,
        lambda mask: mask * -0.25,
        lambda mask: mask * 256,
        lambda mask: mask.T.contiguous().T,
        lambda mask: mask.cpu().numpy(),
        torch.Tensor.tolist,
        list,
    ],
    ids=["int64", "float16", "fraction", "256", "transposed", "numpy", "lists", "rows"],
)
def test_masks_of_any_kind(backend, batch, convert):
    q, d, q_mask, d_mask = batch
    assert torch.equal(
        backend.maxsim(q, d, convert(q_mask), convert(d_mask)), backend.maxsim(*batch)
    )


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.mT.contiguous().mT,
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
    ],
    ids=["column-major", "sequence-first", "unaligned", "every-other"],
)
def test_strides_and_alignment(backend, batch, view):
    q, d, *masks = batch
    torch.testing.assert_close(backend.maxsim(view(q), view(d), *masks), backend.maxsim(*batch))


def test_expanded_axes(backend, batch):
    q, d, _, _ = batch
    shared = d.requires_grad_()[None].expand(2, -1, -1, -1)
    scores = backend.maxsim(q, shared), backend.maxsim(q, d)
    torch.testing.assert_close(*scores)
    torch.testing.assert_close(
        *(torch.autograd.grad(s.sum(), d) for s in scores), rtol=1e-2, atol=1e-2
    )


def test_single_items_drop_their_axis(backend, batch):
    q, d, q_mask, d_mask = batch
    scores, close = backend.maxsim(*batch), torch.testing.assert_close
    close(backend.maxsim(q[1], d, q_mask[1], d_mask), scores[1])
    close(backend.maxsim(q, d[2], q_mask, d_mask[2]), scores[:, 2])
    close(backend.maxsim(q[1], d[2], q_mask[1], d_mask[2]), scores[1, 2])
    close(backend.maxsim(q[1], d[2], q_mask[1], d_mask[2], pairwise=True), scores[1, 2])
    close(backend.maxsim(q[1], d, q_mask[1], d_mask, candidates=[2, 0, 2]), scores[1, [2, 0, 2]])
    assert backend.kernel_counts(q[0], d).shape == (3, 5, 11)
    assert backend.matches(q[0], d[0])[1].shape == (5,)


@pytest.mark.parametrize("axis", ["queries", "documents", "q_length", "d_length"])
@pytest.mark.parametrize("op", ["maxsim", "smooth_maxsim", "kernel_pool", "kernel_counts"])
def test_zero_sized_axes(backend, op, axis):
    sizes = {"queries": 2, "documents": 3, "q_length": 4, "d_length": 5, axis: 0}
    q = backend.tokens(torch.ones(sizes["queries"], sizes["q_length"], 8)).requires_grad_()
    d = backend.tokens(torch.ones(sizes["documents"], sizes["d_length"], 8)).requires_grad_()
    result = getattr(backend, op)(q, d)
    added = {"kernel_pool": (11,), "kernel_counts": (sizes["q_length"], 11)}.get(op, ())
    assert result.shape == (sizes["queries"], sizes["documents"], *added)
    empty = {"kernel_pool": 4 * np.log(1e-10), "kernel_counts": 0}.get(op, -1e9)
    torch.testing.assert_close(result, torch.full_like(result, empty if axis == "d_length" else 0))
    assert not any(g.any() for g in torch.autograd.grad(result.sum(), (q, d)))


def test_empty_lists_and_corpora(backend, batch):
    q, d, _, _ = batch
    assert backend.maxsim([], d).shape == (0, 3) and backend.maxsim(q, []).shape == (2, 0)
    assert backend.maxsim(q, d[:0], candidates=[[-1], [-1]]).tolist() == [[-1e9], [-1e9]]
    assert backend.maxsim(q, d, candidates=[[], []]).shape == (2, 0)
    assert backend.maxsim(q, [d[0, :0]]).tolist() == [[-1e9], [-1e9]]


def test_rows_outside_the_offsets_are_not_part_of_any_item(backend, batch):
    q, d, _, _ = batch
    values = d.flatten(0, 1).clone()
    values[:2] = values[9:] = torch.nan
    scores = backend.maxsim(q, lateops.Packed(values.requires_grad_(), [2, 5, 9]))
    torch.testing.assert_close(scores, backend.maxsim(q, [values[2:5], values[5:9]]))
    scores.sum().backward()
    assert not values.grad[:2].any() and not values.grad[9:].any()


def test_pack_keeps_real_rows_and_gradients(backend, batch):
    q, d, q_mask, d_mask = batch
    packed = lateops.pack(d.requires_grad_(), d_mask)
    assert len(packed) == 3 and packed.max_length == d_mask.sum(1).max()
    scores = backend.maxsim(q, packed, q_mask), backend.maxsim(*batch)
    torch.testing.assert_close(*scores)
    torch.testing.assert_close(*(torch.autograd.grad(s.sum(), d) for s in scores))


def test_q_and_d_promote_and_weights_do_not(backend, batch):
    q, d, _, _ = batch
    weight = backend.tensor(torch.ones(2, 5, dtype=torch.float64)).requires_grad_()
    scores = backend.maxsim(q, d, q_weight=weight)
    assert (
        scores.dtype == torch.float32
        and torch.autograd.grad(scores.sum(), weight)[0].dtype == torch.float64
    )
    if torch.float32 in backend.dtypes:
        low, high = q.bfloat16(), d.half()
        assert torch.equal(backend.maxsim(low, high), backend.maxsim(low.float(), high.float()))


def test_numpy_arrays_as_they_come(tmp_path):
    rng = np.random.default_rng(0)
    q, d = rng.standard_normal((2, 5, 8), np.float32), rng.standard_normal((3, 7, 8), np.float32)
    expected = lateops.maxsim(torch.tensor(q), torch.tensor(d))
    np.save(tmp_path / "d.npy", d)
    mapped = np.load(tmp_path / "d.npy", mmap_mode="r")
    for documents in (
        d,
        list(d),
        mapped,
        list(mapped),
        d[:, ::-1],
        np.asfortranarray(d),
        d.astype(">f4"),
    ):
        assert torch.equal(lateops.maxsim(q, documents), expected)
    assert torch.equal(lateops.maxsim(q, d.astype(np.float64)), expected)
    assert lateops.maxsim(q.astype(np.float64), d.astype(np.float64)).dtype == torch.float64


def test_lists_of_mixed_strided_and_nested_items():
    torch.manual_seed(0)
    q, items = torch.randn(2, 5, 8), [torch.randn(n, 8) for n in (3, 0, 6)]
    expected = lateops.maxsim(q, lateops.pack(items))
    assert torch.equal(lateops.maxsim(q, [item.T.contiguous().T for item in items]), expected)
    assert torch.equal(lateops.maxsim(q, (items[0].numpy(), items[1].half(), items[2])), expected)
    padded = torch.nn.utils.rnn.pad_sequence(items, batch_first=True)
    narrowed = torch.nested.narrow(padded, 1, 0, torch.tensor([3, 0, 6]), layout=torch.jagged)
    assert torch.equal(lateops.maxsim(q, narrowed), expected)


def as_column(tokens):
    """As a data frame holds nested lists: arrays of objects, down to the rows."""
    if tokens.ndim == 1:
        return tokens.numpy()
    column = np.empty(len(tokens), object)
    for n, item in enumerate(tokens):
        column[n] = as_column(item)
    return column


@pytest.mark.parametrize("nest", [torch.Tensor.tolist, list, as_column])
def test_nested_lists_of_any_depth(nest):
    torch.manual_seed(0)
    q, d, mask = torch.randn(2, 5, 8), torch.randn(4, 7, 8), torch.rand(4, 7) < 0.7
    groups, close = d.view(2, 2, 7, 8), torch.testing.assert_close
    for sides in ((q, d, None, mask), (q[0], d), (q, d[0], None, mask[0]), (q, groups)):
        expected = lateops.maxsim(*sides)
        close(lateops.maxsim(nest(sides[0]), nest(sides[1]), *sides[2:]), expected)
    expected = lateops.topk(q[0], d, 3, None, mask)
    close(lateops.topk(nest(q[0]), nest(d), 3, None, nest(mask)), expected)
    close(lateops.Corpus(nest(d), nest(mask)).topk(nest(q[0]), 3), expected)
    close(lateops.topk(q[0], lateops.pack(nest(d), nest(mask)), 3), expected)
    close(lateops.pack(nest(d)).values, d.flatten(0, 1))


@pytest.mark.parametrize("nothing", [[], np.array([])], ids=["list", "array"])
def test_an_empty_item_needs_no_shape(nothing):
    q, d = torch.ones(1, 2), [nothing, [[1.0, 2.0]]]
    for scores in (lateops.maxsim(q, d), lateops.maxsim(q, d, None, [nothing, [1]])):
        torch.testing.assert_close(scores, torch.tensor([-1e9, 3.0]))
    assert lateops.Corpus(d).topk(q, 2).ids.tolist() == [1, 0]


def test_numbers_from_numpy_ranges_and_lazy_negations():
    q, d = torch.ones(1, 1), torch.tensor([[1.0], [2.0]])
    for longest in (np.int64(1), torch.tensor(1)):
        packed = lateops.Packed(d, [0, 1, 2], longest)
        assert lateops.maxsim(q, packed, candidates=range(2)).tolist() == [1, 2]
    assert lateops.maxsim(q, d, q_weight=torch.tensor([3j]).conj().imag) == -6
