"""The ops in plain torch alone, for any dtype and device, with derivatives of any order.

Each is its namesake with `backend="reference"`.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from lateops import ops, xtr


def _in_plain_torch[Op: Callable[..., Any]](op: Op) -> Op:
    @wraps(op)
    def reference(*arguments: Any, backend: str = "reference", **options: Any) -> Any:
        return op(*arguments, **options, backend=backend)

    signature = inspect.signature(op)
    parameters = dict(signature.parameters)
    parameters["backend"] = parameters["backend"].replace(default="reference")
    reference.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
    reference.__module__ = __name__
    heading = f'`lateops.{op.__name__}` in plain torch, as with backend="reference".'
    reference.__doc__ = f"{heading}\n\n{inspect.getdoc(op)}"
    return reference  # type: ignore[return-value]


maxsim = _in_plain_torch(ops.maxsim)
signed_maxsim = _in_plain_torch(ops.signed_maxsim)
smooth_maxsim = _in_plain_torch(ops.smooth_maxsim)
xtr_maxsim = _in_plain_torch(xtr.xtr_maxsim)
token_scores = _in_plain_torch(ops.token_scores)
matches = _in_plain_torch(ops.matches)
kernel_counts = _in_plain_torch(ops.kernel_counts)
kernel_pool = _in_plain_torch(ops.kernel_pool)
