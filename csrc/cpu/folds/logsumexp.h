// A smooth maximum.
#pragma once

#include "fold.h"

namespace lateops::LATEOPS_ISA {

struct LogSumExp : FoldDefaults {
  enum { kBest, kSum };  // the sum is of exp((s - best) / temperature)
  const float temperature, scale;

  explicit LogSumExp(const Problem& p) : temperature(p.temperature), scale(kLog2e / temperature) {}
  int fields() const { return 2; }
  void start(Vec* state) const { state[kBest] = splat(-__FLT_MAX__), state[kSum] = Vec{}; }
  LATEOPS_INLINE void update(Vec* state, Column column) const {
    Vec block[2];
    start(block);
    for (int r = 0; r < column.rows; ++r) block[kBest] = max(column[r], block[kBest]);
    for (int r = 0; r < column.rows; ++r) block[kSum] += exp2((column[r] - block[kBest]) * scale);
    merge(state, block);
  }
  LATEOPS_INLINE void merge(Vec* state, const Vec* later) const {
    const Vec best = max(later[kBest], state[kBest]);
    state[kSum] = state[kSum] * exp2((state[kBest] - best) * scale) +
                  later[kSum] * exp2((later[kBest] - best) * scale);
    state[kBest] = best;
  }
  Vec value(const Vec* state, int, Vec) const {
    return state[kBest] + temperature * log(state[kSum]);
  }
  LATEOPS_INLINE void slopes(Column column, const Vec* upstream, const Vec* values, Vec*) const {
    for (int r = 0; r < column.rows; ++r)
      column[r] = *upstream * exp2((column[r] - *values) * scale);
  }
};

}  // namespace lateops::LATEOPS_ISA
