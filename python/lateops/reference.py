"""The ops on plain torch alone, for any dtype and device.

Each is its namesake with `backend="reference"`. The formulas are in `backends/reference.py`.
"""

from functools import partial

from lateops import ops

maxsim = partial(ops.maxsim, backend="reference")
signed_maxsim = partial(ops.signed_maxsim, backend="reference")
smooth_maxsim = partial(ops.smooth_maxsim, backend="reference")
kernel_pool = partial(ops.kernel_pool, backend="reference")
kernel_counts = partial(ops.kernel_counts, backend="reference")
token_scores = partial(ops.token_scores, backend="reference")
matches = partial(ops.matches, backend="reference")
