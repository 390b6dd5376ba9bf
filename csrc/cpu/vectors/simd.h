// Vector types, loads and stores. The kernels are written on the compiler's generic vectors, which
// become SSE2, AVX2, AVX-512 or NEON. Every intrinsic has a generic form beside it.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "../../problem.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define LATEOPS_INLINED __attribute__((always_inline))  // for lambdas
#define LATEOPS_UNROLL _Pragma("GCC unroll 16")

namespace lateops::LATEOPS_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Octets = uint8_t __attribute__((vector_size(kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = __builtin_inff();

template <class T>
LATEOPS_INLINE T min(T a, T b) {
  return b < a ? b : a;
}
// For floats this is the max instruction's rule: b wins when either is NaN.
template <class T>
LATEOPS_INLINE T max(T a, T b) {
  return a > b ? a : b;
}
template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}
constexpr int whole_vectors(int64_t floats) { return int(ceil_div<int64_t>(floats, kLanes)); }

// Users' tensors may have any alignment.
template <class T = Vec>
LATEOPS_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
LATEOPS_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

LATEOPS_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// The first `bytes` of a T, then zeros. Nothing past them is read.
template <class T = Vec>
LATEOPS_INLINE T load_part(const void* from, int bytes) {
  if constexpr (sizeof(T) <= sizeof(Vec)) {
#if defined(__AVX512F__)
    const __m512i part = _mm512_maskz_loadu_epi8(bytes < 64 ? (1ull << bytes) - 1 : ~0ull, from);
    return load<T>(&part);
#elif defined(__AVX2__)
    if (bytes % 4 == 0) {
      const auto* words = static_cast<const float*>(from);
      const __m256 part = _mm256_maskload_ps(words, __m256i(lane_numbers() < bytes / 4));
      return load<T>(&part);
    }
#endif
  }
  T value{};
  std::memcpy(&value, from, bytes);
  return value;
}

// A whole T, unless fewer bytes are `left`.
template <class T = Vec>
LATEOPS_INLINE T load_up_to(const void* from, int left) {
  return left < int(sizeof(T)) ? load_part<T>(from, left) : load<T>(from);
}

template <class T>
LATEOPS_INLINE void store_part(void* to, T value, int bytes) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) <= sizeof(Vec)) {
    __m512i whole{};
    store(&whole, value);
    return _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, whole);
  }
#endif
  std::memcpy(to, &value, bytes);
}

LATEOPS_INLINE Vec splat(float x) { return x - Vec{}; }

// One, two or four 32-bit words, over and over.
template <int Words>
LATEOPS_INLINE Vec repeat_words(const char* from) {
  if constexpr (Words == 1) return Vec(load<uint32_t>(from) + Bits{});
  if constexpr (Words == 2) return Vec(load<uint64_t>(from) + Longs{});
#if defined(__AVX512F__)
  return _mm512_maskz_broadcast_f32x4(0xffff, load<__m128>(from));
#elif defined(__AVX2__)
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
#else
  return load(from);
#endif
}

inline int count_nonzero(const uint8_t* bytes, int count) {
  constexpr uint64_t kOnes = 0x0101010101010101, kLow = 0x7f * kOnes;
  int found = 0, n = 0;
  for (; n + 8 <= count; n += 8) {
    const uint64_t x = load<uint64_t>(bytes + n);
    found += ((((x & kLow) + kLow) | x) >> 7 & kOnes) * kOnes >> 56;
  }
  for (; n < count; ++n) found += bytes[n] != 0;
  return found;
}

}  // namespace lateops::LATEOPS_ISA
