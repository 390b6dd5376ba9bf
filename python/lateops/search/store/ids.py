"""Documents' ids: reading them as users give them, and finding them in a segment.

Many ids travel as a NumPy array: int64 for integers, and objects for strings.
"""

import json
import operator
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import repeat
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lateops._input import columns
from lateops._input.arguments import as_tensor

Id = int | str
ABSENT = -1  # the position of an id that is not there, and the padding of a list of ids
LARGEST_ID = np.iinfo(np.int64).max


def is_one_id(value: Any) -> bool:
    return isinstance(value, (str, Integral)) or getattr(value, "ndim", None) == 0


def as_collection(name: str, value: Any) -> list[Any] | np.ndarray:
    """Any collection as a list or an array. One id stands for a list of it."""
    if type(value) is list:
        return value
    if isinstance(value, Tensor) and not value.is_nested:
        if value.is_floating_point() and value.numel():
            raise TypeError(f"{name} must hold integers or strings, got {value.dtype}")
        value = as_tensor(name, value).cpu().numpy() if value.numel() else np.empty(value.shape)
    elif isinstance(value, range):
        return np.arange(value.start, value.stop, value.step)
    elif columns.is_column(value):
        value = columns.as_array(value)
    if isinstance(value, np.ndarray):
        return np.atleast_1d(value)
    if is_one_id(value):
        return [value]
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a collection of ids, got {type(value).__name__}")
    return list(value)


def read_ids(name: str, value: Any) -> np.ndarray:
    """int64 if they all fit in it. Otherwise objects, which may be strings, integers or None."""
    items = as_collection(name, value)
    if isinstance(items, np.ndarray):
        if items.ndim != 1:
            raise ValueError(f"{name} must be a flat collection of ids, got {list(items.shape)}")
        if items.dtype in (np.bool_, np.uint8) and items.size:
            raise TypeError(
                f"{name} must hold ids, got {items.dtype}, which is a mask's dtype; for ids, cast "
                "them to int64, and for a mask pass the ids that it picks"
            )
        if np.can_cast(items.dtype, np.int64):
            return items.astype(np.int64, copy=False)
        items = items.tolist()
    kinds = set(map(type, items))
    if kinds - {int, str}:
        items = [_plain_id(name, item) for item in items]
    try:
        return np.frombuffer(array("q", items), np.int64)
    except (TypeError, OverflowError):
        return _objects(items)


def read_new_ids(value: Any) -> np.ndarray:
    """Ids that documents can have, in an array of their own."""
    if isinstance(value, (set, frozenset)):
        raise TypeError("ids must be in the documents' order, and a set has none")
    ids = read_ids("ids", value)
    if ids.dtype == object and set(map(type, ids)) != {str}:
        raise TypeError("ids must be all strings, or all integers that fit in int64")
    if ids.dtype != object and (ids == ABSENT).any():
        raise ValueError("-1 cannot be an id, since it pads lists of ids")
    return ids.copy()


def _plain_id(name: str, item: Any) -> Id | None:
    if item is None or isinstance(item, str):
        return None if item is None else str.__str__(item)
    item = item.item() if getattr(item, "ndim", None) == 0 else item
    if isinstance(item, bool) or not isinstance(item, Integral):
        raise TypeError(f"{name} must hold integers or strings, got {type(item).__name__}")
    return operator.index(item)


def _objects(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def as_integer_ids(ids: np.ndarray) -> np.ndarray:
    """With -1 for whatever is not an int64."""
    if ids.dtype != object:
        return ids
    kept = (n if type(n) is int and -LARGEST_ID - 1 <= n <= LARGEST_ID else ABSENT for n in ids)
    return np.fromiter(kept, np.int64, len(ids))


class IntegerIds:
    """The ids of a segment's documents, in the order added."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    @cached_property
    def are_consecutive(self) -> bool:
        values = self.values
        spans_its_length = int(values[-1]) - int(values[0]) == len(values) - 1
        return spans_its_length and bool((values[1:] > values[:-1]).all())

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        order = self.values.argsort(kind="stable")
        return self.values[order], order

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Each id's position, or -1."""
        if self.are_consecutive:
            first, last = self.values[0], self.values[-1]
            return np.where((ids >= first) & (ids <= last), ids - first, ABSENT)
        values, order = self._sorted
        places = values[:-1].searchsorted(ids)
        return np.where(values[places] == ids, order[places], ABSENT)


class StringIds:
    are_consecutive = False

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    @cached_property
    def _positions(self) -> dict[str, int]:
        return dict(zip(self.values.tolist(), range(len(self.values)), strict=True))

    def find(self, ids: np.ndarray) -> np.ndarray:
        found = map(self._positions.get, ids.tolist(), repeat(ABSENT))
        return np.fromiter(found, np.int64, len(ids))


Ids = IntegerIds | StringIds


def indexed(values: np.ndarray) -> Ids:
    return StringIds(values) if values.dtype == object else IntegerIds(values)


def to_tensor(ids: np.ndarray) -> Tensor:
    """Integers as they are, and strings as the UTF-8 bytes of a JSON list."""
    if ids.dtype != object:
        return torch.from_numpy(ids)
    text = json.dumps(ids.tolist(), ensure_ascii=False, separators=(",", ":"))
    return torch.frombuffer(bytearray(text, "utf-8", "surrogatepass"), dtype=torch.uint8)


def from_tensor(stored: Tensor) -> np.ndarray:
    """A copy, so that no later change to a mapped file can reach it."""
    if stored.ndim != 1 or stored.dtype not in (torch.int64, torch.uint8):
        raise ValueError(f"ids is {stored.dtype} {list(stored.shape)}")
    if stored.dtype is torch.int64:
        return stored.numpy().copy()
    strings = json.loads(stored.numpy().tobytes().decode("utf-8", "surrogatepass"))
    if type(strings) is not list or set(map(type, strings)) != {str}:
        raise ValueError("ids is not a list of strings")
    return _objects(strings)
