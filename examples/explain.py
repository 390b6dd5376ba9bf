"""Draws each query token's match, over a heat map of its similarities with a document."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from colbert_embeddings import MODEL
from sentence_transformers import MultiVectorEncoder
from torch import Tensor

import lateops


@torch.no_grad()
def encode(model: MultiVectorEncoder, text: str, task: str) -> tuple[list[str], Tensor]:
    """The words and embeddings of the tokens that are scored."""
    features = model.preprocess([text], prompt=model.prompts.get(task), task=task)
    ids = features["input_ids"][0]
    output = model(
        {k: v.to(model.device) if isinstance(v, Tensor) else v for k, v in features.items()},
        task=task,
    )
    scored = output["attention_mask"][0].bool().cpu()
    words = model.tokenizer.convert_ids_to_tokens(ids[scored].tolist())
    return words, output["token_embeddings"][0].cpu()[scored]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query")
    parser.add_argument("document")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--output", type=Path, default=Path("matches.png"))
    args = parser.parse_args()

    model = MultiVectorEncoder(args.model).eval()
    (q_words, q), (d_words, d) = (
        encode(model, args.query, "query"),
        encode(model, args.document, "document"),
    )
    similarity, index = lateops.matches(q, d)

    size = (2.5 + 0.28 * len(d_words), 1.8 + 0.22 * len(q_words))
    figure, axes = plt.subplots(figsize=size, layout="constrained")
    figure.colorbar(axes.imshow(q @ d.T, cmap="Blues", aspect="auto"), label="similarity")
    axes.scatter(index, range(len(q)), marker="s", facecolors="none", edgecolors="crimson", s=90)
    axes.set_xticks(range(len(d)), d_words, rotation=90)
    axes.set_yticks(range(len(q)), q_words)
    axes.set_title(f"MaxSim {similarity.sum():.2f}; squares mark each row's match")
    figure.savefig(args.output, dpi=110)
    print(f"MaxSim {similarity.sum():.4f}; wrote {args.output}")


if __name__ == "__main__":
    main()
