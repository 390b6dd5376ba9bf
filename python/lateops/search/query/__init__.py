"""How a corpus is searched. Start with searches.py, and then ranking.py.

| searches.py               | one search, in the corpus's ids                                |
| queries.py, filters.py    | read the queries, and say which documents are allowed          |
| ranking.py                | chooses how to find the best k                                 |
| scoring.py, selection.py  | score some documents, and keep the best                        |
| scan.py, pruning.py       | exact search: the int8 scan's bound, and what it rules out     |
| shortlists.py             | approximate search                                             |
| steps.py                  | the steps that a backend may do in its own way                 |
| triton_*.py, trials.py    | Triton's way, and the made-up searches that test it on a GPU   |
"""
