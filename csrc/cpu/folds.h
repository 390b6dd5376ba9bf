// How a column of similarities is reduced. A fold keeps fields() vectors of state per vector of
// query lanes, and offers:
//   start, update, merge   build that state, merge taking the state of later rows
//   value(state, k, w)     the kth result of each query token, whose weight is w
//   term(value)            what a result adds to the score, before its weight
//   slopes                 for the dense backward: replaces similarities by their gradients,
//                          and adds those of its own parameters unless that pointer is null
#pragma once

#include "document_rows.h"
#include "ladder.h"

namespace lateops::LATEOPS_ISA {

struct FoldDefaults {
  static constexpr bool kHasWinner = false;
  static constexpr bool kScoresEmptyDocuments = false;  // otherwise they get empty_score
  static constexpr int kParameters = 0;                 // per k, with gradients
  LATEOPS_INLINE Vec term(Vec value) const { return value; }
  // A fold that takes long keeps memory busy meanwhile, by advancing the column's prefetch.
  int prefetch_steps() const { return 0; }
};

template <bool WithWinner>
struct Max : FoldDefaults {
  static constexpr bool kHasWinner = WithWinner;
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

// For search: the most that Signed MaxSim could score, if any token within 1 of the best might win.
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

struct Counts : FoldDefaults {
  static constexpr bool kScoresEmptyDocuments = true;
  static constexpr int kParameters = 2;
  const float *mu, *sigma;
  const int kernels;
  const float shift, floor;
  const Ladder ladder;

  explicit Counts(const Problem& p)
      : mu(p.mu), sigma(p.sigma), kernels(p.width), shift(p.shift), floor(p.floor), ladder(p) {}
  int fields() const { return kernels; }
  void start(Vec* state) const {
    for (int k = 0; k < kernels; ++k) state[k] = Vec{};
  }
  int prefetch_steps() const { return kernels - ladder.size() + ladder.prefetch_steps(); }
  // Calls use(row, distance to the centre, height), except where kernel k is 0 in every lane. A
  // narrow one, like the exact match, is that nearly everywhere.
  template <class Use>
  LATEOPS_INLINE void for_each_height(int k, Column column, Use use) const {
    const float centre = mu[k], steepness = max(-0.5f * kLog2e / sigma[k] / sigma[k], -__FLT_MAX__);
    Prefetch prefetch = column.prefetch;
    for (int r = 0; r < column.rows; ++r) {
      prefetch.advance();
      const Vec distance = column[r] - centre, exponent = distance * distance * steepness;
      if (!exp2_vanishes(exponent)) use(r, distance, exp2(exponent));
    }
    column.prefetch = prefetch;
  }
  LATEOPS_INLINE void update(Vec* state, Column column) const {
    if (ladder.size()) ladder.add_heights(column, state);
    for (int k = 0; k < kernels; ++k) {
      if (ladder.covers(k)) continue;
      Vec sum{};
      for_each_height(k, column, [&](int, Vec, Vec height) { sum += height; });
      state[k] += sum;
    }
  }
  void merge(Vec* state, const Vec* later) const {
    for (int k = 0; k < kernels; ++k) state[k] += later[k];
  }
  Vec value(const Vec* state, int k, Vec) const { return state[k]; }
  LATEOPS_INLINE Vec term(Vec count) const { return log(max(splat(floor), count + shift)); }
  LATEOPS_INLINE void slopes(Column column, const Vec* upstream, const Vec*,
                             Vec* parameters) const {
    Vec sums[kBlockRows];
    const bool climbs = ladder.size() && !parameters;
    if (climbs) ladder.slopes(column, upstream, sums);
    for (int r = 0; !climbs && r < column.rows; ++r) sums[r] = Vec{};
    for (int k = 0; k < kernels; ++k) {
      if (climbs && ladder.covers(k)) continue;
      const float inverse = 1 / sigma[k], factor = inverse * inverse;
      const Vec gradient = upstream[k];
      Vec by_mu{}, by_sigma{};
      for_each_height(k, column, [&](int r, Vec distance, Vec height) {
        const Vec pull = height * gradient * distance;
        sums[r] -= pull * factor, by_mu += pull, by_sigma += pull * distance;
      });
      if (!parameters) continue;
      parameters[k] += by_mu * factor;
      parameters[kernels + k] += by_sigma * factor * inverse;
    }
    for (int r = 0; r < column.rows; ++r) column[r] = sums[r];
  }
};

}  // namespace lateops::LATEOPS_ISA
