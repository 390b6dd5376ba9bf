"""Every argument of every public function, in each kind of wrapper, is read rightly or refused."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves

import lateops
from lateops import Bits, Packed, distributed, sparse


class Tagged(torch.Tensor):
    pass


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def lazily_negated(tensor):
    return tensor if tensor.dtype in (torch.bool, torch.uint8) else torch._neg_view(-tensor)


def freed(tensor):
    """A view with an offset, whose address is then not even null."""
    view = torch.stack([tensor.detach()] * 2)[1]
    view.untyped_storage().resize_(0)
    return view


def escaped(tensor):
    kept = []
    torch.vmap(lambda row: kept.append(row) or row)(tensor.detach()[None])
    return kept[0]


READ = {
    "on its way from other ranks": lambda t: AsyncCollectiveTensor(t.detach()),
    "subclass": lambda t: t.as_subclass(Tagged),
    "parameter": lambda t: torch.nn.Parameter(t.detach(), t.is_floating_point()),
    "lazily negated": lazily_negated,
}
REFUSED = {
    "distributed": lambda t: DTensor.from_local(t, init_device_mesh("cpu", (1,))),
    "two tensors": lambda t: TwoTensor(t.detach(), t.detach().clone()),
    "freed": freed,
    "escaped from vmap": escaped,
}


def arguments():
    torch.manual_seed(0)
    return {
        "q": torch.randn(2, 3, 8),
        "d": torch.randn(4, 5, 8),
        "item": torch.randn(2, 8),
        "item_mask": torch.tensor([0, 1]),
        "rows": torch.randn(6, 8),
        "offsets": torch.tensor([0, 2, 6]),
        "bits": torch.randint(256, (4, 5, 1), dtype=torch.uint8),
        "q_mask": torch.tensor([[1, 0, 1], [0, 1, 1]], dtype=torch.bool),
        "d_mask": torch.rand(4, 5) < 0.6,
        "q_sign": torch.randn(2, 3),
        "d_sign": torch.randn(4, 5),
        "candidates": torch.tensor([[3, 0], [1, 2]]),
        "ids": torch.tensor([40, 30, 20, 10]),
        "some": torch.tensor([1, 3]),
        "mu": torch.tensor([0.3, -0.2]),
        "sigma": torch.tensor([0.4, 0.5]),
    }


def sides(a):
    return a("q"), a("d"), a("q_mask"), a("d_mask")


def signs(a):
    return {"q_sign": a("q_sign"), "d_sign": a("d_sign")}


def kernels(a):
    return {"mu": a("mu"), "sigma": a("sigma")}


def corpus(a):
    return lateops.Corpus(a("d"), a("d_mask"), d_sign=a("d_sign"))


def updated(a):
    changed = lateops.Corpus(arguments()["d"])
    changed.add(a("d"), a("d_mask"), ids=a("ids"))
    changed.remove(a("some"))
    return changed.topk(arguments()["q"], 6)


ROW = torch.ones(1, 8)
CALLS = {
    "maxsim": lambda a: lateops.maxsim(*sides(a), q_weight=a("q_sign"), candidates=a("candidates")),
    "signed_maxsim": lambda a: lateops.signed_maxsim(*sides(a), **signs(a)),
    "smooth_maxsim": lambda a: lateops.smooth_maxsim(*sides(a)),
    "token_scores": lambda a: lateops.token_scores(*sides(a), **signs(a)),
    "xtr_maxsim": lambda a: lateops.xtr_maxsim(*sides(a), top_k=3),
    "matches": lambda a: lateops.matches(*sides(a)),
    "kernel_counts": lambda a: lateops.kernel_counts(*sides(a), **kernels(a)),
    "kernel_pool": lambda a: lateops.kernel_pool(*sides(a), **kernels(a), q_weight=a("q_sign")),
    "reference": lambda a: lateops.reference.signed_maxsim(*sides(a), **signs(a)),
    "a list": lambda a: lateops.maxsim(a("q"), [ROW, a("item")], None, [[1], a("item_mask")]),
    "a list of queries": lambda a: lateops.maxsim([ROW, a("item")], a("d")),
    "Packed": lambda a: lateops.maxsim(a("q"), Packed(a("rows"), a("offsets"), 4)),
    "Packed, measured": lambda a: lateops.maxsim(a("q"), Packed(a("rows"), a("offsets"))),
    "Bits": lambda a: lateops.maxsim(a("q"), Bits(a("bits"))),
    "pack": lambda a: lateops.pack(a("d"), a("d_mask")),
    "pack a list": lambda a: lateops.pack([ROW, a("item")]),
    "topk": lambda a: lateops.topk(
        *sides(a)[:2], 2, *sides(a)[2:], **signs(a), candidates=a("candidates")
    ),
    "Corpus.topk": lambda a: corpus(a).topk(
        a("q"), 2, a("q_mask"), q_sign=a("q_sign"), candidates=a("candidates")
    ),
    "Corpus.search": lambda a: corpus(a).search(a("q"), 2, q_sign=a("q_sign"), include=a("some")),
    "Corpus.add": updated,
    "distributed.maxsim": lambda a: distributed.maxsim(*sides(a), **signs(a)),
    "distributed.topk": lambda a: distributed.topk(a("q"), a("d"), 2, a("q_mask"), a("d_mask")),
    "sparse": lambda a: sparse.encode_queries(a("rows")),
    "KernelPooling": lambda a: lateops.nn.KernelPooling(**kernels(a))(*sides(a)),
}


def numbers(result):
    return [
        torch.as_tensor(leaf).detach().as_subclass(torch.Tensor) for leaf in tree_leaves(result)
    ]


@pytest.mark.parametrize("kind", [*READ, *REFUSED])
@pytest.mark.parametrize("name", CALLS)
def test_each_argument(name, kind):
    call, given, used = CALLS[name], arguments(), set()
    expected = numbers(call(lambda key: used.add(key) or given[key]))
    for key in sorted(used):
        for trains in (False, True):
            changed = given | {"q": given["q"].clone().requires_grad_(trains)}
            changed[key] = (READ | REFUSED)[kind](changed[key])
            refusal = pytest.raises((TypeError, ValueError), match=r"unwrap|freed|no storage")
            with refusal if kind in REFUSED else contextlib.nullcontext():
                torch.testing.assert_close(numbers(call(changed.get)), expected, msg=key)


def test_a_gathered_mask_and_gradients_through_a_wrapper(backend):
    q = backend.tokens([[1.0, 0]])
    d = backend.tokens([[1.0, 0], [0.5, 0]]).requires_grad_()
    mask = AsyncCollectiveTensor(backend.tensor([False, True]))
    with torch.no_grad():
        assert backend.maxsim(q, d, None, mask) == 0.5
    wrapped = AsyncCollectiveTensor(d.detach()).requires_grad_()
    backend.maxsim(q, wrapped, None, mask).backward(AsyncCollectiveTensor(backend.tensor(2.0)))
    assert wrapped.grad.tolist() == [[0, 0], [2, 0]]


def test_autograds_lazy_zeros():
    q = torch.ones(2, 3, 8)
    assert not lateops.maxsim(q, torch._efficientzerotensor(4, 5, 8)).any()
    assert not lateops.maxsim(q, q, q_weight=torch._efficientzerotensor(2, 3)).any()
