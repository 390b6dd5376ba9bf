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

// Up to 16 floats, looked up by shuffles.
template <int Entries>
struct Lookup {
  static constexpr int kVectors = whole_vectors(Entries);
  Vec entries[kVectors];  // repeated, if they are fewer than the lanes

  explicit Lookup(const float* from) {
    for (int n = 0; n < kVectors * kLanes; ++n) entries[n / kLanes][n % kLanes] = from[n % Entries];
  }
  LATEOPS_INLINE Lookup times(Vec factor) const {
    Lookup scaled = *this;
    LATEOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) scaled.entries[v] *= factor;
    return scaled;
  }
  // Entry index % Entries, for each lane.
  LATEOPS_INLINE Vec operator[](Bits index) const {
#if defined(__AVX512F__)
    return _mm512_maskz_permutexvar_ps(0xffff, __m512i(index), entries[0]);
#elif defined(__AVX2__)
    const Vec low = _mm256_permutevar8x32_ps(entries[0], __m256i(index));
    if constexpr (kVectors == 1) return low;
    const Vec high = _mm256_permutevar8x32_ps(entries[kVectors - 1], __m256i(index));
    return _mm256_blendv_ps(low, high, Vec(index << 28));
#elif defined(__aarch64__)
    const auto bytes = uint8x16_t(index % Entries * 0x04040404 + 0x03020100);
    auto part = [&](int v) LATEOPS_INLINED { return uint8x16_t(entries[v]); };
    if constexpr (kVectors == 1) return Vec(vqtbl1q_u8(part(0), bytes));
    else return Vec(vqtbl4q_u8(uint8x16x4_t{{part(0), part(1), part(2), part(3)}}, bytes));
#else
    const float* all = reinterpret_cast<const float*>(entries);
    index %= Entries;
    return Vec{all[index[0]], all[index[1]], all[index[2]], all[index[3]]};
#endif
  }
};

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
