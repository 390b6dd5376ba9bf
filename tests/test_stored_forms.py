"""Embeddings as people keep them: other dtypes, bits, memory maps and Python numbers."""

import numpy as np
import pytest
import torch
from support.cases import STORED, Case
from support.oracle import check

import lateops
from lateops import Bits, Packed
from lateops._core import passes


@pytest.mark.parametrize("stored", STORED, ids=str)
def test_each_codec_on_either_side(backend, stored):
    if backend.name == "cuda" and stored in (torch.float32, torch.bfloat16, torch.float64):
        pytest.skip("with float16 that needs a float32 product")
    other = torch.float16
    check(backend, Case(op="signed_maxsim", q_dtype=other, d_dtype=stored, queries=2, slots=2))
    if not backend.simulated:
        check(backend, Case(op="kernel_pool", q_dtype=stored, d_dtype=other, d_form="list"))
        check(backend, Case(op="smooth_maxsim", q_dtype=other, d_dtype=stored, d_form="strided"))


@pytest.mark.parametrize("dim", [8, 40, 128, 264])
def test_integers_and_bits_are_exact(backend, dim):
    if backend.name == "cuda":
        pytest.skip("it has no integer products")
    torch.manual_seed(0)
    codes = torch.randint(-128, 128, (2, 11, dim), dtype=torch.int8)
    codes[0, 0] = -128
    packed = torch.from_numpy(np.packbits(codes.numpy() > 0, axis=-1))
    forms = [(backend.tensor(codes), codes), (Bits(backend.tensor(packed)), (codes > 0) * 2 - 1)]
    for q, q_values in forms:
        for d, d_values in forms:
            expected = torch.einsum("nid,cjd->ncij", q_values.long(), d_values.long())
            assert torch.equal(backend.matches(q, d)[0].cpu().long(), expected.amax(-1))


def test_sentence_transformers_binary_embeddings():
    quantize = pytest.importorskip("sentence_transformers", "6.0").util.quantize_embeddings
    rows = np.random.default_rng(0).standard_normal((6, 32), np.float32)
    for precision in ("binary", "ubinary"):
        found = lateops.maxsim(rows, Bits(quantize(rows, precision)))
        assert found == lateops.maxsim(rows, np.sign(rows))


def test_float8_gets_no_gradient_and_the_other_side_does():
    q, d = torch.ones(2, 4, requires_grad=True), torch.ones(3, 4).to(torch.float8_e4m3fn)
    lateops.maxsim(q, d.requires_grad_()).backward()
    assert d.grad is None and q.grad.eq(1).all()


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64], ids=str)
def test_python_numbers_ignore_the_default_dtype(default):
    def results():
        q, d = [[1.0, 0.003]], [[0.999, 1], [1, 0]]
        return (
            lateops.kernel_counts(q, d, mu=[0.999], sigma=[0.001]),
            lateops.signed_maxsim(q, [d, []], [1e-60], q_sign=[0.999], d_sign=[[0.999, 1], []]),
            lateops.maxsim(q, Packed(d, [0, 2]), q_weight=[0.999], reduce="mean"),
            lateops.nn.KernelPooling([0.999], [0.001]).mu,
        )

    expected = results()
    torch.set_default_dtype(default)
    try:
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_lists_ignore_the_default_device():
    q = torch.ones(2, 4)
    with torch.device("meta"):
        assert lateops.maxsim(q, [q, q], [1, 0], [[1, 1], [0, 0]]).tolist() == [4, -1e9]


@pytest.mark.parametrize("edited", ["candidates", "d", "d_mask", "d_sign", "q_sign"])
def test_an_array_edited_before_backward_gives_the_forwards_gradients(backend, edited):
    if backend.device != "cpu":
        pytest.skip("arrays are copied to the device")
    random, dtype = np.random.default_rng(0), "float16" if backend.name == "cuda" else "float32"
    q = backend.tokens(random.standard_normal((2, 3, 8))).requires_grad_()
    arrays = {
        "candidates": np.array([[0, 1], [2, 3]]),
        "d": random.standard_normal((9, 4, 8)).astype(dtype),
        "d_mask": random.random((9, 4)) < 0.7,
        "d_sign": random.standard_normal((9, 4), np.float32),
        "q_sign": random.standard_normal((2, 3), np.float32),
    }
    expected = torch.autograd.grad(backend.signed_maxsim(q, **arrays).sum(), q)[0]
    total = backend.signed_maxsim(q, **arrays).sum()
    arrays[edited][...] = 0
    assert torch.equal(torch.autograd.grad(total, q)[0], expected)


class Watched(list):
    def __getitem__(self, index):
        self.read.add(index)
        return super().__getitem__(index)

    def __iter__(self):
        return map(self.__getitem__, range(len(self)))


def test_candidates_pick_from_a_list_without_walking_it():
    torch.manual_seed(0)
    q, d = torch.randn(2, 3, 8), torch.randn(100, 4, 8)
    items, masks, ids = Watched(d), Watched(d[..., 0] > -1), [[70, -1], [5, 70]]
    items.read, masks.read = set(), set()
    found = lateops.maxsim(q, items, None, masks, candidates=ids)
    assert torch.equal(found, lateops.maxsim(q, d, None, d[..., 0] > -1, candidates=ids))
    assert items.read == masks.read == {0, 5, 70}
    assert lateops.topk(q, items, 1, candidates=[[70], [5]]).ids.tolist() == [[70], [5]]


@pytest.mark.parametrize("packed", [False, True])
def test_a_few_candidates_with_masks_and_signs_that_need_converting(backend, packed):
    torch.manual_seed(0)
    q, d = backend.tokens(torch.randn(2, 3, 8)), backend.tokens(torch.randn(90, 4, 8))
    mask, sign = backend.tensor(torch.rand(90, 4) < 0.7), backend.tensor(torch.randn(90, 4))
    if packed:
        d, mask, sign = lateops.pack(d), mask.flatten(), sign.flatten()
    options = {"q_sign": torch.ones_like(q[..., 0]), "candidates": [[89, -1], [5, 0]]}
    found = backend.signed_maxsim(q, d, None, mask.long(), d_sign=sign.double(), **options)
    assert torch.equal(found, backend.signed_maxsim(q, d, None, mask, d_sign=sign, **options))


@pytest.mark.parametrize(
    "pairing", [{}, {"pairwise": True}, {"candidates": [[4, -1, 0]] * 5}], ids=str
)
def test_items_that_no_kernel_reads_in_place_are_taken_in_pieces(monkeypatch, pairing):
    monkeypatch.setattr(passes, "PIECE_ELEMENTS", 100)
    torch.manual_seed(0)
    q, items = torch.randn(5, 3, 8), [torch.randn(8, n).T for n in (3, 6, 0, 2, 5)]
    items[1] = items[1].half()
    expected = lateops.matches(q, lateops.pack(items), **pairing)
    torch.testing.assert_close(lateops.matches(q, items, **pairing), expected)


def test_packed_is_a_sequence():
    items = [torch.randn(n, 4) for n in (2, 0, 3, 1)]
    packed = lateops.pack(items)
    torch.testing.assert_close(
        [list(packed), packed[-2], packed[np.int64(0)]], [items, items[2], items[0]]
    )
    chosen = [
        slice(1, 3),
        slice(None, None, -2),
        slice(9, None),
        [3, 0, -1],
        [True, False, False, True],
    ]
    for index in chosen:
        expected = [items[n] for n in np.arange(4)[index]]
        torch.testing.assert_close(list(packed[index]), expected)
    with pytest.raises(IndexError):
        packed[4]


def test_pack_takes_what_the_ops_take():
    packed = torch.randint(256, (3, 4, 2), dtype=torch.uint8)
    q, mask = torch.randn(2, 5, 16), torch.rand(3, 4) < 0.6
    expected = lateops.maxsim(q, Bits(packed), None, mask)
    for form in (Bits(packed), Bits(list(packed)), list(Bits(packed)), lateops.pack(Bits(packed))):
        assert torch.equal(lateops.maxsim(q, lateops.pack(form, mask)), expected)
