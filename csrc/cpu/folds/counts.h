// K-NRM's soft counts under Gaussian kernels.
#pragma once

#include "fold.h"
#include "ladder.h"

namespace lateops::LATEOPS_ISA {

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
