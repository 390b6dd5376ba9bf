// Inverse norms of rows, for cosines.
#pragma once

#include "../vectors/prefetch.h"
#include "../vectors/shuffles.h"
#include "../vectors/vector_math.h"
#include "rows.h"

namespace lateops::LATEOPS_ISA {

// Rows whose squares are summed side by side, to give the adder independent work.
constexpr int kNormRows = kLanes < 8 ? kLanes : 8;

LATEOPS_INLINE float inverse_norm(float squares) {
  return 1 / max(kNormFloor, __builtin_sqrtf(squares));
}

template <class Element>
LATEOPS_INLINE float inverse_norm(const char* row, int dim) {
  Vec squares{};
  read_row<Element>(row, dim, [&](int, Vec x) { squares += x * x; });
  return inverse_norm(sum_lanes(squares));
}

// For kNormRows rows, of which the last of `count` stands in for any that are missing.
template <class Element>
LATEOPS_INLINE void sum_squares(const char* const* rows, int count, int dim, Vec* squares,
                                Prefetch& prefetch) {
  const char* from[kNormRows];
  LATEOPS_UNROLL
  for (int r = 0; r < kNormRows; ++r) from[r] = rows[min(r, count - 1)];
  for_each_vector<Element>(dim, [&](int, auto read) LATEOPS_INLINED {
    prefetch.advance();
    LATEOPS_UNROLL
    for (int r = 0; r < kNormRows; ++r) {
      const Vec x = read(from[r]);
      squares[r] += x * x;
    }
  });
}

// How often inverse_norms advances its prefetch.
constexpr int norm_steps(int count, int dim) {
  return ceil_div(count, kNormRows) * whole_vectors(dim);
}

// Fills whole vectors of `out`, with zeros past `count`.
template <class Element>
void inverse_norms(const char* const* rows, int count, int dim, float* out, Prefetch& prefetch) {
  Prefetch ahead = prefetch;
  for (; count > 0; count -= kLanes, rows += kLanes, out += kLanes) {
    Vec squares[kLanes] = {};
    LATEOPS_UNROLL
    for (int r = 0; r < kLanes; r += kNormRows)
      if (r < count) sum_squares<Element>(rows + r, count - r, dim, squares + r, ahead);
    const Vec norms = max(splat(kNormFloor), sqrt(sum_runs<kLanes>(squares)));
    store(out, lane_numbers() < count ? 1 / norms : Vec{});
  }
  prefetch = ahead;
}

}  // namespace lateops::LATEOPS_ISA
