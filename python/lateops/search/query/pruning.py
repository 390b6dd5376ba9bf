"""Exact search of one chunk: scan its codes, and score only what could still be in the top k."""

import torch
from torch import Tensor

from lateops.search.coding.tables import Tables
from lateops.search.query.scoring import Columns, Scorer
from lateops.search.query.selection import TopK, best_of

# Past this share of a chunk's pairs, scoring all of them is faster than picking the survivors out.
MOST_SURVIVORS = 0.6


def pruned(
    scorer: Scorer, tables: Tables, columns: Columns, k: int, earlier: Tensor | None
) -> TopK | None:
    """The best documents among more than k shared columns, or None if too many survive.

    `earlier` has the best scores found before, `[Nq, at most k]`. The result is `[Nq, k]`, but
    where a document could not beat k of those, a worse one may stand in its place.
    """
    positions, ceilings = scorer.positions(columns), scorer.ceilings(tables, columns)
    # Any k exact scores are a floor under the kth best. The highest ceilings give a high one.
    guesses = ceilings.topk(k, sorted=False).indices
    guessed = scorer.scores(tables, positions[guesses])
    known = guessed if earlier is None else torch.cat([guessed, earlier], 1)
    survives = (ceilings < known.topk(k).values[:, -1:]).logical_not_()  # as NaN does
    survives.scatter_(1, guesses, False)
    if int(survives.count_nonzero()) > MOST_SURVIVORS * survives.numel():
        return None

    rows, places = survives.nonzero(as_tuple=True)
    rows = rows.contiguous()
    slots = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
    survivors = rows.new_full((len(ceilings), int(slots.max()) + 1 if len(rows) else 0), -1)
    survivors.index_put_((rows, slots), positions[places])
    is_filler = survivors < 0
    scores = scorer.scores(tables, survivors).masked_fill_(is_filler, -torch.inf)
    ids = torch.cat([positions[guesses], survivors.masked_fill_(is_filler, 1 << 62)], 1)
    return best_of(torch.cat([guessed, scores], 1), ids, k)
