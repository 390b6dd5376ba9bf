// The dtypes. An element says how a vector of floats is stored.
#pragma once

#include "../vectors/simd.h"

namespace lateops::LATEOPS_ISA {

LATEOPS_INLINE Bits widen(Halves x) {
#if defined(__AVX512F__)
  return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Bits);
#endif
}

LATEOPS_INLINE Bits widen(Octets x) {
#if defined(__AVX512F__)
  return Bits(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(x)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(&x))));
#elif defined(__aarch64__)
  return widen(Halves(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(&x))))));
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

struct Float64 {
  using Stored = double __attribute__((vector_size(8 * kLanes)));
  static LATEOPS_INLINE Vec decode(const Stored& x) { return __builtin_convertvector(x, Vec); }
  static LATEOPS_INLINE Stored encode(Vec x) { return __builtin_convertvector(x, Stored); }
};

// e4m3fn: an exponent of four bits with a bias of 7, no infinities, and one NaN of each sign.
struct Float8 {
  using Stored = Octets;
  static LATEOPS_INLINE Vec decode(Octets x) {
    const Bits wide = widen(x);
    const Ints magnitude = Ints(wide & 0x7f);
    const Ints subnormal = Ints(__builtin_convertvector(magnitude, Vec) * 0x1p-9f);
    const Ints finite = magnitude < 8 ? subnormal : (magnitude << 20) + ((127 - 7) << 23);
    return Vec(Bits(magnitude == 0x7f ? 0x7fc00000 : finite) | (wide & 0x80) << 24);
  }
};

struct Int8 {
  using Stored = Octets;
  static LATEOPS_INLINE Vec decode(Octets x) {
    return __builtin_convertvector(Ints(widen(x ^ 0x80)) - 128, Vec);
  }
};

// Floats that have no more precision than the element.
template <class Element>
struct Rounded : Float32 {
  static LATEOPS_INLINE Vec encode(Vec x) { return Element::decode(Element::encode(x)); }
};

template <class Element>
constexpr int kElementBytes = sizeof(typename Element::Stored) / kLanes;

}  // namespace lateops::LATEOPS_ISA
