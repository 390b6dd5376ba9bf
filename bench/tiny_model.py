"""A BERT small enough to train in a test, and a few texts for it."""

from pathlib import Path
from typing import Any

import torch
import transformers

TOPICS = [
    "radio waves",
    "magnetic cores",
    "transistor circuits",
    "the upper atmosphere",
    "solar noise",
    "filters",
]
QUERIES = [f"what about {topic}" for topic in TOPICS]
DOCUMENTS = [f"a study of {topic}, " + "with results " * n + "." for n, topic in enumerate(TOPICS)]


def save_tiny_bert(folder: str | Path) -> str:
    words = sorted({word.strip(",") for text in QUERIES + DOCUMENTS for word in text.split()})
    vocabulary = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "[unused0]",
        "[unused1]",
        ",",
        *words,
    ]
    transformers.BertTokenizer(
        vocab={word: n for n, word in enumerate(vocabulary)}
    ).save_pretrained(folder)
    sizes: dict[str, Any] = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    torch.manual_seed(0)
    transformers.BertModel(
        transformers.BertConfig(vocab_size=len(vocabulary), **sizes)
    ).save_pretrained(folder)
    return str(folder)
