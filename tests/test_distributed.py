"""Two real gloo processes on loopback give what one process gives."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import lateops
from lateops import distributed
from lateops._core.collectives import carrier


def shards(counts, lengths):
    """Every rank's queries, documents, masks and signs, as every rank can make them."""
    torch.manual_seed(0)
    made = []
    for count, length in zip(counts, lengths, strict=True):
        q, d, signs = (
            torch.randn(shape, requires_grad=True)
            for shape in ((2, 4, 8), (count, length, 8), (count, length))
        )
        made.append((q, d, torch.rand(count, length) < 0.8, signs))
    return made


def everything(made):
    documents = [rows[real] for _, d, mask, _ in made for rows, real in zip(d, mask, strict=True)]
    return documents, torch.cat([signs[mask] for _, _, mask, signs in made])


def check_search(rank, counts):
    made = shards(counts, (5, 9))
    q, (_, d, mask, _) = made[0][0], made[rank]
    for k in (3, 100):
        expected = lateops.topk(q, everything(made)[0], k)
        assert_close(distributed.topk(q, d, k, None, mask), expected)
        assert_close(distributed.topk(q, lateops.Corpus(d, mask), k), expected)
    assert_close(distributed.topk(q[1], d, 100, None, mask).ids, expected.ids[1])


def check_training(rank, counts):
    made = shards(counts, (5, 9))
    q, d, mask, signs = made[rank]
    documents, all_signs = everything(made)
    whole = [
        lateops.signed_maxsim(each[0], documents, q_sign=each[0][..., 0], d_sign=all_signs)
        for each in made
    ]
    scores, first = distributed.maxsim(q, d, None, mask, q_sign=q[..., 0], d_sign=signs)
    assert first == sum(counts[:rank])
    assert_close(scores, whole[rank])
    expected = torch.autograd.grad(
        sum(s.tanh().sum() for s in whole), (q, d, signs), materialize_grads=True
    )
    assert_close(torch.autograd.grad(scores.tanh().sum(), (q, d, signs)), expected)


def check_a_rank_with_an_empty_list(rank):
    made = shards((3, 0), (5, 5))
    q, d = made[rank][0], made[0][1]
    distributed.maxsim(q, [] if rank else d)[0].sum().backward()
    if rank == 0:
        assert_close(
            d.grad,
            torch.autograd.grad(sum(lateops.maxsim(each[0], d).sum() for each in made), d)[0],
        )


def check_mixed_dtypes(rank):
    made = shards((3, 2), (5, 7))
    for dtypes in ((torch.float16, torch.bfloat16), (torch.int8, torch.float16)):
        q = made[rank][0]
        given = [(9 * d).detach().to(dtype) for (_, d, *_), dtype in zip(made, dtypes, strict=True)]
        own = given[rank].requires_grad_(given[rank].is_floating_point())
        exact = [d.detach().float().requires_grad_() for d in given]
        whole = [lateops.maxsim(each[0], [*exact[0], *exact[1]]) for each in made]
        scores, _ = distributed.maxsim(q, own)
        assert_close(scores, whole[rank])
        scores.sum().backward()
        if own.requires_grad:
            # Each rank's share may be rounded to 16 bits, and so is their sum.
            shares = [torch.autograd.grad(each.sum(), exact[rank])[0] for each in whole]
            bound = torch.finfo(own.dtype).eps * sum(share.abs() for share in shares)
            assert ((own.grad - sum(shares)).abs() <= bound).all()


def check_bits(rank):
    torch.manual_seed(0)
    q, packed = torch.randn(2, 4, 16), torch.randint(256, (2, 3, 5, 2), dtype=torch.uint8)
    expected = lateops.maxsim(q, lateops.Bits(packed.flatten(0, 1)))
    assert_close(distributed.maxsim(q, lateops.Bits(packed[rank]))[0], expected)
    assert_close(distributed.topk(q, lateops.Bits(packed[rank]), 2).values, expected.topk(2).values)


def check_ranks_with_nothing(rank):
    q, d = (t.detach().bfloat16() for t in shards((3,), (5,))[0][:2])
    expected = lateops.maxsim(q, d)
    assert torch.equal(distributed.maxsim(q, torch.empty(0, 9, 8) if rank else d)[0], expected)
    scores, first = distributed.maxsim(*(([], []) if rank else (q, d.requires_grad_())))
    assert first == 3 * rank and torch.equal(scores, expected[:0] if rank else expected)
    scores.sum().backward()
    assert rank or d.grad.any()
    assert distributed.maxsim(q, [])[0].shape == (2, 0)


def check_that_all_ranks_raise(rank):
    q, d = torch.ones(1, 2, 8), torch.ones(1, 2, 8)
    with pytest.raises(ValueError, match=r"one D, got \[4, 8\]"):
        distributed.maxsim(*((q[..., :4], d[..., :4]) if rank else (q, d)))
    with pytest.raises(ValueError, match="d_mask must have shape"):
        distributed.maxsim(q, d, None, torch.ones(1, 2 + rank))
    with pytest.raises(ValueError, match="d has D = 4"):
        distributed.topk(q, d[..., :4] if rank else d, 1)
    with pytest.raises(ValueError, match="all ranks pass signs"):
        distributed.maxsim(q, d, **({"q_sign": q[..., 0], "d_sign": d[..., 0]} if rank else {}))


def check_own_ids(rank):
    made = shards((3, 2), (5, 7))
    q, documents = made[0][0], [*made[0][1], *made[1][1]]
    order = lateops.topk(q, documents, 4).ids.numpy()
    for ids in (np.array([50, 7, 31, 2, 99]), np.array(["a", "bb", "c", "dddd", "e"])):
        shard = lateops.Corpus(made[rank][1], ids=np.split(ids, [3])[rank].tolist())
        assert distributed.topk(q, shard, 4).ids.tolist() == ids[order].tolist()
    with pytest.raises(ValueError, match="all integers, all strings, or all left out"):
        distributed.topk(q, lateops.Corpus(made[rank][1], ids=[8, 9] if rank else None), 4)

    numbered = lateops.Corpus(made[rank][1])
    numbered.remove([0])
    assert sorted(distributed.topk(q[0], numbered, 5).ids.tolist()) == [1, 2, 4]


def check_approximate_shards(rank):
    torch.manual_seed(0)
    d = torch.nn.functional.normalize(torch.randn(400, 20, 32), dim=-1)
    shard = lateops.Corpus(d.chunk(2)[rank], precision="4bit")
    assert distributed.topk(d[[3, 250, 399]], shard, 1).ids.tolist() == [[3], [250], [399]]


@pytest.mark.parametrize(
    "config, device, expected",
    [
        ("cuda:nccl", "cpu", "cuda"),
        ("cuda:nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo", "cuda:1", "cpu"),
    ],
)
def test_tensors_travel_on_a_device_that_the_group_has(monkeypatch, config, device, expected):
    monkeypatch.setattr(dist, "get_backend_config", lambda _: config)
    assert carrier(torch.device(device), None) == torch.device(expected)


def check_ddp(rank):
    torch.manual_seed(0)
    model, (q, d) = (
        lateops.nn.KNRM(lateops.nn.KernelPooling(learnable=True)),
        torch.randn(2, 2, 3, 4, 8),
    )
    expected = torch.autograd.grad(
        sum(model(q[n], d[n]).sum() for n in range(2)) / 2, list(model.parameters())
    )
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    wrapped(q[rank], d[rank]).sum().backward()
    assert_close([p.grad for p in model.parameters()], list(expected))


def test_two_processes(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, str(tmp_path / "store")]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [process.wait(120) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


if __name__ == "__main__":
    own_rank = int(sys.argv[2])
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=own_rank, world_size=2)
    for sizes in ((30, 20), (0, 6), (4, 0)):
        check_search(own_rank, sizes)
        check_training(own_rank, sizes)
    check_a_rank_with_an_empty_list(own_rank)
    check_mixed_dtypes(own_rank)
    check_bits(own_rank)
    check_ranks_with_nothing(own_rank)
    check_that_all_ranks_raise(own_rank)
    check_ddp(own_rank)
    check_own_ids(own_rank)
    check_approximate_shards(own_rank)
    # DDP's reducer holds the group. Left until Python ends, its threads can abort the process.
    gc.collect()
    dist.destroy_process_group()
