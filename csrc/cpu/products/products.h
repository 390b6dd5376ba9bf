// A product multiplies 32-bit words lane by lane: one float, two bfloat16, a few codes or 32 signs.
//   add(sums, row word, query words)   adds the products to a vector of Sums
//   similarity(sums, excess, dim)      for integer sums; `excess` is what a row of zeros gave
#pragma once

#include "../codecs/codes.h"

namespace lateops::LATEOPS_ISA {

struct ProductDefaults {
  static constexpr int kTemporaries = 0;  // registers that `add` needs besides its operands
  static constexpr int kMostRows = 10;    // of a tile; more pointers would not fit the registers
  static constexpr bool kSharesLanes = true;  // whether a token may have several lanes
};

struct FloatProduct : ProductDefaults {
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

// The largest product is that of a code raised by 128 with -128.
static_assert(int64_t(255) * 128 * kMostDim <= INT32_MAX);

struct Int8Product : ProductDefaults {
#if defined(__aarch64__) && !defined(__ARM_FEATURE_DOTPROD)
  static constexpr int kTemporaries = 3;
#else
  static constexpr int kTemporaries = 1;
#endif
  static constexpr int kMostRows = 8;  // with more, GCC spills the sums
  using Sums = Ints;
  static LATEOPS_INLINE Ints similarity(Ints sums, Ints excess, int) { return sums - excess; }
  static LATEOPS_INLINE Ints add(Ints sums, Vec a, Vec b) {
#if defined(__AVX512VNNI__)
    // VNNI wants one side unsigned, so the row's codes are raised by 128.
    // In assembly, since GCC would do the xor on a scalar, which is then slow to broadcast.
    asm("vpxord %1, %0, %0" : "+v"(a) : "v"(Bits{} + 0x80808080));
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#elif defined(__AVXVNNI__)
    asm("vpxor %1, %0, %0" : "+x"(a) : "x"(Bits{} + 0x80808080));
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
#elif defined(__AVX512F__)
    return sums + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
    return sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
    return sums + Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif defined(__ARM_FEATURE_DOTPROD)
    return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(a), int8x16_t(b)));
#elif defined(__aarch64__)
    const int8x16_t x = int8x16_t(a), y = int8x16_t(b);
    const Bits pairs =
        Bits(vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y)));
    // Two products lie in [-32512, 32768]. They fit 16 bits less one, which joins the excess.
    return Ints(vpadalq_s16(int32x4_t(sums), int16x8_t(uint16x8_t(pairs) - 1)));
#else
    auto low = [](Vec x) { return Ints(Bits(x) << 16) >> 16; };
    return sums + low(a) * low(b) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
  }
};

// Four int8 in each word on every chip. No code is -128, so two products fit 16 bits.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__aarch64__)
using ByteProduct = Int8Product;
#else
struct ByteProduct : Int8Product {
  static constexpr int kTemporaries = 3;
  static LATEOPS_INLINE Ints add(Ints sums, Vec a, Vec b) {
#if defined(__AVX512F__)
    const __m512i x = __m512i(a), y = __m512i(b);
    const __m512i signed_y = _mm512_mask_sub_epi8(y, _mm512_movepi8_mask(x), __m512i{}, y);
    const Vec pairs = Vec(_mm512_maddubs_epi16(_mm512_abs_epi8(x), signed_y));
#elif defined(__AVX2__)
    const __m256i x = __m256i(a);
    const Vec pairs =
        Vec(_mm256_maddubs_epi16(_mm256_abs_epi8(x), _mm256_sign_epi8(__m256i(b), x)));
#else
    auto low = [](Vec x) { return Shorts(Bits(x) << 8 & 0xff00ff00) >> 8; };
    const Vec pairs = Vec(low(a) * low(b) + (Shorts(a) >> 8) * (Shorts(b) >> 8));
#endif
    return Int8Product::add(sums, pairs, Vec(Shorts{} + 1));
  }
};
#endif

}  // namespace lateops::LATEOPS_ISA
