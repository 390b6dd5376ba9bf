// Reading and writing one token's row in any dtype. A float row is padded with zeros to whole
// vectors.
#pragma once

#include "simd.h"

namespace lateops::LATEOPS_ISA {

struct Float32 {
  using Stored = Vec;
  static LATEOPS_INLINE Vec decode(Vec x) { return x; }
  static LATEOPS_INLINE Vec encode(Vec x) { return x; }
};

struct Float16 {
  using Stored = Halves;
  static LATEOPS_INLINE Vec decode(Halves x) { return from_float16(x); }
  static LATEOPS_INLINE Halves encode(Vec x) { return to_float16(x); }
};

struct BFloat16 {
  using Stored = Halves;
  static LATEOPS_INLINE Vec decode(Halves x) { return Vec(widen(x) << 16); }
  static LATEOPS_INLINE Halves encode(Vec x) {
    const Bits nearest_even = (Bits(x) + 0x7fff + (Bits(x) >> 16 & 1)) >> 16;
    return __builtin_convertvector(x != x ? 0x7fc0 : nearest_even, Halves);
  }
};

template <class Element>
constexpr int kElementBytes = sizeof(typename Element::Stored) / kLanes;

template <class Body>
LATEOPS_INLINE auto with_element(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat16) return body(Float16{});
  if (dtype == Dtype::kBFloat16) return body(BFloat16{});
  return body(Float32{});
}

// Calls use(n, the row's nth vector as floats).
template <class Element, class Use>
LATEOPS_INLINE void read_row(const char* row, int dim, Use use) {
  using Stored = typename Element::Stored;
  const int full = dim / kLanes, rest = dim % kLanes * kElementBytes<Element>;
  for (int n = 0; n < full; ++n) use(n, Element::decode(load<Stored>(row + n * sizeof(Stored))));
  if (rest) use(full, Element::decode(load_part<Stored>(row + full * sizeof(Stored), rest)));
}

// Stores make(n) as the row's nth vector.
template <class Element, class Make>
LATEOPS_INLINE void write_row(char* row, int dim, Make make) {
  using Stored = typename Element::Stored;
  const int full = dim / kLanes, rest = dim % kLanes * kElementBytes<Element>;
  for (int n = 0; n < full; ++n) store(row + n * sizeof(Stored), Element::encode(make(n)));
  if (rest) {
    const Stored last = Element::encode(make(full));
    std::memcpy(row + full * sizeof(Stored), &last, rest);
  }
}

template <class Element>
LATEOPS_INLINE void copy_as_floats(const char* row, int dim, float scale, Vec* to) {
  read_row<Element>(row, dim, [&](int n, Vec x) { to[n] = x * scale; });
}

// Several rows at once give the adder independent sums.
template <class Element, int Rows>
LATEOPS_INLINE void inverse_norms_of(const char* const* rows, int dim, float* out) {
  using Stored = typename Element::Stored;
  Vec squares[Rows] = {};
  auto add = [&](auto read) __attribute__((always_inline)) {
    LATEOPS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec x = Element::decode(read(rows[r]));
      squares[r] += x * x;
    }
  };
  const int full = dim / kLanes * sizeof(Stored), rest = dim % kLanes * kElementBytes<Element>;
  for (int at = 0; at < full; at += sizeof(Stored))
    add([&](const char* row) { return load<Stored>(row + at); });
  if (rest) add([&](const char* row) { return load_part<Stored>(row + full, rest); });
  LATEOPS_UNROLL
  for (int r = 0; r < Rows; ++r)
    out[r] = 1 / max(kNormFloor, __builtin_sqrtf(sum_lanes(squares[r])));
}

template <class Element>
LATEOPS_INLINE float inverse_norm(const char* row, int dim) {
  float result;
  inverse_norms_of<Element, 1>(&row, dim, &result);
  return result;
}

template <class Element>
void inverse_norms(const char* const* rows, int count, int dim, float* out) {
  int r = 0;
  for (; r + 6 <= count; r += 6) inverse_norms_of<Element, 6>(rows + r, dim, out + r);
  for (; r < count; ++r) out[r] = inverse_norm<Element>(rows[r], dim);
}

// Turns the gradient of a normalised row into that of the row itself: (g - unit (unit . g)) / |x|.
// Below the floor the row was only scaled, so nothing is projected out.
LATEOPS_INLINE float radial_part(float unit_dot_gradient, float inverse_norm) {
  return inverse_norm < 1 / kNormFloor ? unit_dot_gradient : 0;
}

}  // namespace lateops::LATEOPS_ISA
