"""Splits relevant pairs into halves that share no query and no document, for `geometry.cars`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_HASHES, _BITS = 8, 20


def number_rows(rows: Tensor) -> Tensor:
    """For centred `[n, p]`, numbers `[n]` from 0 that are the same for copies of one row.

    An encoder rounds one text differently in different batches, so copies are only nearly equal.
    Sorting by a hash of signs brings them side by side, where their distance is checked.
    """
    n, p = rows.shape
    # Well under the distance between different rows, which is small when p is.
    tolerance = min(0.02, 0.1 * n ** (-1 / p)) * rows.norm(dim=1).median()
    generator = torch.Generator().manual_seed(0)
    numbers = torch.arange(n, device="cpu")
    for directions in torch.randn(_HASHES, p, _BITS, generator=generator, device="cpu"):
        heights = (rows @ directions.to(rows)).cpu()
        hashes = ((heights > 0) * 2 ** torch.arange(_BITS, device="cpu")).sum(1)
        order = heights[:, 0].argsort()
        order = order[hashes[order].argsort(stable=True)]
        is_apart = rows[order].diff(dim=0).norm(dim=1).cpu() > tolerance
        runs = pad(is_apart.cumsum(0), (1, 0))
        lowest = torch.full_like(numbers, n).scatter_reduce_(0, runs, numbers[order], "amin")
        numbers[order] = lowest[runs]
    return numbers.unique(return_inverse=True)[1]


def halves(
    queries: Tensor, documents: Tensor, splits: int, generator: torch.Generator | None
) -> Tensor:
    """From each pair's two numbers, Booleans `[2, splits, n]`: which pairs each half holds.

    The side with fewer distinct numbers is halved at random. Each item of the other side follows
    one of its pairs, and its pairs that fell in the other half sit that split out. So this works
    even where shared documents link all the queries.
    """
    leading, following = sorted((queries, documents), key=lambda numbers: int(numbers.max()))
    n, groups = len(leading), int(leading.max()) + 1
    if groups < 4:
        raise ValueError(
            f"cars needs at least 4 pairs, in as many groups, got {groups}; "
            "pairs with the same query or the same document are one group"
        )
    device = "cpu" if generator is None else generator.device

    def shuffles(count: int) -> Tensor:
        return torch.rand(splits, count, generator=generator, device=device).argsort(1).cpu()

    is_first = (shuffles(groups) < groups // 2)[:, leading]
    # Random priorities, with the half in their lowest bit.
    votes, owners = 2 * shuffles(n) + is_first, following.expand(splits, n)
    winners = torch.zeros_like(votes).scatter_reduce_(1, owners, votes, "amax").gather(1, owners)
    follows_first = winners % 2 == 1
    members = torch.stack([is_first & follows_first, ~is_first & ~follows_first])
    usable = members.any(2).all(0)
    if not usable.any():
        raise ValueError("no split left pairs in both halves; pass more pairs, or more splits")
    return members[:, usable]
