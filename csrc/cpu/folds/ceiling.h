// For search: the most that Signed MaxSim could score, if any token within 1 of the best might win.
#pragma once

#include "fold.h"

namespace lateops::LATEOPS_ISA {

struct Ceiling : FoldDefaults {
  enum { kBest, kLowest, kHighest };  // the last two are signs

  explicit Ceiling(const Problem&) {}
  int fields() const { return 3; }
  void start(Vec* state) const {
    state[kBest] = state[kHighest] = splat(-kInfinity), state[kLowest] = splat(kInfinity);
  }
  LATEOPS_INLINE void update(Vec* state, Column column) const {
    Vec block[3];
    start(block);
    for (int r = 0; r < column.rows; ++r) block[kBest] = max(column[r], block[kBest]);
    const Vec near = max(block[kBest], state[kBest]) - 1;
    for (int r = 0; r < column.rows; ++r) {
      const Vec sign = splat(column.signs[column.positions[r]]);
      block[kLowest] = min(block[kLowest], column[r] < near ? splat(kInfinity) : sign);
      block[kHighest] = max(block[kHighest], column[r] < near ? splat(-kInfinity) : sign);
    }
    merge(state, block);
  }
  LATEOPS_INLINE void merge(Vec* state, const Vec* later) const {
    const Ints beaten = state[kBest] < later[kBest] - 1, idle = later[kBest] < state[kBest] - 1;
    auto pick = [&](int field, Vec both) {
      state[field] = beaten ? later[field] : idle ? state[field] : both;
    };
    pick(kLowest, min(state[kLowest], later[kLowest]));
    pick(kHighest, max(state[kHighest], later[kHighest]));
    state[kBest] = max(later[kBest], state[kBest]);
  }
  Vec value(const Vec* state, int, Vec weight) const {
    return state[kBest] * ((weight < 0) ^ (state[kBest] < 0) ? state[kLowest] : state[kHighest]);
  }
};

}  // namespace lateops::LATEOPS_ISA
