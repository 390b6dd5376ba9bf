// Evenly spaced kernels of one width, like K-NRM's ten soft ones, for two exponentials in all.
//
// With x the distance to the middle kernel, and the nth from it n * step further on,
//   height_n = exp(-x^2 / 2 sigma^2) * exp(step x / sigma^2)^n * exp(-(n step)^2 / 2 sigma^2).
#pragma once

#include "../products/document_rows.h"
#include "../vectors/vector_math.h"

namespace lateops::LATEOPS_ISA {

class Ladder {
 public:
  // Finds the ladder around the kernel nearest to 0. It covers nothing if that would not pay.
  explicit Ladder(const Problem& p) {
    for (int k = 0; k < p.width; ++k)
      if (__builtin_fabsf(p.mu[k]) < __builtin_fabsf(p.mu[middle_])) middle_ = k;
    if (!p.normalize || middle_ + 1 == p.width) return;
    centre_ = p.mu[middle_], step_ = p.mu[middle_ + 1] - centre_;
    const float sigma = p.sigma[middle_];
    inverse_variance_ = 1 / sigma / sigma;
    // No factor may leave float's range for any cosine.
    const float furthest = max(1 + __builtin_fabsf(centre_), kReach * __builtin_fabsf(step_));
    if (!(furthest * furthest * inverse_variance_ < 128)) return;
    auto fits = [&](int n) {
      const int k = middle_ + n;
      return n * n <= kReach * kReach && k >= 0 && k < p.width && p.sigma[k] == sigma &&
             __builtin_fabs(p.mu[k] - (centre_ + double(step_) * n)) < 1e-7;
    };
    int lowest = 0, highest = 0;
    while (fits(lowest - 1)) --lowest;
    while (fits(highest + 1)) ++highest;
    if (highest - lowest < kReach) return;
    begin_ = middle_ + lowest, end_ = middle_ + highest + 1;
    for (int rung = 0; rung < kRungs; ++rung)
      factors_[rung] = __builtin_exp(-0.5 * offset(rung) * offset(rung) * inverse_variance_);
  }

  int size() const { return end_ - begin_; }
  bool covers(int k) const { return k >= begin_ && k < end_; }
  int prefetch_steps() const { return size() ? 2 : 0; }

  // Adds the column's heights to counts[k], for each kernel k that it covers.
  void add_heights(Column column, Vec* counts) const {
    const FlushSubnormals flush;
    Vec sums[kRungs] = {};
    climb(column, [&](int, int rung, Vec height) LATEOPS_INLINED { sums[rung] += height; });
    LATEOPS_UNROLL
    for (int rung = 0; rung < kRungs; ++rung)
      if (covers(kernel(rung))) counts[kernel(rung)] += sums[rung] * factors_[rung];
  }

  // Each row's gradient through the kernels that it covers, given that of their counts.
  void slopes(Column column, const Vec* upstream, Vec* out) const {
    Vec gradients[kRungs], moments[kRungs];
    LATEOPS_UNROLL
    for (int rung = 0; rung < kRungs; ++rung) {
      gradients[rung] = covers(kernel(rung)) ? upstream[kernel(rung)] : Vec{};
      moments[rung] = gradients[rung] * offset(rung);
    }
    // The sum of height * gradient * (offset - x), in two parts.
    Vec pull{}, moment{};
    climb(column, [&](int r, int rung, Vec height) LATEOPS_INLINED {
      if (rung == kReach) pull = moment = Vec{};
      height *= factors_[rung];
      pull += height * gradients[rung], moment += height * moments[rung];
      if (rung == 0) out[r] = (moment - pull * (column[r] - centre_)) * inverse_variance_;
    });
  }

 private:
  static constexpr int kReach = 5, kRungs = 2 * kReach + 1;

  int kernel(int rung) const { return middle_ + rung - kReach; }
  float offset(int rung) const { return (rung - kReach) * step_; }

  // Calls use(row, rung, its height without its factor): for each row, from the middle rung
  // outwards, and rung 0 last. In one loop, a row's chain of dependent steps would be too long for
  // the chip to overlap with the next.
  template <class Use>
  LATEOPS_INLINE void climb(Column column, Use use) const {
    const float centre = centre_, steepness = -0.5f * kLog2e * inverse_variance_;
    const float rise = -2 * step_ * steepness;
    Prefetch prefetch = column.prefetch;
    Vec middles[kBlockRows], ups[kBlockRows];
    for (int r = 0; r < column.rows; ++r) {
      prefetch.advance();
      const Vec x = column[r] - centre;
      middles[r] = exp2(x * x * steepness), ups[r] = exp2(x * rise);
    }
    for (int r = 0; r < column.rows; ++r) {
      prefetch.advance();
      const Vec up = ups[r], down = 1 / up;
      Vec above = middles[r], below = above;
      use(r, kReach, above);
      LATEOPS_UNROLL
      for (int n = 1; n <= kReach; ++n)
        use(r, kReach + n, above *= up), use(r, kReach - n, below *= down);
    }
    column.prefetch = prefetch;
  }

  int middle_ = 0, begin_ = 0, end_ = 0;
  float centre_ = 0, step_ = 0, inverse_variance_ = 0, factors_[kRungs] = {};
};

}  // namespace lateops::LATEOPS_ISA
