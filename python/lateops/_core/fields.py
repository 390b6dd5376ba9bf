"""The one table of a problem's fields.

The torch ops' schema, the bytes that native code is given and the structs of csrc/fields.h all
come from it. After a change, run `make fields`.
"""

from typing import NamedTuple


class Field(NamedTuple):
    name: str
    source: str  # where Python has its value
    native: str  # its C++ type, always 8 bytes. A pointer's source is a tensor or None.
    schema: str | None = None  # its type in the torch ops, if they take it
    note: str = ""


# Of `side`, whose `rows` have the addressing `at`.
SIDE_FIELDS = (
    Field("values", "rows.values", "", "Tensor"),
    Field("first", "at.first", "uintptr_t", note="the address of the first row"),
    Field("addresses", "rows.addresses", "const char* const*", note="per item, for a table"),
    Field("offsets", "rows.offsets", "const int64_t*", "Tensor?", "null when padded"),
    Field("mask", "side.mask", "const uint8_t*", "Tensor?"),
    Field("weight", "side.weight", "const float*", "Tensor?"),
    Field("scale", "side.tables.scale", "const float*", note="per token, for rows of integers"),
    Field("centroid_ids", "side.tables.centroid_ids", "const uint16_t*"),
    Field("factors", "side.tables.factors", "const uint16_t*", note="bfloat16 [tokens, 2]"),
    Field("centroids", "side.tables.centroids", "const uint16_t*", note="float16 [K, dim]"),
    Field("levels", "side.tables.levels", "const float*"),
    Field("codec", "side.codec.name", "Codec", "str"),
    Field("count", "rows.count", "int64_t"),
    Field("length", "rows.length", "int64_t", "SymInt"),
    Field("tokens", "at.tokens", "int64_t"),
    Field("group_size", "at.group_size", "int64_t"),
    Field("group_stride", "at.group_stride", "int64_t", note="strides are in bytes"),
    Field("item_stride", "at.item_stride", "int64_t"),
    Field("row_stride", "at.row_stride", "int64_t"),
)

# Of `problem`, its `pairing` and `fold`, and the `results`.
PROBLEM_FIELDS = (
    Field("candidates", "pairing.candidates", "const int64_t*", "Tensor?"),
    Field("listed", "pairing.listed", "int64_t", "bool"),
    Field("slots", "pairing.slots", "int64_t"),
    Field("fold", "fold.name", "Fold", "str"),
    Field("width", "fold.width", "int64_t", note="values per (pair, query token)"),
    Field("mu", "fold.mu", "const float*", "Tensor?"),
    Field("sigma", "fold.sigma", "const float*", "Tensor?"),
    Field("thresholds", "fold.thresholds", "const float*", "Tensor?", "[q.tokens, kThresholds]"),
    Field("temperature", "fold.temperature", "double", "float"),
    Field("shift", "fold.shift", "double", "float"),
    Field("floor", "fold.floor", "double", "float"),
    Field("product", "problem.product.name", "Codec", "str", "what both sides are loaded as"),
    Field("dim", "problem.dim", "int64_t"),
    Field("normalize", "problem.normalize", "int64_t", "bool"),
    Field("per_token", "problem.per_token", "int64_t", "bool"),
    Field("empty_score", "problem.empty_score", "double", "float"),
    Field("scores", "results.scores", "float*", note="[pairs, width]; any result may be null"),
    Field("token_values", "results.token_values", "float*", note="[pairs, q.length, width]"),
    Field("winners", "results.winners", "uint16_t*", note="[pairs, q.length]"),
)

# Of the `upstream` gradient, the `pairs` of each document, and the gradients `out` and `kernels`.
GRADIENT_FIELDS = (
    Field(
        "upstream",
        "upstream",
        "const float*",
        note="[pairs] for a sparse pass unless per_token, else [pairs, q.length, width]",
    ),
    Field("pair_order", "pairs.order", "const int64_t*", note="with candidates only"),
    Field("pair_starts", "pairs.starts", "const int64_t*"),
    Field("q_values", "out.q", "void*", note="contiguous, in the side's codec; null if not wanted"),
    Field("q_weight", "out.q_weight", "float*"),
    Field("d_values", "out.d", "void*"),
    Field("d_weight", "out.d_weight", "float*"),
    Field("kernels", "kernels", "float*", note="[2, K]: mu, then sigma"),
)
