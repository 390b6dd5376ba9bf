"""Top-k search: `topk` over tensors, and `Corpus`."""
