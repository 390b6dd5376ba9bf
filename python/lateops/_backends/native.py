"""Packs a problem into the structs of csrc/fields.h, for the two compiled modules.

A small call spends most of its time here. So each packer is one flat function, whose source is
written out from the table of fields, as `dataclasses` writes an `__init__`.
"""

import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from lateops._core.codecs import CODECS
from lateops._core.fields import GRADIENT_FIELDS, PROBLEM_FIELDS, SIDE_FIELDS, Field
from lateops._core.folds import FOLDS
from lateops._core.problem import Problem, Results

NATIVE_SIDE_FIELDS = [field for field in SIDE_FIELDS if field.native]
ENUMS = {"Codec": tuple(CODECS), "Fold": tuple(FOLDS)}
_ALL_FIELDS = (*NATIVE_SIDE_FIELDS, *PROBLEM_FIELDS, *GRADIENT_FIELDS)
_WORDS = [
    "layout",
    *(f"{side}.{field.name}" for side in "qd" for field in NATIVE_SIDE_FIELDS),
    *(field.name for field in PROBLEM_FIELDS),
]
_REPEATED = ("q.first", "q.mask", "d.first", "d.mask", "scores")  # in the order of the struct
# Each problem starts with it, so that a module that was built from another table refuses it.
LAYOUT = zlib.crc32(repr([ENUMS, [(f.name, f.native) for f in _ALL_FIELDS]]).encode())


def _value(field: Field, prefix: str = "") -> str:
    source = prefix + field.source
    if field.native in ENUMS:
        return f"{field.native}[{source}]"
    return f"0 if (t := {source}) is None else t.data_ptr()" if "*" in field.native else source


def _packer(head: str, fields: Sequence[Field], values: Sequence[str]) -> Callable[..., bytes]:
    formats = {"double": "d", "uintptr_t": "Q"}
    layout = "".join("Q" if "*" in f.native else formats.get(f.native, "q") for f in fields)
    names: dict[str, Any] = {"pack": struct.Struct(layout).pack}
    names |= {kind: {name: n for n, name in enumerate(ENUMS[kind])} for kind in ENUMS}
    exec(f"{head}\n    return pack({', '.join(values)})", names)
    return names["packer"]


# pack_problem(problem, results)
pack_problem = _packer(
    """def packer(problem, results):
    q_side, d_side, pairing, fold = problem.q, problem.d, problem.pairing, problem.fold
    q_rows, d_rows = q_side.rows, d_side.rows
    q_at, d_at = q_rows.addressing(), d_rows.addressing()""",
    [Field("layout", "", "int64_t"), *NATIVE_SIDE_FIELDS, *NATIVE_SIDE_FIELDS, *PROBLEM_FIELDS],
    [
        str(LAYOUT),
        *(_value(field, prefix) for prefix in ("q_", "d_") for field in NATIVE_SIDE_FIELDS),
        *map(_value, PROBLEM_FIELDS),
    ],
)

# pack_gradients(upstream, pairs, out, kernels)
pack_gradients = _packer(
    "def packer(upstream, pairs, out, kernels):", GRADIENT_FIELDS, [*map(_value, GRADIENT_FIELDS)]
)


def repacker(problem: Problem, results: Results) -> Callable[[list[int]], bytes]:
    """Packs the same problem again, with the addresses that a `passes.Launch` is given."""
    packed = pack_problem(problem, results)
    at = [8 * _WORDS.index(name) for name in _REPEATED]
    unchanged = [packed[a + 8 : b] for a, b in zip([-8, *at], [*at, len(packed)], strict=True)]
    pack = struct.Struct("=" + "Q".join(f"{len(part)}s" for part in unchanged)).pack
    to_q, to_q_mask, to_d, to_d_mask, to_scores, rest = unchanged

    def repack(addresses: list[int]) -> bytes:
        q, d, q_mask, d_mask, scores = addresses
        return pack(to_q, q, to_q_mask, q_mask, to_d, d, to_d_mask, d_mask, to_scores, scores, rest)

    return repack
