"""Trains one encoder twice on "likes A and B but not C": with MaxSim, and with Signed MaxSim.

Data and settings are the same for both. Neither sees a negation-only query in training.
"""

import argparse
import random
import time
from pathlib import Path
from typing import NamedTuple

import negation_task
import torch
from negation_task import Task, generate
from ranking import ndcg_of_matrix
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm import trange
from transformers import AutoModel, AutoTokenizer

import lateops

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QUERIES_PER_STEP, SCORE_SCALE = 8, 2.0


class Encoded(NamedTuple):
    tokens: Tensor
    mask: Tensor
    signs: Tensor


class Retriever(nn.Module):
    def __init__(self, signed: bool) -> None:
        super().__init__()
        self.tokenizer, self.encoder = (
            AutoTokenizer.from_pretrained(MODEL),
            AutoModel.from_pretrained(MODEL),
        )
        hidden = self.encoder.config.hidden_size
        self.projection, self.sign_head = (
            lateops.nn.Projection(hidden, 128),
            lateops.nn.SignHead(hidden),
        )
        self.signed = signed

    def encode(self, texts: list[str]) -> Encoded:
        batch = self.tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        hidden = torch.cat(
            [
                self.encoder(*part).last_hidden_state
                for part in zip(
                    batch.input_ids.split(128), batch.attention_mask.split(128), strict=True
                )
            ]
        )
        tokens = nn.functional.normalize(self.projection.queries(hidden), dim=-1)
        return Encoded(tokens, batch.attention_mask, self.sign_head(hidden))

    def forward(self, q: Encoded, d: Encoded) -> Tensor:
        if not self.signed:
            return lateops.maxsim(q.tokens, d.tokens, q.mask, d.mask)
        return lateops.signed_maxsim(
            q.tokens, d.tokens, q.mask, d.mask, q_sign=q.signs, d_sign=d.signs
        )


def train(signed: bool, steps: int, seed: int) -> Retriever:
    torch.manual_seed(seed)
    rng, model = random.Random(seed), Retriever(signed).to(DEVICE).train()
    body = nn.ModuleList([model.encoder, model.projection])
    groups = [
        {"params": body.parameters(), "lr": 5e-5},
        {"params": model.sign_head.parameters(), "lr": 2e-3},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    # The signs train alone first. Otherwise the encoder learns to ignore a negated word, whose
    # sign then has no gradient. Plain MaxSim has nothing to train yet, and only draws the data.
    warm_up = steps * 2 // 5
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, 3 * (1 - n / steps)))
    for step in trange(steps, desc="signed" if signed else "plain", disable=None):
        body.requires_grad_(step >= warm_up).train(step >= warm_up)
        task = generate(rng, negation_task.TRAINING, QUERIES_PER_STEP, 1)
        optimizer.zero_grad()
        if signed or step >= warm_up:
            scores = model(model.encode(task.queries), model.encode(task.documents))
            targets = nn.functional.normalize(task.relevant.to(scores), p=1)
            nn.functional.cross_entropy(SCORE_SCALE * scores, targets).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return model.eval()


def evaluation_tasks(documents: int, validation: bool) -> dict[str, Task]:
    """The same for every seed. Validation has its own attributes and its own random numbers."""
    rng, count = random.Random(f"evaluation {validation}"), max(documents // 20, 1)
    unseen = negation_task.VALIDATION if validation else negation_task.UNSEEN
    return {
        "training vocabulary": generate(rng, negation_task.TRAINING, count, 5),
        "unseen vocabulary": generate(rng, unseen, count, 5),
        "negation only": generate(rng, unseen, count, 5, negation_only=True),
    }


@torch.no_grad()
def evaluate(model: Retriever, task: Task, save_to: Path | None) -> float:
    q, d = model.encode(task.queries), model.encode(task.documents)
    if save_to:
        save_file(
            {f"{s}_{k}": v for s, x in (("q", q), ("d", d)) for k, v in x._asdict().items()},
            save_to,
        )
    return ndcg_of_matrix(task.relevant, model(q, d))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=350)
    parser.add_argument("--documents", type=int, default=3500, help="in each evaluation")
    parser.add_argument("--validation", action="store_true", help="evaluate on the tuning split")
    parser.add_argument("--save", type=Path, help="a file for the signed model's unseen embeddings")
    args, started = parser.parse_args(), time.monotonic()

    tasks = evaluation_tasks(args.documents, args.validation)
    print(f"| nDCG@10 | {' | '.join(tasks)} |")
    chance = [task.relevant.float().mean().item() for task in tasks.values()]
    print(f"| share of documents that are relevant | {' | '.join(f'{x:.3f}' for x in chance)} |")
    for seed in args.seeds:
        for signed in (False, True):
            model = train(signed, args.steps, seed)
            results = [
                evaluate(model, task, args.save if signed and name == "unseen vocabulary" else None)
                for name, task in tasks.items()
            ]
            label = f"{'Signed MaxSim' if signed else 'MaxSim'}, seed {seed}"
            print(f"| {label} | {' | '.join(f'{x:.3f}' for x in results)} |", flush=True)
    print(f"{(time.monotonic() - started) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
