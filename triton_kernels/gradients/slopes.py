"""The gradient of a tile of similarities, with one policy for each dense fold.

The query kernel takes a document's tiles in order:
    open(saved, entries, real, shared, CONST)       the rows' state
    advance(state, s, d_real, shared)               the state after a tile, and a factor for the
                                                    rows' sums over the earlier tiles
    close(state, notes, entries, real)              a last factor for those sums
The document kernel sees a single tile of the pair:
    recall(saved, notes, entries, real, shared, CONST)
and both then call
    slopes(state, s, d_real, parameters, shared, CONST)
which gives the gradient, and `parameters` with that of the fold's own added unless it is empty.
`shared` is what `prepare(settings, LEARNS, CONST)` gave the program, where LEARNS says whether
there are `parameters`. Rows that are not real arrive as zeros.
A fold whose slopes do not depend on the other tiles has no `advance` or `close`.
"""

from typing import Any, NamedTuple

import triton.language as tl

from lateops.triton_kernels.gradients import counts, softmax


class Slopes(NamedTuple):
    prepare: Any
    open: Any
    recall: Any
    slopes: Any
    advance: Any = None
    close: Any = None
    notes: tl.constexpr = tl.constexpr(0)  # floats for each entry


SLOPES = {
    "logsumexp": Slopes(
        prepare=softmax.prepare,
        open=softmax.open_rows,
        recall=softmax.recall,
        slopes=softmax.slopes,
        advance=softmax.advance,
        close=softmax.close,
        notes=softmax.NOTES,
    ),
    "counts": Slopes(
        prepare=counts.prepare, open=counts.open_rows, recall=counts.recall, slopes=counts.slopes
    ),
}
