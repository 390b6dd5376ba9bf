"""Prints csrc/fields.h from the table in lateops/_core/fields.py. `make fields` runs it."""

from collections.abc import Sequence

from lateops._backends.native import ENUMS, LAYOUT, NATIVE_SIDE_FIELDS
from lateops._core import limits
from lateops._core.fields import GRADIENT_FIELDS, PROBLEM_FIELDS, Field

ENUM_WORDS = {"bfloat16": "BFloat16", "logsumexp": "LogSumExp"}


def enum(name: str) -> str:
    words = (ENUM_WORDS.get(word, word.title().replace("_", "")) for word in ENUMS[name])
    return f"enum class {name} : int64_t {{\n" + "".join(f"  k{w},\n" for w in words) + "};"


def members(fields: Sequence[Field]) -> str:
    return "\n".join(f"  {f.native} {f.name};" + (f.note and f"  // {f.note}") for f in fields)


def offsets(struct: str, fields: Sequence[Field], first_word: int = 0) -> str:
    lines = [
        f"static_assert(offsetof({struct}, {field.name}) == {8 * word});"
        for word, field in enumerate(fields, first_word)
    ]
    size = 8 * (first_word + len(fields))
    return "\n".join([*lines, f"static_assert(sizeof({struct}) == {size});"])


def header() -> str:
    return f"""// Written by `make fields` from python/lateops/_core/fields.py. Do not edit.
// clang-format off
#pragma once

#include <cstddef>
#include <cstdint>

namespace lateops {{

constexpr int64_t kLayout = {LAYOUT};
constexpr int kMostDim = {limits.MAX_DIM};
constexpr int kMostKernels = {limits.MAX_KERNELS};
constexpr int kThresholds = {limits.THRESHOLDS};
constexpr float kNormFloor = {limits.NORM_FLOOR}f;

{enum("Codec")}

{enum("Fold")}

struct SideFields {{
{members(NATIVE_SIDE_FIELDS)}
}};

template <class Side>
struct ProblemFields {{
  int64_t layout;
  Side q, d;
{members(PROBLEM_FIELDS)}
}};

struct GradientFields {{
{members(GRADIENT_FIELDS)}
}};

{offsets("SideFields", NATIVE_SIDE_FIELDS)}
{offsets("ProblemFields<SideFields>", PROBLEM_FIELDS, 1 + 2 * len(NATIVE_SIDE_FIELDS))}
{offsets("GradientFields", GRADIENT_FIELDS)}

}}  // namespace lateops"""


if __name__ == "__main__":
    print(header())
