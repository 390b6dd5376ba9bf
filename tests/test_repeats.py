"""A call with the shapes of earlier ones skips their checks, and must still be read rightly."""

from unittest import mock

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing import assert_close

import lateops
from lateops import ops
from lateops._core import door
from lateops._input import lists

BACKENDS = ("cpu-portable", "cpu-neon", "cuda")


def fresh(dtype=torch.float32, device="cpu"):
    q, d = (torch.randn(*shape, 8).to(device, dtype) for shape in ((2, 3), (2, 5)))
    return q, d, q[..., 0] > -1, d[..., 0] > -1


def warmed(**options):
    torch.manual_seed(0)
    for _ in range(2):
        lateops.maxsim(*fresh(), **options)
    return fresh()


@pytest.mark.parametrize("options", [{}, {"pairwise": True, "normalize": True}], ids=str)
def test_other_tensors_of_the_same_shapes(backend, options):
    torch.manual_seed(0)
    for call in range(4):
        arguments = fresh(backend.dtype, backend.device)
        expected = lateops.reference.maxsim(*arguments, **options)
        with mock.patch.object(ops, "describe", wraps=ops.describe) as describe:
            assert_close(backend.maxsim(*arguments, **options), expected)
        assert describe.called == (call < 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda q, d, q_mask, d_mask: (torch._neg_view(q), d, q_mask, d_mask),
        lambda q, d, q_mask, d_mask: (q, d.mT.contiguous().mT, q_mask, d_mask),
        lambda q, d, q_mask, d_mask: (q, d.half(), q_mask, d_mask),
        lambda q, d, q_mask, d_mask: (q, d, q_mask.float(), d_mask),
        lambda q, d, q_mask, d_mask: (q, d, None, AsyncCollectiveTensor(d_mask)),
        lambda q, d, q_mask, d_mask: (q[0], d[0], q_mask[0], None),
    ],
)
def test_any_other_difference_is_seen(change):
    warmed()
    for _ in range(3):
        arguments = change(*fresh())
        assert_close(lateops.maxsim(*arguments), lateops.reference.maxsim(*arguments))


def test_tensors_at_low_addresses_keep_the_quick_paths(monkeypatch):
    for module in (door, lists):
        monkeypatch.setattr(module, "SURELY_ALLOCATED", 1 << 64)
    q, d, *masks = warmed()
    expected = lateops.reference.maxsim(q, d, *masks)
    with mock.patch.object(ops, "describe", side_effect=AssertionError):
        assert_close(lateops.maxsim(q, d, *masks), expected)
    with mock.patch.object(lists, "_admitted", side_effect=AssertionError):
        assert_close(lateops.maxsim(q, [*d, d[0, :0]])[:, :2], lateops.maxsim(q, d))
    second = d[1]
    d.untyped_storage().resize_(0)
    for freed in ((q, d, *masks), (q, [q[0], second])):
        with pytest.raises(ValueError, match="freed"):
            lateops.maxsim(*freed)


def test_gradients_autocast_options_and_freed_storage():
    q, d, *masks = warmed()
    with torch.autocast("cpu"):
        cast = lateops.maxsim(q, d, *masks)
    assert torch.equal(cast, lateops.maxsim(q.bfloat16(), d.bfloat16(), *masks))
    assert lateops.maxsim(q, d, masks[0], masks[1] & False, empty_score=7).eq(7).all()
    assert lateops.maxsim(q.clone().requires_grad_(), d, *masks).requires_grad
    d.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        lateops.maxsim(q, d, *masks)
