"""Packs a problem into the structs of csrc/problem.h, for the two compiled modules.

A small call spends most of its time here, so the fields are spelled out, with no helper for each.
"""

import struct
from typing import Any

import torch
from torch import Tensor

from lateops.problem import CEILING, FOLDS, Gradients, Problem, Results, Side

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3, torch.uint8: 4}
FOLD_NUMBERS = {fold: n for n, fold in enumerate((*FOLDS, CEILING))}

_SIDE = "6P7q"
_PROBLEM = struct.Struct(_SIDE + _SIDE + "3P7q4d3P")
_GRADIENTS = struct.Struct("8P")


def _side_fields(side: Side, size: int, addresses: Tensor | None) -> tuple[int, ...]:
    values, offsets, mask, weight, length, _, scale = side
    shape, strides = values.shape, values.stride()
    if offsets is not None:
        count = offsets.shape[0] - 1
        row = strides[0] if addresses is None else shape[1]
        layout = (count, length, shape[0], count, 0, 0, row * size)
    else:
        group = shape[-3]
        count = group if len(shape) == 3 else shape[0] * group
        group_step, item_step, row_step = strides[0] * size, strides[-3] * size, strides[-2] * size
        layout = (count, length, count * length, group, group_step, item_step, row_step)
    return (
        values.data_ptr(),
        0 if addresses is None else addresses.data_ptr(),
        0 if offsets is None else offsets.data_ptr(),
        0 if mask is None else mask.data_ptr(),
        0 if weight is None else weight.data_ptr(),
        0 if scale is None else scale.data_ptr(),
        *layout,
    )


def pack_problem(problem: Problem, results: Results, addresses: Tensor | None = None) -> bytes:
    """`addresses` holds where each document lies, when they are a list of contiguous tensors."""
    q, d, listed, slots, candidates, mu, sigma, options = problem
    scores, token_values, winners = results
    values, size = q.values, q.values.itemsize  # both kinds of code take one byte
    return _PROBLEM.pack(
        *_side_fields(q, size, None),
        *_side_fields(d, size, addresses),
        0 if candidates is None else candidates.data_ptr(),
        0 if mu is None else mu.data_ptr(),
        0 if sigma is None else sigma.data_ptr(),
        values.shape[-1],
        slots,
        listed,
        options.normalize,
        problem.width,
        DTYPES[d.values.dtype],
        FOLD_NUMBERS[options.fold],
        options.empty_score,
        options.shift,
        options.floor,
        options.temperature,
        0 if scores is None else scores.data_ptr(),
        0 if token_values is None else token_values.data_ptr(),
        0 if winners is None else winners.data_ptr(),
    )


def pack_gradients(upstream: Tensor, pairs: Any, out: Gradients, kernels: Tensor | None) -> bytes:
    tensors = (upstream, *pairs, *out[:4], kernels)
    return _GRADIENTS.pack(*(0 if tensor is None else tensor.data_ptr() for tensor in tensors))
