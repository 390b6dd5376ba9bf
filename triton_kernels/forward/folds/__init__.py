"""The policy of each fold of `_core/folds.py`, by its name."""

from lateops.triton_kernels.forward.folds.counts import ABOVE, COUNTS
from lateops.triton_kernels.forward.folds.maxima import CEILING, LOGSUMEXP, MAX, MAX_WITH_WINNERS

FOLDS = {"max": MAX, "logsumexp": LOGSUMEXP, "counts": COUNTS, "above": ABOVE, "ceiling": CEILING}
# For calls that save winners, or weigh a value by its winner's sign.
WITH_WINNERS = FOLDS | {"max": MAX_WITH_WINNERS}
