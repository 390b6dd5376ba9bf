"""Two real gloo processes on loopback give what one process gives."""

import os
import subprocess
import sys

import torch
import torch.distributed as dist
from torch.testing import assert_close

import lateops
from lateops import distributed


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
    check_ddp(own_rank)
    dist.destroy_process_group()
