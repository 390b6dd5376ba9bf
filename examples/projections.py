"""Shared or dual projections: the calibration table, the rotation experiment, and CARS on text."""

import argparse
import itertools
import math
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from beir_folder import read_collection
from sentence_transformers import SentenceTransformer
from torch import Tensor

from lateops import geometry
from lateops.nn import Projection

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def risk(fit: Tensor, target: Tensor) -> float:
    return (fit - target).square().sum((-2, -1)).mean().item()


def calibration(trials: int, p: int = 12, rank: int = 3, n: int = 4096) -> None:
    """The local model Y = S + (G + Z) / sqrt(n), with G in the directions that only dual has."""
    extra = rank * (2 * p - rank - 1) // 2
    shared = torch.diag(torch.tensor([3.0, 2.0, 1.0] + [0.0] * (p - rank), dtype=torch.float64))
    direction = torch.randn_like(shared)
    direction = direction - direction.T
    direction[rank:, rank:] = 0
    print("| signal | n risk, shared | n risk, dual | SURE picks dual |")
    for signal in (0, 2):
        target = shared + direction / direction.norm() * math.sqrt(signal * extra / n)
        seen = target + torch.randn(trials, p, p, dtype=torch.float64) / math.sqrt(n)
        risks = [
            n * risk(fit(seen, rank), target) for fit in (geometry.fit_shared, geometry.fit_dual)
        ]
        dual = sum(geometry.sure(M, rank, n=n).choice == "dual" for M in seen) / trials
        print(f"| {signal} | {risks[0]:.1f} | {risks[1]:.1f} | {dual:.3f} |")


def rotation_matrix(p: int, angle: float) -> Tensor:
    """Turns every vector by the angle: axis n towards axis n + p / 2."""
    turn = torch.tensor([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    return torch.kron(turn, torch.eye(p // 2))


def rotation(trials: int, plot: Path, p: int = 32, rank: int = 4, correlation: float = 0.7) -> None:
    """Gaussian pairs that agree on `rank` axes, before the queries are rotated."""
    agreement, sizes = (
        torch.tensor([correlation] * rank + [0.0] * (p - rank)),
        [2**k for k in range(4, 13)],
    )
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    print("| angle | dual wins from this many pairs |")
    for angle in (0.0, 0.4, 0.8, 1.2):
        turn, ratios = rotation_matrix(p, angle), []
        for n in sizes:
            d, noise = torch.randn(2, trials, n, p)
            q = (agreement * d + (1 - agreement**2).sqrt() * noise) @ turn.T
            seen, target = q.mT @ d / n, turn * agreement
            ratios.append(
                risk(geometry.fit_shared(seen, rank), target)
                / risk(geometry.fit_dual(seen, rank), target)
            )
        wins = [n for n, ratio in zip(sizes, ratios, strict=True) if ratio > 1]
        print(f"| {angle} | {wins[0] if wins else 'never'} |")
        axes.loglog(sizes, ratios, marker="o", label=f"{angle} rad")
    axes.axhline(1, color="grey", linewidth=1)
    axes.set(
        xlabel="relevant pairs",
        ylabel="shared risk / dual risk",
        title="Above 1, dual projections win",
    )
    axes.legend(title="queries rotated by")
    figure.savefig(plot, dpi=120)


@torch.no_grad()
def held_out_risk(
    projection: Projection, training: tuple[Tensor, ...], q: Tensor, d: Tensor
) -> float:
    """|fit - target|^2 less a constant, in the coordinates that whiten the training pairs."""
    pooled = torch.cat([rows - rows.mean(0) for rows in training])
    left, right = (pooled @ weight.T for weight in (projection.weight[0], projection.weight[-1]))
    q, d = projection(q, d)
    return (
        ((left.T @ left) * (right.T @ right)).sum() / len(pooled) ** 2 - 2 * (q * d).sum(1).mean()
    ).item()


def on_text(folder: Path, trials: int, p: int) -> None:
    """On the top p principal axes, at rank p / 4. A third of the queries is held out each time."""
    documents, queries, judgements = read_collection(folder)
    pairs = [
        (n, name)
        for n, judged in enumerate(judgements.values())
        for name, grade in judged.items()
        if grade > 0
    ]
    owners, encoder = torch.tensor([n for n, _ in pairs]), SentenceTransformer(MODEL, device="cpu")
    q = torch.from_numpy(encoder.encode(list(queries.values())))[owners]
    d = torch.from_numpy(encoder.encode([documents[name] for _, name in pairs]))

    print("| angle | pairs | always shared | always dual | CARS | CARS, halved by query |")
    rows = []
    for angle, n in itertools.product((0.0, 0.4, 0.8, 1.2), (64, 256, 1024)):
        outcomes = []
        for _ in range(trials):
            held_out = (torch.randperm(len(queries)) < len(queries) // 3)[owners]
            pool = (~held_out).nonzero().flatten()
            train = pool[torch.randperm(len(pool))[:n]]
            # Principal axes of the training side, mixed so that no plane is special.
            axes = torch.pca_lowrank(torch.cat([d[pool], q[pool]]), q=p)[2]
            basis = axes @ torch.linalg.qr(torch.randn(p, p))[0]
            a, b = q @ basis @ rotation_matrix(p, angle).T, d @ basis
            seen, unseen = (a[train], b[train]), (a[held_out], b[held_out])
            by_pair, by_query = (
                geometry.cars(*seen, p // 4, groups=g) for g in (None, owners[train])
            )
            shared, dual = (
                held_out_risk(fit, seen, *unseen) for fit in (by_pair.shared, by_pair.dual)
            )
            choices = ("shared", "dual", by_pair.choice, by_query.choice)
            outcomes.append(
                [(dual if c == "dual" else shared) - min(shared, dual) for c in choices]
            )
        rows.append(torch.tensor(outcomes))
        print(f"| {angle} | {n} | {_cells(rows[-1])} |")
    print(f"| all | | {_cells(torch.cat(rows))} |")


def _cells(regrets: Tensor) -> str:
    """How often each rule was right, and its mean regret."""
    return " | ".join(f"{(rule == 0).float().mean():.0%}, {rule.mean():.2f}" for rule in regrets.T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="in BEIR's layout")
    parser.add_argument(
        "--trials", type=int, default=40, help="per cell on text; more for the others"
    )
    parser.add_argument("--dim", type=int, default=32, help="principal axes kept of the embeddings")
    parser.add_argument("--plot", type=Path, default=Path("rotation.png"))
    args = parser.parse_args()
    torch.manual_seed(0)
    calibration(250 * args.trials)
    rotation(5 * args.trials, args.plot)
    on_text(args.folder, args.trials, args.dim)


if __name__ == "__main__":
    main()
