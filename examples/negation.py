"""Trains one encoder twice on "likes A and B but not C": with MaxSim, and with Signed MaxSim.

Data and settings are the same for both. Neither sees a negation-only query in training.
"""

import argparse
import random
import tempfile
from typing import Any

import negation_task
import torch
from datasets import Features, IterableDataset, Value
from negation_task import Task, generate
from precision import has_fast_bfloat16
from ranking import ndcg_of_matrix
from sentence_transformers import (
    MultiVectorEncoder,
    MultiVectorEncoderTrainer,
    MultiVectorEncoderTrainingArguments,
)
from sentence_transformers.multi_vector_encoder.losses import (
    MultiVectorMultipleNegativesRankingLoss,
)

from lateops.integrations.sentence_transformers import (
    HeadFirst,
    SignedMultiVectorEncoder,
    colbert_scores,
    maxsim,
)

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 4 * negation_task.GROUP


def train(signed: bool, seed: int, args: argparse.Namespace) -> MultiVectorEncoder:
    torch.manual_seed(seed)
    # No text comes twice, so dropout has nothing to prevent.
    config = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = (SignedMultiVectorEncoder if signed else MultiVectorEncoder)(
        args.model, config_kwargs={**config, "num_hidden_layers": args.layers}
    )
    # Trained and unseen words stay in one space.
    encoder: Any = model.transformers_model
    encoder.get_input_embeddings().requires_grad_(False)
    columns = Features({"query": Value("string"), "document": Value("string")})
    pairs = IterableDataset.from_generator(negation_task.training_pairs, columns, {"seed": seed})
    loss = MultiVectorMultipleNegativesRankingLoss(
        model, scale=args.scale, similarity_fct=colbert_scores
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = MultiVectorEncoderTrainingArguments(
            folder,
            max_steps=args.steps if signed else args.plain_steps,
            per_device_train_batch_size=BATCH,
            learning_rate=args.learning_rate,
            learning_rate_mapping={"sign_head": 2e-3} if signed else {},
            warmup_steps=0.05,
            bf16=has_fast_bfloat16(model.device),
            use_cpu=model.device.type == "cpu",
            logging_steps=100,
            save_strategy="no",
            seed=seed,
        )
        callbacks: list[Any] = [HeadFirst(args.head_first)] if signed else []
        MultiVectorEncoderTrainer(model, settings, pairs, loss=loss, callbacks=callbacks).train()
    return model


def evaluation_tasks(documents: int, validation: bool) -> dict[str, Task]:
    """The same for every seed. Validation has its own attributes and its own random numbers."""
    rng, count = random.Random(f"evaluation {validation}"), max(documents // 20, 1)
    unseen = negation_task.VALIDATION if validation else negation_task.UNSEEN
    return {
        "training vocabulary": generate(rng, negation_task.TRAINING, count, 5),
        "unseen vocabulary": generate(rng, unseen, count, 5),
        "negation only": generate(rng, unseen, count, 5, negation_only=True),
    }


def evaluate(model: MultiVectorEncoder, task: Task) -> float:
    q, d = model.encode_query(task.queries), model.encode_document(task.documents, batch_size=128)
    return ndcg_of_matrix(task.relevant, maxsim(q, d))  # signed, if the embeddings are


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a BERT-like encoder")
    parser.add_argument("--layers", type=int, default=2, help="how many of its layers to keep")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, default=300, help="for Signed MaxSim; 0 skips it")
    parser.add_argument("--plain-steps", type=int, default=3000, help="for MaxSim; 0 skips it")
    parser.add_argument("--learning-rate", type=float, default=2.5e-4)
    parser.add_argument("--scale", type=float, default=12.0, help="multiplies scores in the loss")
    parser.add_argument("--head-first", type=float, default=0.25, help="as a share of the steps")
    parser.add_argument("--documents", type=int, default=3500, help="in each evaluation")
    parser.add_argument("--validation", action="store_true", help="evaluate on the tuning split")
    parser.add_argument("--save", help="a folder for the last signed model")
    args = parser.parse_args()

    tasks = evaluation_tasks(args.documents, args.validation)
    rows = {
        "share of documents that are relevant": [
            t.relevant.float().mean().item() for t in tasks.values()
        ]
    }
    for seed in args.seeds:
        for name, signed, steps in (
            ("MaxSim", False, args.plain_steps),
            ("Signed MaxSim", True, args.steps),
        ):
            if steps:
                model = train(signed, seed, args)
                rows[f"{name}, seed {seed}"] = [evaluate(model, task) for task in tasks.values()]
                if signed and args.save:
                    model.save_pretrained(args.save)
    print(f"| nDCG@10 | {' | '.join(tasks)} |")
    for label, values in rows.items():
        print(f"| {label} | {' | '.join(f'{value:.3f}' for value in values)} |")


if __name__ == "__main__":
    main()
