"""Packs a problem into the structs of csrc/problem.h, for the two compiled modules."""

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


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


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
    values, size = q.values, q.values.itemsize  # both kinds of code take one byte
    return _PROBLEM.pack(
        *_side_fields(q, size, None),
        *_side_fields(d, size, addresses),
        address(candidates),
        address(mu),
        address(sigma),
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
        address(results.scores),
        address(results.token_values),
        address(results.winners),
    )


def pack_gradients(upstream: Tensor, pairs: Any, out: Gradients, kernels: Tensor | None) -> bytes:
    return _GRADIENTS.pack(*map(address, (upstream, *pairs, *out[:4], kernels)))
