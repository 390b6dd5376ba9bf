// Staging: copies a few rows from their codec into the form that is multiplied. The passes reach a
// codec only through its Stages, so they are compiled once for all.
#pragma once

#include "../errors.h"
#include "codecs.h"

namespace lateops::LATEOPS_ISA {

// Row r is of token first_token + positions[r].
struct Block {
  const char* const* rows;
  const int* positions;
  int64_t first_token;
  int count;

  LATEOPS_INLINE int64_t token(int r) const { return first_token + positions[r]; }
};

// Row r goes to `to + r * stride`. It may write up to one vector past the last row.
using Stage = void (*)(const Side&, int dim, Block, Vec* to, int stride);

// Room for staging any one row.
using RowSpace = Vec[whole_vectors(kMostDim) + 1];

LATEOPS_INLINE void stage_row(Stage stage, const Side& side, int dim, const char* row,
                              int64_t token, Vec* to) {
  const int position = 0;
  stage(side, dim, {&row, &position, token, 1}, to, 0);
}

template <class Policy, class To>
void stage_floats(const Side& side, int dim, Block block, Vec* to, int stride) {
  constexpr int kRowsAhead = 8;  // they take longer to stage than a miss of the second cache does
  const Side own = side;         // so that the stores below cannot change it
  const Policy codec(own, dim);
  for (int r = 1; r < min(kRowsAhead, block.count); ++r) codec.approach(block.token(r));
  for (int r = 0; r < block.count; ++r, to += stride) {
    if (r + kRowsAhead < block.count) codec.approach(block.token(r + kRowsAhead));
    codec.template floats<To>(
        block.rows[r], block.token(r), [to](int64_t k, Vec x) LATEOPS_INLINED {
          store(reinterpret_cast<char*>(to) + k * kElementBytes<To>, To::encode(x));
        });
  }
}

template <class Policy>
void stage_codes(const Side& side, int dim, Block block, Vec* to, int stride) {
  const Policy codec(side, dim);
  for (int r = 0; r < block.count; ++r) codec.codes(block.rows[r], to + r * stride);
}

template <class Policy>
void stage_signs(const Side& side, int dim, Block block, Vec* to, int stride) {
  const Policy codec(side, dim);
  for (int r = 0; r < block.count; ++r, to += stride)
    codec.signs(block.rows[r], [&](int k, uint64_t bits) LATEOPS_INLINED {
      store(reinterpret_cast<char*>(to) + k / 8, bits);
    });
}

// Pads the last word, which would otherwise reach past the row.
template <int ElementBits>
void stage_unchanged(const Side&, int dim, Block block, Vec* to, int stride) {
  const int bytes = ceil_div(dim * ElementBits, 8);
  for (int r = 0; r < block.count; ++r)
    for (int at = 0, v = r * stride; at < bytes; at += sizeof(Vec))
      to[v++] = load_up_to(block.rows[r] + at, bytes - at);
}

template <class Element>
void write_floats(const Vec* floats, int dim, char* to) {
  write_row<Element>(to, dim, [&](int v, auto) { return floats[v]; });
}

// The instruction flushes subnormals, as the bfloat16 product does anyway.
struct StagedBFloat16 : BFloat16 {
#ifdef __AVX512BF16__
  static LATEOPS_INLINE Halves encode(Vec x) { return Halves(_mm512_cvtneps_pbh(x)); }
#endif
};

// A codec's functions. What it cannot be turned into is null.
struct Stages {
  int bits;
  Stage unchanged;
  Stage as_float32, as_float16, as_bfloat16;
  Stage rounded_to_float16, rounded_to_bfloat16;  // and held as floats
  Stage as_codes, as_signs;
  void (*expect)(const Side&, int64_t token, int count);
  void (*write_gradient)(const Vec* floats, int dim, char* to);

  int row_bytes(int dim) const { return ceil_div(dim * bits, 8); }
};

template <class Policy>
constexpr Stages kStages = [] {
  Stages stages{.bits = Policy::kBits,
                .unchanged = stage_unchanged<Policy::kBits>,
                .as_float32 = stage_floats<Policy, Float32>,
                .as_float16 = stage_floats<Policy, Float16>,
                .as_bfloat16 = stage_floats<Policy, StagedBFloat16>,
                .rounded_to_float16 = stage_floats<Policy, Rounded<Float16>>,
                .rounded_to_bfloat16 = stage_floats<Policy, Rounded<BFloat16>>,
                .expect = Policy::expect};
  if constexpr (requires { &Policy::codes; }) stages.as_codes = stage_codes<Policy>;
  if constexpr (Policy::kBits == 1) stages.as_signs = stage_signs<Policy>;
  if constexpr (requires { typename Policy::Gradient; })
    stages.write_gradient = write_floats<typename Policy::Gradient>;
  return stages;
}();

inline const Stages& stages_of(Codec codec) {
  switch (codec) {
    case Codec::kFloat32:
      return kStages<Trainable<Float32>>;
    case Codec::kFloat16:
      return kStages<Trainable<Float16>>;
    case Codec::kBFloat16:
      return kStages<Trainable<BFloat16>>;
    case Codec::kFloat64:
      return kStages<Trainable<Float64>>;
    case Codec::kFloat8:
      return kStages<Floats<Float8>>;
    case Codec::kInt8:
      return kStages<Integers>;
    case Codec::kBits:
      return kStages<SignBits<false>>;
    case Codec::kOffsetBits:
      return kStages<SignBits<false, 0x80>>;
    case Codec::kLowFirstBits:
      return kStages<SignBits<true>>;
    case Codec::kResidual4:
      return kStages<Residuals<4>>;
    case Codec::kResidual2:
      return kStages<Residuals<2>>;
  }
  refuse("this codec");
}

}  // namespace lateops::LATEOPS_ISA
