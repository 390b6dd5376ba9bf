// How many similarities exceed each of a query token's own thresholds.
#pragma once

#include "fold.h"

namespace lateops::LATEOPS_ISA {

struct Above : FoldDefaults {
  enum { kCounts = 0, kLimits = kThresholds };  // kThresholds vectors each; the counts are Ints
  const float* thresholds;

  explicit Above(const Problem& p) : thresholds(p.thresholds) {}
  int fields() const { return 2 * kThresholds; }
  void prepare(Vec* state, const int64_t* tokens, int count) const {
    for (int k = 0; k < kThresholds; ++k)
      for (int lane = 0; lane < kLanes; ++lane)
        state[kLimits + k][lane] = lane < count ? thresholds[tokens[lane] * kThresholds + k] : 0;
  }
  void start(Vec* state) const {
    for (int k = 0; k < kThresholds; ++k) state[kCounts + k] = Vec{};
  }
  LATEOPS_INLINE void update(Vec* state, Column column) const {
    constexpr int kAtOnce = kRegisters / 4;  // a count and a threshold take a register each
    static_assert(kThresholds % kAtOnce == 0);
    for (Vec* part = state; part < state + kThresholds; part += kAtOnce) {
      Ints counts[kAtOnce];
      Vec limits[kAtOnce];
      LATEOPS_UNROLL
      for (int k = 0; k < kAtOnce; ++k)
        counts[k] = Ints(part[kCounts + k]), limits[k] = part[kLimits + k];
      for (int r = 0; r < column.rows; ++r) {
        const Vec s = column[r];
        LATEOPS_UNROLL
        for (int k = 0; k < kAtOnce; ++k) counts[k] = count_above(counts[k], s, limits[k]);
      }
      LATEOPS_UNROLL
      for (int k = 0; k < kAtOnce; ++k) part[kCounts + k] = Vec(counts[k]);
    }
  }
  void merge(Vec* state, const Vec* later) const {
    for (int k = kCounts; k < kCounts + kThresholds; ++k)
      state[k] = Vec(Ints(state[k]) + Ints(later[k]));
  }
  Vec value(const Vec* state, int k, Vec) const {
    return __builtin_convertvector(Ints(state[kCounts + k]), Vec);
  }

 private:
  static LATEOPS_INLINE Ints count_above(Ints counts, Vec s, Vec limit) {
#ifdef __AVX512F__
    const __mmask16 above = _mm512_cmp_ps_mask(s, limit, _CMP_GT_OQ);
    return Ints(
        _mm512_mask_sub_epi32(__m512i(counts), above, __m512i(counts), __m512i(Ints{} - 1)));
#else
    return counts - (s > limit);
#endif
  }
};

}  // namespace lateops::LATEOPS_ISA
