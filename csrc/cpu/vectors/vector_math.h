// sqrt, exp2 and log on vectors, to about two units in the last place. All keep NaN.
#pragma once

#include "simd.h"

namespace lateops::LATEOPS_ISA {

// Far-off kernels give subnormal slopes, on which x86 chips are up to a hundred times slower.
struct [[maybe_unused]] FlushSubnormals {
#ifdef __SSE2__
  const unsigned before = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(before); }
#endif
};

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

// Powers of two below this become 0, so that no subnormal is ever made.
constexpr float kLowest = -125.0f;

// Whether exp2(x) is 0 in every lane.
LATEOPS_INLINE bool exp2_vanishes(Vec x) {
#if defined(__AVX512F__)
  return !_mm512_cmp_ps_mask(x, splat(kLowest), _CMP_NLT_UQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Vec(x < kLowest)) == 0xff;
#else
  const Longs below = Longs(x < kLowest);
  return !~(below[0] & below[1]);
#endif
}

// For x below 128.
LATEOPS_INLINE Vec exp2(Vec x) {
#ifdef __AVX512F__
  const Vec f = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#else
  // Adding 1.5 * 2^23 leaves the nearest integer in the low mantissa bits.
  const Vec clamped = max(splat(kLowest), x), shifted = clamped + 0x1.8p23f;
  const Vec f = clamped - (shifted - 0x1.8p23f);
#endif
  // Minimax for 2^f on [-0.5, 0.5], held to exactly 1 at 0.
  Vec power = f * 1.32647087e-3f + 9.67151113e-3f;
  power = power * f + 5.55073395e-2f;
  power = power * f + 2.40222424e-1f;
  power = power * f + 6.93147004e-1f;
  power = power * f + 1.0f;
#ifdef __AVX512F__
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(kLowest), _CMP_NLT_UQ), power, x - f);
#else
  return x < kLowest ? Vec{} : power * Vec((Bits(shifted) + 127) << 23);
#endif
}

// For x that is not negative.
LATEOPS_INLINE Vec log(Vec x) {
  const Ints tiny = x < 0x1p-126f;
  const Bits bits = Bits(tiny ? x * 0x1p24f : x);
  // x = m * 2^e with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh((m - 1) / (m + 1)).
  const Ints e = Ints(bits - 0x3f3504f3) >> 23;
  const Vec m = Vec(bits - (Bits(e) << 23));
  const Vec z = (m - 1.0f) / (m + 1.0f), zz = z * z;
  const Vec series = (((zz * (2.0f / 9) + 2.0f / 7) * zz + 2.0f / 5) * zz + 2.0f / 3) * zz + 2.0f;
  const Vec result = __builtin_convertvector(e - (tiny & 24), Vec) * (1 / kLog2e) + z * series;
  return x == 0 ? splat(-kInfinity) : x < kInfinity ? result : x;
}

}  // namespace lateops::LATEOPS_ISA
