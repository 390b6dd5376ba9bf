"""Top-k search: `topk` over tensors (streaming.py), and `Corpus` (corpus.py).

A corpus has three parts, and each uses only those before it. All share sides.py.

| coding/ | turns tokens into the tensors that are stored                       |
| store/  | keeps those tensors under ids, in memory or on disk, and edits them |
| query/  | searches one state of the store                                     |
"""
