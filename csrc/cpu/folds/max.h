// MaxSim: the best similarity, and the row that has it.
#pragma once

#include "fold.h"

namespace lateops::LATEOPS_ISA {

template <bool WithWinner>
struct Max : FoldDefaults {
  static constexpr bool kHasWinner = WithWinner, kNeedsOnlyBest = !WithWinner;
  // The max instruction drops NaN, so a plain sum runs beside it to keep it.
  enum { kBest, kSum, kWinner };

  explicit Max(const Problem&) {}
  int fields() const { return 3; }
  void start(Vec* state) const {
    state[kBest] = splat(-kInfinity), state[kSum] = Vec{}, state[kWinner] = Vec(Ints{} - 1);
  }
  LATEOPS_INLINE void update(Vec* state, Column column) const {
    Vec best = state[kBest], sum = state[kSum];
    Ints winner = Ints(state[kWinner]);
    if (WithWinner) winner = winner < 0 ? column.positions[0] : winner;
    auto meet = [&](Vec s, int r) {
      if (WithWinner) winner = s > best ? column.positions[r] : winner;
      best = max(s, best);
    };
    int r = 0;
    for (; r + 1 < column.rows; r += 2) {
      const Vec a = column[r], b = column[r + 1];
      sum += a + b;
      if (WithWinner) meet(a, r), meet(b, r + 1);
      else meet(max(b, a), r);
    }
    if (r < column.rows) sum += column[r], meet(column[r], r);
    state[kBest] = best, state[kSum] = sum, state[kWinner] = Vec(winner);
  }
  void merge(Vec* state, const Vec* later) const {
    const Ints beaten = (later[kBest] > state[kBest]) | (winner(state) < 0);
    state[kWinner] = beaten ? later[kWinner] : state[kWinner];
    state[kBest] = max(later[kBest], state[kBest]);
    state[kSum] += later[kSum];
  }
  Vec value(const Vec* state, int, Vec) const {
    return state[kSum] != state[kSum] ? state[kSum] : state[kBest];
  }
  Ints winner(const Vec* state) const { return Ints(state[kWinner]); }
};

}  // namespace lateops::LATEOPS_ISA
