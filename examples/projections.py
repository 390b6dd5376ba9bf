"""Shared or dual projections: the calibration table, the rotation experiment, and CARS on text."""

import argparse
import itertools
import math
import random
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import torch
from beir_folder import read_collection
from precision import fast_precision
from sentence_transformers import SentenceTransformer
from torch import Tensor

from lateops import geometry
from lateops.nn import Projection

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
PROMPTS = {"intfloat/e5-small-v2": ("query: ", "passage: ")}
DEGREES, SIZES = (0, 30, 60, 90), (32, 128, 512, 2048)
QUERY_WORDS = 8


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


def rotation(trials: int, axes: Any, p: int = 32, rank: int = 4, correlation: float = 0.7) -> None:
    """Gaussian pairs that agree on `rank` axes, before the queries are rotated."""
    agreement, sizes = (
        torch.tensor([correlation] * rank + [0.0] * (p - rank)),
        [2**k for k in range(4, 13)],
    )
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
        axes.loglog(sizes, ratios, marker="o", label=f"by {angle} rad")
    axes.axhline(1, color="grey", linewidth=1)
    axes.set(xlabel="relevant pairs", ylabel="shared risk / dual risk", title="Gaussian pairs")
    axes.legend(fontsize="small")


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


@torch.no_grad()
def held_out_ndcg(projection: Projection, q: Tensor, d: Tensor) -> float:
    """nDCG@10, when each query must find its own document among all of them."""
    q, d = projection(q, d)
    scores = q @ d.T
    ranks = (scores >= scores.diagonal()[:, None]).sum(1)
    return ((ranks <= 10) / torch.log2(ranks + 1)).mean().item()


def independent_pairs(texts: list[str], count: int, model: str) -> Tensor:
    """`[2, pairs, D]`: each text's first words, as the query for its other words."""
    long = [words for text in dict.fromkeys(texts) if len(words := text.split()) >= 2 * QUERY_WORDS]
    chosen = random.Random(0).sample(long, min(count, len(long)))
    if len(chosen) < 8:
        raise ValueError(f"the folder needs 8 different documents of {2 * QUERY_WORDS} words")
    encoder, sides = SentenceTransformer(model), []
    parts = (slice(QUERY_WORDS), slice(QUERY_WORDS, None))
    for part, prompt in zip(parts, PROMPTS.get(model, ("", "")), strict=True):
        with fast_precision(encoder.device):
            side = [prompt + " ".join(words[part]) for words in chosen]
            sides.append(encoder.encode(side, convert_to_tensor=True).float().cpu())
    return torch.stack(sides)


class Outcomes(NamedTuple):
    """Each is `[angles, sizes, trials]`."""

    error_saved: Tensor  # by the dual fit, on held-out pairs
    ndcg_gained: Tensor
    chose_dual: Tensor


def on_text(pairs: Tensor, trials: int, p: int) -> Outcomes:
    """On the top p principal axes, at rank p / 4. A quarter of the pairs is held out each time."""
    count, outcomes = pairs.shape[1], []
    for degrees, n, _ in itertools.product(DEGREES, SIZES, range(trials)):
        held_out, pool = torch.randperm(count).tensor_split([count // 4])
        # Principal axes of the training side, mixed so that no plane is special.
        axes = torch.pca_lowrank(pairs[:, pool].flatten(0, 1), q=p)[2]
        q, d = pairs @ (axes @ torch.linalg.qr(torch.randn(p, p))[0])
        q = q @ rotation_matrix(p, math.radians(degrees)).T
        seen, unseen = (q[pool[:n]], d[pool[:n]]), (q[held_out], d[held_out])
        found = geometry.cars(*seen, p // 4)
        errors = [held_out_risk(fit, seen, *unseen) for fit in (found.shared, found.dual)]
        ndcgs = [held_out_ndcg(fit, *unseen) for fit in (found.shared, found.dual)]
        outcomes.append([errors[0] - errors[1], ndcgs[1] - ndcgs[0], found.choice == "dual"])
    return Outcomes(*torch.tensor(outcomes).T.unflatten(1, (len(DEGREES), len(SIZES), trials)))


def report(model: str, outcomes: Outcomes, axes: Any) -> None:
    print(f"| {model}: right, regret | always shared | always dual | CARS |")
    for name, gain in (("squared error", outcomes.error_saved), ("nDCG@10", outcomes.ndcg_gained)):
        regrets = (gain.relu() - chose_dual * gain for chose_dual in (0, 1, outcomes.chose_dual))
        cells = (f"{(regret == 0).float().mean():.0%}, {regret.mean():.4f}" for regret in regrets)
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"| dual's lead in nDCG@10 | {' | '.join(f'{n} pairs' for n in SIZES)} |")
    for degrees, leads in zip(DEGREES, outcomes.ndcg_gained.mean(2), strict=True):
        print(f"| {degrees} degrees | {' | '.join(f'{lead:.3f}' for lead in leads)} |")
        axes.semilogx(SIZES, leads, marker="o", label=f"by {degrees}°")
    axes.axhline(0, color="grey", linewidth=1)
    axes.set(xlabel="relevant pairs", ylabel="dual's lead in nDCG@10", title=Path(model).name)
    axes.legend(loc="lower right", ncols=2, fontsize="small")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="in BEIR's layout")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--pairs", type=int, default=4000, help="how many texts to embed")
    parser.add_argument("--trials", type=int, default=20, help="per cell on text; more elsewhere")
    parser.add_argument("--dim", type=int, default=32, help="principal axes kept of the embeddings")
    parser.add_argument("--plot", type=Path, default=Path("rotation.png"))
    args = parser.parse_args()
    texts, panels = list(read_collection(args.folder).documents.values()), 1 + len(args.models)
    figure, axes = plt.subplots(1, panels, figsize=(4 * panels, 3.6), layout="constrained")
    torch.manual_seed(0)
    calibration(500 * args.trials)
    rotation(10 * args.trials, axes[0])
    for model, panel in zip(args.models, axes[1:], strict=True):
        pairs = independent_pairs(texts, args.pairs, model)
        report(model, on_text(pairs, args.trials, args.dim), panel)
    figure.suptitle("Above the grey line, dual projections win. Each curve rotates the queries.")
    figure.savefig(args.plot, dpi=90)


if __name__ == "__main__":
    main()
