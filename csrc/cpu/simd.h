// Vector types and conversions. Outside this file, products.h and exp2, the kernels are written on
// the compiler's generic vectors, which become SSE2, AVX2, AVX-512 or NEON.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "../problem.h"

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
#ifdef __AVX512F__
  const __m512i part = _mm512_maskz_loadu_epi8(bytes < 64 ? (1ull << bytes) - 1 : ~0ull, from);
  return load<T>(&part);
#else
#ifdef __AVX2__
  if (bytes % 4 == 0) {
    const auto* words = static_cast<const float*>(from);
    const __m256 part = _mm256_maskload_ps(words, __m256i(lane_numbers() < bytes / 4));
    return load<T>(&part);
  }
#endif
  T value{};
  std::memcpy(&value, from, bytes);
  return value;
#endif
}

template <class T>
LATEOPS_INLINE void store_part(void* to, T value, int bytes) {
#ifdef __AVX512F__
  __m512i whole{};
  store(&whole, value);
  _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, whole);
#else
  std::memcpy(to, &value, bytes);
#endif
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

// Lane n is the sum of vector n's lanes.
template <int Count = kLanes>
LATEOPS_INLINE Vec sum_lanes_of_each(const Vec* vectors) {
  if constexpr (Count == 1) return *vectors;
  else
    return add_neighbours(sum_lanes_of_each<Count / 2>(vectors),
                          sum_lanes_of_each<Count / 2>(vectors + Count / 2));
}

LATEOPS_INLINE Vec sqrt(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  LATEOPS_UNROLL
  for (int n = 0; n < kLanes; ++n) x[n] = __builtin_sqrtf(x[n]);
  return x;
#endif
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

LATEOPS_INLINE Bits widen(Halves x) {
#if defined(__AVX512F__)
  return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Bits);
#endif
}

LATEOPS_INLINE Vec from_float16(Halves x) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(x));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(x));
#elif defined(__aarch64__)
  return vcvt_f32_f16(float16x4_t(x));
#else
  const Bits wide = widen(x), magnitude = wide & 0x7fff;
  const Vec subnormal = __builtin_convertvector(Ints(magnitude), Vec) * 0x1p-24f;
  const Bits normal = (magnitude << 13) + ((127 - 15) << 23);
  const Bits finite = magnitude < 0x400 ? Bits(subnormal) : normal;
  return Vec((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (wide & 0x8000) << 16);
#endif
}

LATEOPS_INLINE Halves to_float16(Vec x) {
#if defined(__AVX512F__)
  return Halves(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return Halves(vcvt_f16_f32(x));
#else
  const Bits magnitude = Bits(x) & 0x7fffffff;
  // Adding 0.5 makes the float unit round to a multiple of 2^-24, which is a subnormal's step.
  const Bits subnormal = Bits(Vec(magnitude) + 0.5f) - Bits(splat(0.5f));
  const Bits normal = (magnitude + 0xfff + (magnitude >> 13 & 1) - ((127 - 15) << 23)) >> 13;
  Bits half = Vec(magnitude) < 0x1p-14f ? subnormal : normal;
  half = Vec(magnitude) >= 65536.0f ? 0x7c00 : half;
  return __builtin_convertvector((x != x ? 0x7e00 : half) | (Bits(x) >> 16 & 0x8000), Halves);
#endif
}

// Far-off kernels give subnormal slopes, on which x86 chips are up to a hundred times slower.
struct FlushSubnormals {
#ifdef __SSE2__
  const unsigned before = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(before); }
#endif
};

}  // namespace lateops::LATEOPS_ISA
