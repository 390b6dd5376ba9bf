// A block's shape, and reductions across a warp.
#pragma once

#include <cstring>
#include <ptx.cuh>

#include "../problem.h"

namespace lateops::cuda {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr float kLargest = 3.4e38f;

template <class T>
LATEOPS_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}
template <class T>
LATEOPS_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

LATEOPS_DEVICE float not_a_number() { return as_float(0x7fc00000); }
LATEOPS_DEVICE float minus_infinity() { return as_float(0xff800000); }

LATEOPS_DEVICE int lane() { return thread_index() % 32; }
LATEOPS_DEVICE int warp() { return thread_index() / 32; }
// In a matrix fragment, quad g's four lanes hold row g, and the tth has columns 2t and 2t + 1.
LATEOPS_DEVICE int quad() { return lane() / 4; }
LATEOPS_DEVICE int place_in_quad() { return lane() % 4; }

// Every one of each `Lanes` neighbouring lanes gets their sum.
template <int Lanes>
LATEOPS_DEVICE float sum_across(float x) {
  LATEOPS_UNROLL
  for (int distance = 1; distance < Lanes; distance *= 2) x += shuffle(x, lane() ^ distance);
  return x;
}

// Each lane brings four structs of floats. A quad's tth lane gets its tth ones, combined.
template <class T, class Combine>
LATEOPS_DEVICE T scatter_over_quad(const T (&values)[4], Combine combine) {
  // Floats are selected one by one: selecting between structs would put them on the stack.
  auto trade = [&](T first, T second, int distance) {
    float kept[sizeof(T) / 4], given[sizeof(T) / 4];
    memcpy(kept, &first, sizeof(T)), memcpy(given, &second, sizeof(T));
    LATEOPS_UNROLL
    for (size_t n = 0; n < sizeof(T) / 4; ++n) {
      const float a = kept[n], b = given[n];
      kept[n] = lane() & distance ? b : a;
      given[n] = shuffle(lane() & distance ? a : b, lane() ^ distance);
    }
    memcpy(&first, kept, sizeof(T)), memcpy(&second, given, sizeof(T));
    return combine(first, second);
  };
  const T low = trade(values[0], values[1], 1), high = trade(values[2], values[3], 1);
  return trade(low, high, 2);
}

LATEOPS_DEVICE float inverse_norm(float squares) {
  return squares < kNormFloor * kNormFloor ? 1 / kNormFloor : fast_rsqrt(squares);
}

}  // namespace lateops::cuda
