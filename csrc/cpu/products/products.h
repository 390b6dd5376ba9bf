// A product multiplies 32-bit words lane by lane: one float, two bfloat16 or four int8 in each.
// add(sums, row word, query words) adds the products to a vector of Sums.
#pragma once

#include "../vectors/simd.h"

namespace lateops::LATEOPS_ISA {

struct FloatProduct {
  static constexpr int kTemporaries = 0;
  using Sums = Vec;
  static LATEOPS_INLINE Vec add(Vec sums, Vec a, Vec b) { return sums + a * b; }
};

#ifdef __AVX512BF16__
constexpr bool kHasBFloat16Product = true;
struct BFloat16Product : FloatProduct {
  static LATEOPS_INLINE Vec add(Vec sums, Vec a, Vec b) {
    return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
  }
};
#else
constexpr bool kHasBFloat16Product = false;
using BFloat16Product = FloatProduct;
#endif

// Codes lie in [-127, 127], so two products fit 16 bits.
struct Int8Product {
  // Registers that `add` needs besides its operands.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
  static constexpr int kTemporaries = 1;
#else
  static constexpr int kTemporaries = 3;
#endif
  using Sums = Ints;
  static LATEOPS_INLINE Ints add(Ints sums, Vec a, Vec b) {
#if defined(__AVX512VNNI__)
    // VNNI wants one side unsigned, so the row's codes are raised by 128. QueryLanes has the
    // excess. In assembly, since GCC would do the xor on a scalar, which is then slow to broadcast.
    asm("vpxord %1, %0, %0" : "+v"(a) : "v"(Bits{} + 0x80808080));
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#elif defined(__AVXVNNI__)
    asm("vpxor %1, %0, %0" : "+x"(a) : "x"(Bits{} + 0x80808080));
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
#elif defined(__AVX512F__)
    const __m512i x = __m512i(a), y = __m512i(b);
    const __m512i signed_y = _mm512_mask_sub_epi8(y, _mm512_movepi8_mask(x), __m512i{}, y);
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(x), signed_y);
    return sums + Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
    const __m256i x = __m256i(a);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(x), _mm256_sign_epi8(__m256i(b), x));
    return sums + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#elif defined(__ARM_FEATURE_DOTPROD)
    return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(a), int8x16_t(b)));
#elif defined(__aarch64__)
    const int8x16_t x = int8x16_t(a), y = int8x16_t(b);
    const int16x8_t pairs =
        vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
    return Ints(vpadalq_s16(int32x4_t(sums), pairs));
#else
    using Shorts = int16_t __attribute__((vector_size(sizeof(Vec))));
    auto low = [](Vec x) { return Shorts(Bits(x) << 8 & 0xff00ff00) >> 8; };
    const Ints pairs = Ints(low(a) * low(b) + (Shorts(a) >> 8) * (Shorts(b) >> 8));
    return sums + (pairs >> 16) + (Ints(Bits(pairs) << 16) >> 16);
#endif
  }
};

// Bits, lowest first, as int8 codes of +1 and -1: one vector of them from sizeof(Vec) / 8 bytes.
LATEOPS_INLINE Vec expand_signs(uint64_t bits) {
#ifdef __AVX512F__
  return Vec(_mm512_mask_blend_epi8(bits, _mm512_set1_epi8(-1), _mm512_set1_epi8(1)));
#else
  // The multiply moves bit n of a lane's four to its byte n.
  const Bits ones =
      ((uint32_t(bits) + Bits{}) >> Bits(4 * lane_numbers()) & 15) * 0x204081 & 0x01010101;
  return Vec(~(ones * 0xfe));
#endif
}

}  // namespace lateops::LATEOPS_ISA
