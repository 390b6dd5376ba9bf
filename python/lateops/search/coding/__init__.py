"""How tokens become the tensors that a corpus stores. Start with tables.py.

| tables.py     | the stored tensors of a run of documents                     |
| encoding.py   | makes them from documents, with the next three               |
| codes.py      | a token's int8 codes, sign bits or residual                  |
| centroids.py  | k-means, and each token's nearest centroid                   |
| sketches.py   | each document as the set of its tokens' centroids            |
| merging.py    | joins runs, and drops their removed documents                |
| refreshing.py | sketches a run again, once the corpus has gained centroids   |
"""
