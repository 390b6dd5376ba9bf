"""Token embeddings of texts, from a sentence-transformers model, cached on disk."""

import hashlib
import json
from pathlib import Path

import torch
from precision import fast_precision
from safetensors.torch import load_file, save_file
from sentence_transformers import MultiVectorEncoder
from torch import Tensor

MODEL = "colbert-ir/colbertv2.0"
CACHE = Path.home() / ".cache" / "lateops"


def embed(
    queries: list[str], documents: list[str], model: str = MODEL, cache: Path = CACHE
) -> tuple[list[Tensor], list[Tensor]]:
    """One float32 `[length, D]` tensor per query and per document, on the CPU."""
    key = hashlib.sha256(json.dumps([model, queries, documents]).encode()).hexdigest()[:16]
    path = cache / f"{key}.safetensors"
    if not path.exists():
        encoder = MultiVectorEncoder(model)
        items = list(encoder.encode_query(queries, show_progress_bar=True))
        with fast_precision(encoder.device):
            items += encoder.encode_document(documents, show_progress_bar=True)
        values = torch.cat([item.float().cpu() for item in items])
        cache.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".partial")
        save_file({"values": values, "lengths": torch.tensor(list(map(len, items)))}, unfinished)
        unfinished.replace(path)
    saved = load_file(path)
    items = [item.clone() for item in saved["values"].split(saved["lengths"].tolist())]
    return items[: len(queries)], items[len(queries) :]
