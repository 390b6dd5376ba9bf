"""Repeats a call that differs from an earlier one only in where its tensors lie.

A small call would spend most of its time on being checked and described again. This is for the
commonest one: plain tensors with or without masks, and no gradients.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lateops._backends import choose
from lateops._core.door import has_memory
from lateops._core.passes import Launch
from lateops._core.problem import Problem, Results
from lateops._core.tracing import any_autocast, in_forward_mode, is_plain_eager

MOST_REMEMBERED = 4096


class Repeat(NamedTuple):
    launch: Launch
    shape: torch.Size  # of the scores


# Most shapes of a ragged workload come only once, so the first sighting is only noted.
_SEEN_ONCE = None
_known: dict[Hashable, Repeat | None] = {}


def recognise(tensors: tuple[Any, ...], settings: tuple[Any, ...]) -> tuple[Any, list[int]]:
    """All that the call's description depends on, and its addresses. The first may be None.

    Anything that the door would look at twice, or that needs autograd, is not recognised.
    """
    if not is_plain_eager() or any_autocast() or in_forward_mode():
        return None, []
    key, addresses = [settings], []
    try:
        for tensor in tensors:
            if tensor is None:
                key.append(())
                addresses.append(0)
                continue
            if type(tensor) is not Tensor or tensor.is_neg():
                return None, []
            at = tensor.data_ptr()
            if not has_memory(tensor, at) or (tensor.requires_grad and torch.is_grad_enabled()):
                return None, []
            key.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, at % 16))
            addresses.append(at)
    except RuntimeError:  # it is sparse or nested, or has no storage
        return None, []
    return tuple(key), addresses


def replay(key: Hashable, addresses: list[int], like: Any) -> Tensor | None:
    """The scores, or None if the call is not yet known."""
    repeat = _known.get(key)
    if repeat is None:
        return None
    scores = like.new_empty(repeat.shape, dtype=torch.float32)
    repeat.launch([*addresses, scores.data_ptr()])
    return scores


def remember(
    key: Hashable, addresses: list[int], problem: Problem, backend_name: str, scores: Tensor
) -> None:
    """After the call has been made in the usual way."""
    if key not in _known:
        if len(_known) >= MOST_REMEMBERED:
            _known.clear()
        _known[key] = _SEEN_ONCE
        return
    q, d, backend = problem.q, problem.d, choose(backend_name, problem)
    read = [0 if t is None else t.data_ptr() for t in (q.values, d.values, q.mask, d.mask)]
    if backend is None or read != addresses or not scores.numel():
        return
    if backend.reads(q, problem) and backend.reads(d, problem):
        pairs = scores.view(q.rows.count, problem.pairing.slots)
        if launch := backend.launcher(problem, Results(pairs, None, None)):
            _known[key] = Repeat(launch, scores.shape)
