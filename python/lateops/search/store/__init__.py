"""How a corpus keeps its documents. Start with state.py.

| state.py, segments.py, ids.py | what a corpus holds at one moment                        |
| memory.py, folder.py          | the two stores, which replace one state with the next    |
| updates.py                    | `add`, `remove` and `compact`, for either store          |
| batches.py, intake.py         | read new documents, and check them against the corpus    |
| storage.py, files.py          | the file format, and the safetensors container under it  |
| durable.py                    | locks, syncs and renames                                 |
| progress.py                   | the progress bar                                         |
"""
