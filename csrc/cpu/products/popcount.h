// Bits against bits: the product counts the signs that differ.
#pragma once

#include "multiply.h"

namespace lateops::LATEOPS_ISA {

// The bits set in each byte, added to the sum of its word.
LATEOPS_INLINE Ints add_set_bits(Ints sums, Bits x) {
#if defined(__AVX2__)
  static constexpr uint8_t kSetInNibble[] = {0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4};
  const Vec table = repeat_words<4>(reinterpret_cast<const char*>(kSetInNibble));
  auto count = [&](Bits nibbles) LATEOPS_INLINED {
#ifdef __AVX512F__
    return Bits(_mm512_shuffle_epi8(__m512i(table), __m512i(nibbles & 0x0f0f0f0f)));
#else
    return Bits(_mm256_shuffle_epi8(__m256i(table), __m256i(nibbles & 0x0f0f0f0f)));
#endif
  };
  const Bits bytes = count(x) + count(x >> 4), ones = Bits{} + 0x01010101;
#ifdef __AVX512F__
  const __m512i pairs = _mm512_maddubs_epi16(__m512i(bytes), __m512i(ones));
  return sums + Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#else
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(bytes), __m256i(ones));
  return sums + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#endif
#elif defined(__ARM_FEATURE_DOTPROD)
  return Ints(vdotq_u32(uint32x4_t(sums), vcntq_u8(uint8x16_t(x)), vdupq_n_u8(1)));
#elif defined(__aarch64__)
  return Ints(vpadalq_u16(uint32x4_t(sums), vpaddlq_u8(vcntq_u8(uint8x16_t(x)))));
#else
  x -= x >> 1 & 0x55555555;
  x = (x & 0x33333333) + (x >> 2 & 0x33333333);
  x = (x + (x >> 4)) & 0x0f0f0f0f;
  x += x >> 8;
  return sums + Ints((x + (x >> 16)) & 0x3f);
#endif
}

struct SignProduct : ProductDefaults {
  static constexpr int kTemporaries = 5;
  // A row is a few words, so a taller tile or a fuller vector would save next to nothing.
  static constexpr int kMostRows = 4;
  static constexpr bool kSharesLanes = false;
  using Sums = Ints;
  static LATEOPS_INLINE Ints similarity(Ints sums, Ints, int dim) { return dim - 2 * sums; }
  static LATEOPS_INLINE Ints add(Ints sums, Vec a, Vec b) {
    return add_set_bits(sums, Bits(a) ^ Bits(b));
  }
};

// For chips with VPOPCNTDQ. That cuts across the instruction sets, so it is in assembly.
#ifdef __AVX512VNNI__
struct PopcountProduct : SignProduct {
  static LATEOPS_INLINE Ints add(Ints sums, Vec a, Vec b) {
    Ints differing = Ints(a) ^ Ints(b);
    asm("vpopcntd %0, %0" : "+v"(differing));
    return sums + differing;
  }
};
#else
using PopcountProduct = SignProduct;
#endif

// Gives one row of sums: the least of all the rows'. To store each row's and read it again for the
// maximum would take longer than the product.
template <class Product, int Vectors>
void least_sums(const Operands& o, int rows, Prefetch& prefetch) {
  constexpr int kRows = tile_rows(Vectors, Product::kTemporaries + Vectors, Product::kMostRows);
  Prefetch ahead = prefetch;
  Ints least[Vectors];
  LATEOPS_UNROLL
  for (int v = 0; v < Vectors; ++v) least[v] = Ints{} + INT32_MAX;
  for (int first = 0; first < rows; first += kRows) {
    const char* from[kRows];  // the last row stands in for any that are missing
    LATEOPS_UNROLL
    for (int r = 0; r < kRows; ++r) from[r] = o.rows[min(first + r, rows - 1)];
    Ints sums[kRows][Vectors] = {};
    const Vec* panel = o.panel;
    int64_t at = 0;
    do {
      ahead.advance();
      LATEOPS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec words = repeat_words<1>(from[r] + at);
        LATEOPS_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = Product::add(sums[r][v], words, panel[v]);
      }
      panel += Vectors;
    } while ((at += 4) < 4 * o.steps);
    LATEOPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      LATEOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) least[v] = min(least[v], sums[r][v]);
    }
  }
  LATEOPS_UNROLL
  for (int v = 0; v < Vectors; ++v) o.out[v] = Vec(least[v]);
  prefetch = ahead;
}

template <class Product>
void multiply_nearest(const Operands& o, int rows, Panel panel, Prefetch& prefetch) {
  with_vectors(panel.width,
               [&]<int Vectors>() { least_sums<Product, Vectors>(o, rows, prefetch); });
}

}  // namespace lateops::LATEOPS_ISA
