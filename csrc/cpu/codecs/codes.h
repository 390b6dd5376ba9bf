// Codes: small integers, as the int8 product takes them.
#pragma once

#include "../vectors/simd.h"

namespace lateops::LATEOPS_ISA {

// Without a dot product of bytes, x86 multiplies pairs of int16 as fast, and cannot overflow.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__aarch64__)
using Code = int8_t;
#else
using Code = int16_t;
#endif
constexpr int kCodesPerWord = 4 / sizeof(Code), kCodesPerVector = kLanes * kCodesPerWord;

// A vector of codes from int8, of which `left` remain in the row. Zeros follow those.
LATEOPS_INLINE Vec codes_of_bytes(const char* bytes, int left) {
  using Given = int8_t __attribute__((vector_size(kCodesPerVector)));
  using Codes = Code __attribute__((vector_size(sizeof(Vec))));
  const Given given = load_up_to<Given>(bytes, left);
#if defined(__AVX512F__) && !defined(__AVX512VNNI__)
  return Vec(Codes(_mm512_cvtepi8_epi16(__m256i(given))));
#elif defined(__AVX2__) && !defined(__AVX512F__) && !defined(__AVXVNNI__)
  return Vec(Codes(_mm256_cvtepi8_epi16(__m128i(given))));
#else
  return Vec(__builtin_convertvector(given, Codes));
#endif
}

// A vector of codes of +1 and -1, from the lowest bits up.
LATEOPS_INLINE Vec codes_of_signs(uint64_t bits) {
#if defined(__AVX512VNNI__)
  return Vec(_mm512_mask_blend_epi8(bits, _mm512_set1_epi8(-1), _mm512_set1_epi8(1)));
#elif defined(__AVX512F__)
  return Vec(_mm512_mask_blend_epi16(bits, _mm512_set1_epi16(-1), _mm512_set1_epi16(1)));
#else
  if constexpr (kCodesPerWord == 2) {
    const Shorts own = Shorts((Bits{} + 0x20001) << Bits(2 * lane_numbers()));
    return Vec(((int16_t(bits) & own) == 0) | 1);
  }
  // The multiply moves bit n of a lane's four to its byte n.
  const Bits ones =
      ((uint32_t(bits) + Bits{}) >> Bits(4 * lane_numbers()) & 15) * 0x204081 & 0x01010101;
  return Vec(~(ones * 0xfe));
#endif
}

}  // namespace lateops::LATEOPS_ISA
