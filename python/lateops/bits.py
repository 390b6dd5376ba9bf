"""Binary embeddings, eight elements to a byte."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lateops._input.arguments import axes_of


@dataclass(frozen=True, eq=False)
class Bits:
    """Tokens of packed bits, in which a set bit counts as +1 and a clear one as -1.

    Either side of an op, or both, may be `Bits`. They are read in place, and get no gradients.

    Args:
        packed: uint8 rows in the order of `numpy.packbits`, in any layout that the ops take. These
            are sentence-transformers' "ubinary" embeddings; its int8 "binary" ones work too. D is 8
            times the rows' width.

    Example:
        >>> import numpy as np, lateops
        >>> d = lateops.Bits(np.packbits(np.ones((3, 5, 16), bool), axis=-1))
        >>> lateops.maxsim(d[0], d)
        tensor([80., 80., 80.])
    """

    packed: Any

    @property
    def ndim(self) -> int:
        """The number of axes, which is 3 for any ragged layout."""
        return axes_of(self.packed) or 3

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, index: Any) -> "Bits":
        return Bits(self.packed[index])

    def __iter__(self) -> Iterator["Bits"]:
        return map(Bits, self.packed)


torch.export.register_dataclass(Bits, serialized_type_name="lateops.Bits")
