// Sums across lanes, and transposes.
#pragma once

#include "simd.h"

namespace lateops::LATEOPS_ISA {

template <class Pick, size_t... Lane>
LATEOPS_INLINE Vec shuffle(Vec a, Vec b, Pick pick, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick{}(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{pick(Lane)...});
#endif
}
// Lane n of the result is lane pick(n) of a and b laid end to end.
template <class Pick>
LATEOPS_INLINE Vec shuffle(Vec a, Vec b, Pick pick) {
  return shuffle(a, b, pick, std::make_index_sequence<kLanes>{});
}

template <int Distance = kLanes / 2>
LATEOPS_INLINE float sum_lanes(Vec x) {
  x += shuffle(x, x, [](int n) { return n ^ Distance; });
  if constexpr (Distance > 1) return sum_lanes<Distance / 2>(x);
  return x[0];
}

// The sums of lanes 0 and 1, 2 and 3 and so on, of a and then of b.
template <class T>
LATEOPS_INLINE T add_neighbours(T a, T b) {
  return T(shuffle(Vec(a), Vec(b), [](int n) { return 2 * n; })) +
         T(shuffle(Vec(a), Vec(b), [](int n) { return 2 * n + 1; }));
}

// Lane n is the sum of the nth run of lanes, in `Run` vectors laid end to end. Those past the
// first `Given` count as zeros.
template <int Run, int Given = Run, class T>
LATEOPS_INLINE T sum_runs(const T* vectors) {
  constexpr int kHalf = Run / 2;
  if constexpr (Run == 1) return *vectors;
  else if constexpr (Given <= kHalf) return add_neighbours(sum_runs<kHalf, Given>(vectors), T{});
  else
    return add_neighbours(sum_runs<kHalf>(vectors),
                          sum_runs<kHalf, Given - kHalf>(vectors + kHalf));
}

// A square transpose, as log2(kLanes) perfect shuffles.
LATEOPS_INLINE void transpose(Vec (&rows)[kLanes]) {
  LATEOPS_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
    LATEOPS_UNROLL
    for (int n = 0; n < kLanes / 2; ++n) {
      const Vec a = rows[n], b = rows[n + kLanes / 2];
      zipped[2 * n] = shuffle(a, b, [](int i) { return i / 2 + i % 2 * kLanes; });
      zipped[2 * n + 1] = shuffle(a, b, [](int i) { return (i + kLanes) / 2 + i % 2 * kLanes; });
    }
    LATEOPS_UNROLL
    for (int n = 0; n < kLanes; ++n) rows[n] = zipped[n];
  }
}

}  // namespace lateops::LATEOPS_ISA
