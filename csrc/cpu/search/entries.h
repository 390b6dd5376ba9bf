// How a sketch's entry and its centroid's row of the table become keys, whose running maximum gives
// each query token's term. A row is 32 bytes on every chip, so two share a cache line.
//
// A row is held in one or two parts. Query tokens are laid out so that a shift and a mask take
// consecutive ones out of a part. Element j of word n of part p is the token
//   (p * kPerWord + j) * kWords + n.
#pragma once

#include "../vectors/simd.h"
#include "request.h"

namespace lateops::LATEOPS_ISA::search {

constexpr int kRowBytes = 32, kWords = kLanes < 8 ? kLanes : 8, kParts = kRowBytes / (4 * kWords);
constexpr int kTopLevel = 127, kTopGain = 255, kTopSign = 127;

using PartBytes = uint8_t __attribute__((vector_size(4 * kWords)));
using PartShorts = int16_t __attribute__((vector_size(4 * kWords)));
using PartBits = uint32_t __attribute__((vector_size(4 * kWords)));
using PartInts = int32_t __attribute__((vector_size(4 * kWords)));
using PartFloats = float __attribute__((vector_size(4 * kWords)));

LATEOPS_INLINE PartFloats as_floats(PartInts x) { return __builtin_convertvector(x, PartFloats); }

// A byte is broadcast as it loads, where a wider number would pass through a scalar register.
LATEOPS_INLINE PartShorts gain_of(const Sketches& s, int64_t entry) {
  return PartShorts(s.gains[entry] + PartBytes{}) & 0xff;
}

// For tokens of one length, without signs: a load and a bytewise maximum for 32 query tokens.
struct EvenEntries {
  using Keys = PartBytes;
  static constexpr int kPerWord = 4;
  static constexpr int kZeroLevel = 128;  // SSE2 has the unsigned maximum only
  static constexpr float kUnit = 1.0f / kTopLevel;

  static LATEOPS_INLINE Keys key(Keys row, const Sketches&, int64_t, Keys) { return row; }
  static LATEOPS_INLINE PartFloats term(Keys best, int j, Keys) {
    return as_floats(PartInts(PartBits(best) >> 8 * j & 0xff) - kZeroLevel);
  }
};

// For tokens of any length: the level times the gain, which is at most 127 * 255 and fits 16 bits.
struct GainedEntries {
  using Keys = PartShorts;
  static constexpr int kPerWord = 2, kZeroLevel = 0;
  static constexpr float kUnit = 1.0f / (kTopLevel * kTopGain);

  static LATEOPS_INLINE Keys key(Keys row, const Sketches& s, int64_t entry, Keys) {
    return s.gains ? row * gain_of(s, entry) : row * kTopGain;
  }
  static LATEOPS_INLINE PartFloats term(Keys best, int j, Keys) {
    return as_floats(PartInts(PartBits(best) << (16 - 16 * j)) >> 16);
  }
};

// The low byte gives way to the token's sign, so that the maximum carries the winner's. `flips`
// orders the signs from the least favourable to the most, which is what wins a tie.
struct SignedEntries : GainedEntries {
  static constexpr float kUnit = GainedEntries::kUnit / kTopSign;

  static LATEOPS_INLINE Keys key(Keys row, const Sketches& s, int64_t entry, Keys flips) {
    const Keys sign = Keys(uint8_t(s.signs[entry]) + PartBytes{});
    return ((row * gain_of(s, entry) & ~0xff) | (sign & 0xff)) ^ flips;
  }
  static LATEOPS_INLINE PartFloats term(Keys best, int j, Keys flips) {
    const PartInts key = PartInts(PartBits(best ^ flips) << (16 - 16 * j)) >> 16;
    return as_floats((key & ~0xff) | 0x80) * as_floats(PartInts(PartBits(key) << 24) >> 24);
  }
};

// The query tokens that one table serves.
template <class Entries>
constexpr int kTableTokens = kRowBytes / 4 * Entries::kPerWord;

// A row from each of its tokens' levels, to which kZeroLevel has been added.
template <class Entries>
LATEOPS_INLINE void store_row(char* row, const int32_t* levels) {
  constexpr int kBits = 32 / Entries::kPerWord;
  LATEOPS_UNROLL
  for (int p = 0; p < kParts; ++p) {
    PartBits words{};
    LATEOPS_UNROLL
    for (int j = 0; j < Entries::kPerWord; ++j, levels += kWords)
      words |= (load<PartBits>(levels) & ((1u << kBits) - 1)) << kBits * j;
    store(row + p * sizeof words, words);
  }
}

}  // namespace lateops::LATEOPS_ISA::search
