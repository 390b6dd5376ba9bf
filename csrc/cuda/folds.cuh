// How tiles of similarities are reduced. Each thread folds its own columns in registers, and lanes
// only meet at a document's end. A fold has:
//   Partial                 the result for one row and one k over some of its columns
//   hold                    stores a query token's settings, given its number or -1
//   start, update, publish  build the partials; thread 4g + t publishes those of its tth row
//   merge, value, term      combine partials, in any order; the result; what it adds to the score
//   slopes                  for the dense backward: replaces similarities by their gradients
#pragma once

#include "main_loop.cuh"

namespace lateops::cuda {

struct TwoFloats {
  float first, second;
};

// A block's partials in shared memory, as [k][thread].
template <class P>
LATEOPS_DEVICE P& own_partial(P* partials, int k) {
  return partials[k * kThreads + thread_index()];
}

// What a fold has unless it says otherwise.
struct FoldDefaults {
  static constexpr bool kHasWinner = false, kScoresEmptyDocuments = false, kOnlyCosines = false;
  static constexpr int kParameters = 0;   // with gradients, for each k
  static constexpr int kRowSettings = 0;  // floats in shared memory, for each query token

  LATEOPS_DEVICE void hold(int64_t, float*) const {}
  LATEOPS_DEVICE float term(float value) const { return value; }
};

// The common part of the folds that have one value, and keep it in registers.
template <class Derived>
struct RegisterFold : FoldDefaults {
  using Partial = TwoFloats;
  Partial rows[4];

  static LATEOPS_DEVICE int width(const Problem&) { return 1; }
  LATEOPS_DEVICE void start(Partial*) {
    LATEOPS_UNROLL
    for (Partial& row : rows) row = Derived::nothing();
  }
  LATEOPS_DEVICE void publish(Partial* partials) const {
    own_partial(partials, 0) = scatter_over_quad(
        rows, [&](Partial a, Partial b) { return static_cast<const Derived*>(this)->merge(a, b); });
  }
};

// A partial is the best similarity, and its position, which a float holds exactly.
template <bool WithWinner>
struct Max : RegisterFold<Max<WithWinner>> {
  static constexpr bool kHasWinner = WithWinner;
  using Partial = TwoFloats;

  LATEOPS_DEVICE explicit Max(const Problem&) {}
  static LATEOPS_DEVICE Partial nothing() { return {minus_infinity(), kNoWinner}; }
  template <class S>
  LATEOPS_DEVICE void update(const Similarities<S>& tile, Partial*, const float*) {
    const float first_position = tile.at + S::column(0);
    LATEOPS_UNROLL
    for (int r = 0; r < 4; ++r) {
      Partial& row = this->rows[r];
      float step = -1;  // from the thread's first column to the winner
      LATEOPS_UNROLL
      for (int c = 0; c < S::kColumns; ++c) {
        if (WithWinner && tile.s[r][c] > row.first) step = c / 2 * 8 + c % 2;
        row.first = max_keeping_nan(row.first, tile.s[r][c]);
      }
      if (step >= 0) row.second = first_position + step;
    }
  }
  LATEOPS_DEVICE Partial merge(Partial a, Partial b) const {
    const bool b_wins = b.first > a.first || (b.first == a.first && b.second < a.second);
    return {max_keeping_nan(a.first, b.first), WithWinner && b_wins ? b.second : a.second};
  }
  LATEOPS_DEVICE float value(Partial total, int) const { return total.first; }
};

// Where the dense backward finds the gradients of four query tokens' values.
struct Upstream {
  const float *gradients, *values;
  int64_t entries[4];  // -1 for a token that is not real

  LATEOPS_DEVICE float read(const float* table, int token, int width = 1, int k = 0) const {
    return entries[token] < 0 ? 0 : table[entries[token] * width + k];
  }
};

// A partial is the best similarity, and the sum of exp((s - best) / temperature).
struct LogSumExp : RegisterFold<LogSumExp> {
  const float temperature, scale;

  LATEOPS_DEVICE explicit LogSumExp(const Problem& p)
      : temperature(p.temperature), scale(kLog2e * fast_reciprocal(temperature)) {}
  static LATEOPS_DEVICE Partial nothing() { return {-kLargest, 0}; }
  template <class S>
  LATEOPS_DEVICE void update(const Similarities<S>& tile, Partial*, const float*) {
    LATEOPS_UNROLL
    for (int r = 0; r < 4; ++r) {
      float best = rows[r].first;
      LATEOPS_UNROLL
      for (float s : tile.s[r]) best = max_keeping_nan(best, s);
      float sum = rows[r].second * fast_exp2((rows[r].first - best) * scale);
      LATEOPS_UNROLL
      for (float s : tile.s[r]) sum += fast_exp2((s - best) * scale);
      rows[r] = {best, sum};
    }
  }
  LATEOPS_DEVICE Partial merge(Partial a, Partial b) const {
    const float best = max_keeping_nan(a.first, b.first);
    return {best, a.second * fast_exp2((a.first - best) * scale) +
                      b.second * fast_exp2((b.first - best) * scale)};
  }
  LATEOPS_DEVICE float value(Partial total, int) const {
    return total.first + temperature * logf(total.second);
  }
  // s[i][j] belongs to the ith query token.
  LATEOPS_DEVICE void slopes(float (&s)[4][4], const Upstream& upstream, float*) const {
    LATEOPS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float gradient = upstream.read(upstream.gradients, i),
                  value = upstream.read(upstream.values, i);
      LATEOPS_UNROLL
      for (float& x : s[i]) x = gradient * fast_exp2((x > value ? 0 : x - value) * scale);
    }
  }
};

// The common part of the folds whose values are sums over the columns. So many sums for four rows
// would not fit the registers, so each tile's are added to shared memory.
struct SumFold : FoldDefaults {
  struct Partial {
    float sum;
  };
  const int sums_per_row;

  LATEOPS_DEVICE explicit SumFold(const Problem& p) : sums_per_row(p.width) {}
  static LATEOPS_DEVICE int width(const Problem& p) { return p.width; }
  LATEOPS_DEVICE void start(Partial* partials) const {
    LATEOPS_KEEP_LOOP
    for (int k = 0; k < sums_per_row; ++k) own_partial(partials, k) = {};
  }
  LATEOPS_DEVICE void publish(Partial*) const {}
  LATEOPS_DEVICE Partial merge(Partial a, Partial b) const { return {a.sum + b.sum}; }

  // Adds addend(r, s) of each similarity s in the thread's rth row to that row's kth sum.
  template <class S, class Addend>
  LATEOPS_DEVICE void add(const Similarities<S>& tile, Partial* partials, int k,
                          Addend addend) const {
    Partial sums[4] = {};
    LATEOPS_UNROLL
    for (int r = 0; r < 4; ++r) {
      LATEOPS_UNROLL
      for (float s : tile.s[r]) sums[r].sum += addend(r, s);
    }
    own_partial(partials, k).sum +=
        scatter_over_quad(sums, [&](Partial a, Partial b) { return merge(a, b); }).sum;
  }
};

// How many similarities exceed each of the query token's thresholds. A float holds any count.
struct Above : SumFold {
  static constexpr int kRowSettings = kThresholds;
  const float* thresholds;

  LATEOPS_DEVICE explicit Above(const Problem& p) : SumFold(p), thresholds(p.thresholds) {}
  LATEOPS_DEVICE void hold(int64_t token, float* own) const {
    for (int k = 0; k < kThresholds; ++k)
      own[k] = token < 0 ? 0 : thresholds[token * kThresholds + k];
  }
  template <class S>
  LATEOPS_DEVICE void update(const Similarities<S>& tile, Partial* partials,
                             const float* held) const {
    LATEOPS_KEEP_LOOP
    for (int k = 0; k < kThresholds; ++k)
      add(tile, partials, k,
          [&](int r, float s) { return float(s > held[S::row(r) * kThresholds + k]); });
  }
  LATEOPS_DEVICE float value(Partial total, int) const { return total.sum; }
};

struct Counts : SumFold {
  static constexpr bool kScoresEmptyDocuments = true, kOnlyCosines = true;
  static constexpr int kParameters = 2;
  const float *mu, *sigma;
  const float shift, floor;

  struct Kernel {
    float centre, inverse_width, steepness;
    LATEOPS_DEVICE float height(float distance) const {
      return fast_exp2(distance * distance * -steepness);
    }
  };

  LATEOPS_DEVICE explicit Counts(const Problem& p)
      : SumFold(p), mu(p.mu), sigma(p.sigma), shift(p.shift), floor(p.floor) {}
  LATEOPS_DEVICE Kernel kernel(int k) const {
    const float inverse = fast_reciprocal(sigma[k]);
    return {mu[k], inverse, fminf(fmaxf(inverse * inverse * (0.5f * kLog2e), 1e-30f), kLargest)};
  }
  template <class S>
  LATEOPS_DEVICE void update(const Similarities<S>& tile, Partial* partials, const float*) const {
    LATEOPS_KEEP_LOOP
    for (int k = 0; k < sums_per_row; ++k) {
      const Kernel bump = kernel(k);
      add(tile, partials, k, [&](int, float s) { return bump.height(s - bump.centre); });
    }
  }
  LATEOPS_DEVICE float value(Partial total, int k) const {
    return sigma[k] > 0 ? total.sum : not_a_number();
  }
  LATEOPS_DEVICE float term(float count) const {
    return logf(max_keeping_nan(count + shift, floor));
  }
  // `parameters`, if not null, is this warp's [2, K] sums for mu and sigma.
  LATEOPS_DEVICE void slopes(float (&s)[4][4], const Upstream& upstream, float* parameters) const {
    const int kernels = sums_per_row;
    float sums[4][4] = {};
    LATEOPS_KEEP_LOOP
    for (int k = 0; k < kernels; ++k) {
      const Kernel bump = kernel(k);
      float by_mu = 0, by_sigma = 0;
      LATEOPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float gradient = upstream.read(upstream.gradients, i, kernels, k);
        LATEOPS_UNROLL
        for (int j = 0; j < 4; ++j) {
          // Not -inf, whose product with its height of zero would be NaN.
          const float distance = max_keeping_nan(s[i][j], -1e18f) - bump.centre;
          const float pull = bump.height(distance) * gradient * distance *
                             (bump.inverse_width * bump.inverse_width);
          sums[i][j] -= pull, by_mu += pull, by_sigma += pull * distance;
        }
      }
      if (!parameters) continue;
      by_mu = sum_across<32>(by_mu), by_sigma = sum_across<32>(by_sigma);
      if (lane() == 0)
        parameters[k] += by_mu, parameters[kernels + k] += by_sigma * bump.inverse_width;
    }
    LATEOPS_UNROLL
    for (int n = 0; n < 16; ++n) s[n / 4][n % 4] = sums[n / 4][n % 4];
  }
};

}  // namespace lateops::cuda
