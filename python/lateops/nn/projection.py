"""Low-rank projections of queries and documents."""

import torch
from torch import Tensor, nn

from lateops.packed import Packed


class Projection(nn.Module):
    """Maps `[..., dim]` or `Packed` rows to `rank` columns, after subtracting each side's centre.

    With `shared` both sides have one matrix P, and their product is q^T P^T P d. Two matrices can
    give any form of that rank. The centres are zero unless `lateops.geometry` fitted them.

    Args:
        dim: The size of the rows that go in.
        rank: The size of the rows that come out, at most `dim`.
        shared: Whether queries and documents have one matrix, or one each.

    Example:
        >>> import torch, lateops
        >>> q, d = lateops.nn.Projection(64, 16)(torch.randn(4, 32, 64), torch.randn(6, 90, 64))
        >>> q.shape, d.shape
        (torch.Size([4, 32, 16]), torch.Size([6, 90, 16]))
    """

    query_centre: Tensor
    document_centre: Tensor

    def __init__(self, dim: int, rank: int, shared: bool = True) -> None:
        super().__init__()
        if not 1 <= rank <= dim:
            raise ValueError(f"rank must be from 1 to dim = {dim}, got {rank}")
        self.shared = shared
        # Dual matrices start equal, so that they start by keeping the encoder's similarities.
        start = nn.init.orthogonal_(torch.empty(rank, dim))
        self.weight = nn.Parameter(start.repeat(1 if shared else 2, 1, 1))
        self.query_centre, self.document_centre = (nn.Buffer(torch.zeros(dim)) for _ in range(2))

    def queries[Rows: (Tensor, Packed)](self, q: Rows) -> Rows:
        """Projects query rows `q`, `[..., dim]` or `Packed`, to `[..., rank]`.

        Example:
            >>> import torch, lateops
            >>> lateops.nn.Projection(64, 16).queries(torch.randn(32, 64)).shape
            torch.Size([32, 16])
        """
        return _project(q, self.query_centre, self.weight[0])

    def documents[Rows: (Tensor, Packed)](self, d: Rows) -> Rows:
        """Projects document rows `d`, `[..., dim]` or `Packed`, to `[..., rank]`.

        Example:
            >>> import torch, lateops
            >>> d = lateops.pack([torch.randn(5, 64), torch.randn(9, 64)])
            >>> lateops.nn.Projection(64, 16).documents(d).values.shape
            torch.Size([14, 16])
        """
        return _project(d, self.document_centre, self.weight[-1])

    def forward[Rows: (Tensor, Packed)](self, q: Rows, d: Rows) -> tuple[Rows, Rows]:
        """Projects both sides, and gives `queries(q)` and `documents(d)`.

        Example:
            >>> import torch, lateops
            >>> q, d = torch.randn(4, 8, 50), torch.randn(4, 30, 50)
            >>> lateops.maxsim(*lateops.nn.Projection(50, 16)(q, d)).shape
            torch.Size([4, 4])
        """
        return self.queries(q), self.documents(d)

    def extra_repr(self) -> str:
        return f"dim={self.weight.shape[2]}, rank={self.weight.shape[1]}, shared={self.shared}"


def _project[Rows: (Tensor, Packed)](rows: Rows, centre: Tensor, weight: Tensor) -> Rows:
    if isinstance(rows, Packed):
        return Packed(_project(rows.values, centre, weight), rows.offsets, rows.max_length)
    return nn.functional.linear(rows - centre, weight)
