"""Should queries and documents share one projection, or have one each?

A score q^T M d has a positive semidefinite M if they share one, and any M if not. After Sun, Yuan,
Huang and Han, arXiv 2609.32488; docs/projections.md says which parts are our own reading.
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lateops._input.arguments import as_integers, as_tensor, require_shape
from lateops.geometry._halves import halves, number_rows
from lateops.nn.projection import Projection

Choice = Literal["shared", "dual"]


class SharedError(NamedTuple):
    """The shared fit's squared error, in the three parts that it is the sum of.

    Attributes:
        skew: the squared norm of M's skew-symmetric part.
        negative: the sum of squares of the symmetric part's negative eigenvalues.
        truncated: the same for its positive eigenvalues past the rank.
    """

    skew: Tensor
    negative: Tensor
    truncated: Tensor


class Sure(NamedTuple):
    """What `sure` found: `choice` is "dual" if `statistic` exceeds `threshold`, else "shared"."""

    choice: Choice
    statistic: float
    threshold: float


class Cars(NamedTuple):
    """What `cars` found.

    Attributes:
        score: the estimated gain of the dual fit, in squared error.
        choice: "dual" if the score is positive, else "shared".
        shared, dual: both projections, fitted to all the pairs.
    """

    score: float
    choice: Choice
    shared: Projection
    dual: Projection

    @property
    def projection(self) -> Projection:
        """The chosen one of `shared` and `dual`."""
        return self.dual if self.choice == "dual" else self.shared


def _finite(name: str, value: Any) -> Tensor:
    tensor = as_tensor(name, value)
    if not tensor.isfinite().all():
        raise ValueError(f"{name} must be finite, got NaN or Inf")
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _check_rank(rank: int, p: int) -> None:
    if not isinstance(rank, int) or not 1 <= rank <= p:
        raise ValueError(f"rank must be an int from 1 to p = {p}, got {rank!r}")


def _operator(value: Any, rank: int) -> Tensor:
    M = _finite("M", value)
    if M.ndim < 2 or M.shape[-1] != M.shape[-2]:
        raise ValueError(f"M must have shape [..., p, p], got {list(M.shape)}")
    _check_rank(rank, M.shape[-1])
    return M


def _top_eigenpairs(symmetric: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(symmetric)
    return values[..., -rank:], vectors[..., -rank:]


def _shared_factor(M: Tensor, rank: int) -> Tensor:
    """P, `[rank, p]`, with the fit P^T P."""
    values, vectors = _top_eigenpairs((M + M.mT) / 2, rank)
    return (vectors * values.clamp(min=0).sqrt()[..., None, :]).mT


def _dual_factors(M: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """A and B, `[rank, p]`, with the fit A^T B."""
    left, values, right = torch.linalg.svd(M)
    root = values[..., :rank, None].sqrt()
    return left.mT[..., :rank, :] * root, right[..., :rank, :] * root


def fit_shared(M: Any, rank: int) -> Tensor:
    """The nearest positive semidefinite matrix of at most this rank, in the Frobenius norm.

    Args:
        M: `[..., p, p]`.
        rank: from 1 to p.

    Returns:
        The best matrix that one shared projection can give, `[..., p, p]`.

    Example:
        >>> from lateops.geometry import fit_shared
        >>> fit_shared([[1.0, 0.0], [0.0, -4.0]], rank=1).trace().item()
        1.0
    """
    factor = _shared_factor(_operator(M, rank), rank)
    return factor.mT @ factor


def fit_dual(M: Any, rank: int) -> Tensor:
    """The nearest matrix of at most this rank: the truncated SVD.

    Args:
        M: `[..., p, p]`.
        rank: from 1 to p.

    Returns:
        The best matrix that two projections can give, `[..., p, p]`.

    Example:
        >>> from lateops.geometry import fit_dual
        >>> fit_dual([[1.0, 0.0], [0.0, -4.0]], rank=1).trace().item()
        -4.0
    """
    left, right = _dual_factors(_operator(M, rank), rank)
    return left.mT @ right


def shared_error(M: Any, rank: int) -> SharedError:
    """What sharing loses: M's skew part, negative eigenvalues, and positive ones past the rank.

    Args:
        M: `[..., p, p]`.
        rank: from 1 to p.

    Returns:
        Three tensors `[...]`, which add up to the squared distance from M to `fit_shared(M, rank)`.

    Example:
        >>> from lateops.geometry import shared_error
        >>> [part.item() for part in shared_error([[1.0, 1.0], [-1.0, -4.0]], rank=1)]
        [2.0, 16.0, 0.0]
    """
    M = _operator(M, rank)
    values = torch.linalg.eigvalsh((M + M.mT) / 2)
    negative, truncated = values.clamp(max=0), values[..., :-rank].clamp(min=0)
    skew = ((M - M.mT) / 2).square().sum((-2, -1))
    return SharedError(skew, negative.square().sum(-1), truncated.square().sum(-1))


def sure(M: Any, rank: int, *, n: int, sigma: float = 1.0) -> Sure:
    """Chooses between the two by Stein's unbiased risk estimate (SURE), when the noise is known.

    Dual fits have k = rank (2p - rank - 1) / 2 more directions to move in. They are chosen when n
    times M's energy in those exceeds 2 sigma^2 k.

    Args:
        M: one estimated matrix, `[p, p]`.
        rank: from 1 to p.
        n: the number of pairs that M was estimated from.
        sigma: each entry of M has noise sigma / sqrt(n).

    Returns:
        The choice, and the two numbers that were compared.

    Example:
        >>> from lateops.geometry import sure
        >>> [sure([[1.0, 0.1], [-0.1, 0.0]], rank=1, n=n).choice for n in (10, 1000)]
        ['shared', 'dual']
    """
    M = _operator(M, rank)
    if M.ndim != 2 or not n > 0 or not sigma > 0:
        raise ValueError(
            f"expected one matrix and positive n and sigma, got {list(M.shape)}, {n}, {sigma}"
        )
    basis = _top_eigenpairs((M + M.T) / 2, rank)[1]
    skew, null = (M - M.T) / 2, torch.eye(len(M)).to(M) - basis @ basis.T
    statistic = n * (skew - null @ skew @ null).square().sum().item()
    threshold = sigma**2 * rank * (2 * len(M) - rank - 1)
    return Sure("dual" if statistic > threshold else "shared", statistic, threshold)


@torch.no_grad()
def cars(
    q: Any,
    d: Any,
    rank: int,
    *,
    splits: int = 20,
    generator: torch.Generator | None = None,
    groups: Any = None,
    ridge: float = 1e-3,
) -> Cars:
    """Chooses between the two by the Cross-fitted Asymmetry Risk Selector (CARS), and fits both.

    Each split halves the pairs, and asks whether both halves see the same gap between the fits.
    No query and no document is ever in both halves.

    Args:
        q: one vector for each pair's query, `[n, p]`.
        d: one vector for each pair's document, `[n, p]`.
        rank: the width after projection, from 1 to p.
        splits: how many random halvings to average.
        generator: the source of those halvings. By default it is torch's own.
        groups: integers `[n]`. Pairs with the same value stay in one half. This replaces the
            default, which finds repeated queries and documents by comparing rows.
        ridge: what is added to each variance before whitening, relative to their mean.

    Returns:
        The score, the choice, and both fits as `lateops.nn.Projection` layers.

    Example:
        >>> import torch
        >>> from lateops.geometry import cars
        >>> q, d = torch.randn(2, 2000, 16)
        >>> q[:, :2] += 2 * d[:, 2:4]  # they agree, but on different axes
        >>> cars(q, d, rank=2).choice
        'dual'
    """
    q, d = _finite("q", q), _finite("d", d)
    if q.ndim != 2:
        raise ValueError(f"q must have shape [n, p], got {list(q.shape)}")
    require_shape("d", d, q.shape)
    _check_rank(rank, q.shape[1])
    if splits < 1 or not ridge > 0:
        raise ValueError(f"splits and ridge must be positive, got {splits} and {ridge}")
    if len(q) < 4:
        raise ValueError(f"cars needs at least 4 pairs, got {len(q)}")

    centres = q.mean(0), d.mean(0)
    q, d = q - centres[0], d - centres[1]
    whitening = _whitening(torch.cat([q, d]), ridge)
    numbers = _numbers(q, d, groups)
    q, d = q.to(whitening) @ whitening, d.to(whitening) @ whitening

    members = halves(*numbers, splits, generator).to(q.device)
    targets = torch.stack([q[half].T @ d[half] / half.sum() for half in members.flatten(0, 1)])
    one, other = (fit_dual(targets, rank) - fit_shared(targets, rank)).unflatten(0, (2, -1))
    score = (one * other - (one - other).square() / 4).sum((1, 2)).mean().item()

    def projection(*factors: Tensor) -> Projection:
        with torch.device("meta"):  # draws no random numbers
            fitted = Projection(len(whitening), rank, shared=len(factors) == 1)
        state = {"query_centre": centres[0], "document_centre": centres[1]}
        fitted.load_state_dict({"weight": torch.stack(factors) @ whitening, **state}, assign=True)
        return fitted

    M = q.T @ d / len(q)
    shared, dual = projection(_shared_factor(M, rank)), projection(*_dual_factors(M, rank))
    return Cars(score, "dual" if score > 0 else "shared", shared, dual)


def _numbers(q: Tensor, d: Tensor, groups: Any) -> tuple[Tensor, Tensor]:
    """Which query and which document each pair has. A group counts as one of each."""
    if groups is None:
        return number_rows(q), number_rows(d)
    labels = as_integers("groups", groups, None).cpu()
    require_shape("groups", labels, (len(q),))
    numbers = labels.unique(return_inverse=True)[1]
    return numbers, numbers


def _whitening(rows: Tensor, ridge: float) -> Tensor:
    """One matrix for both sides, so that a shared fit stays one projection of the raw rows."""
    values, vectors = torch.linalg.eigh(rows.double().T @ rows.double() / len(rows))
    if not values[-1] > 0:
        raise ValueError("q and d must vary from pair to pair, got all rows equal")
    return (vectors * (values.clamp(min=0) + ridge * values.mean()).rsqrt() @ vectors.T).to(rows)
