"""NumPy arrays as tensors on the same memory."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from lateops._core.door import mark_borrowed

# The floats that the ml_dtypes package adds to NumPy, and integers of their sizes.
_EXTRA_FLOATS = {
    "bfloat16": (np.int16, torch.bfloat16),
    "float8_e4m3fn": (np.int8, torch.float8_e4m3fn),
}


def torch_can_view(array: np.ndarray) -> bool:
    """torch has no negative strides, strides within an element, or foreign byte order."""
    size = array.itemsize or 1
    return array.dtype.isnative and all([s >= 0 and not s % size for s in array.strides])


def from_array(array: np.ndarray) -> Tensor:
    """A tensor on the array's memory, read-only or not. What torch cannot view is copied."""
    if torch.compiler.is_compiling():
        return torch.from_numpy(array)
    if np.ma.is_masked(array):
        raise ValueError("it is a masked array; pass its data, and its mask as a mask")
    if array.dtype.isbuiltin == 2 and array.dtype.name in _EXTRA_FLOATS:
        integers, dtype = _EXTRA_FLOATS[array.dtype.name]
        tensor = from_array(array.view(integers)).view(dtype)
        return mark_borrowed(tensor) if array.flags.writeable else tensor
    if not torch_can_view(array):
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    if array.flags.writeable:
        return mark_borrowed(torch.from_numpy(array))
    # torch warns of read-only memory, which lateops never writes.
    interface = array.__array_interface__
    writable = interface | {"data": (interface["data"][0], False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=writable, owner=array)))
