// Evenly spaced kernels of one width, like K-NRM's ten soft ones, for three exponentials in all.
//
// With x the distance to the middle kernel, and the nth from it n * step further on,
//   height_n = exp(-x^2 / 2 sigma^2) * exp(step x / sigma^2)^n * exp(-(n step)^2 / 2 sigma^2).
#pragma once

#include "vector_math.h"

namespace lateops::LATEOPS_ISA {

class Ladder {
 public:
  static constexpr int kReach = 5, kRungs = 2 * kReach + 1;

  // Finds the ladder around the kernel nearest to 0. It covers nothing if that would not pay.
  explicit Ladder(const Problem& p) {
    for (int k = 0; k < p.width; ++k)
      if (__builtin_fabsf(p.mu[k]) < __builtin_fabsf(p.mu[middle_])) middle_ = k;
    if (!p.normalize || middle_ + 1 == p.width) return;
    centre_ = p.mu[middle_], step_ = p.mu[middle_ + 1] - centre_;
    const float sigma = p.sigma[middle_], inverse_variance = 1 / sigma / sigma;
    // No factor may leave float's range for any cosine.
    const float furthest = max(1 + __builtin_fabsf(centre_), kReach * __builtin_fabsf(step_));
    if (!(furthest * furthest * inverse_variance < 128)) return;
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
    steepness_ = -0.5f * kLog2e * inverse_variance;
    for (int rung = 0; rung < kRungs; ++rung)
      factors_[rung] = __builtin_exp2(double(offset(rung)) * offset(rung) * steepness_);
  }

  int size() const { return end_ - begin_; }
  bool covers(int k) const { return k >= begin_ && k < end_; }
  int kernel(int rung) const { return middle_ + rung - kReach; }
  float centre() const { return centre_; }
  float offset(int rung) const { return (rung - kReach) * step_; }
  float factor(int rung) const { return factors_[rung]; }

  // Calls use(rung, its height without factor(rung)), for x the distance to the centre.
  template <class Use>
  LATEOPS_INLINE void climb(Vec x, Use use) const {
    const Vec exponent = x * (-2 * step_ * steepness_), up = exp2(exponent), down = exp2(-exponent);
    Vec above = exp2(x * x * steepness_), below = above;
    use(kReach, above);
    LATEOPS_UNROLL
    for (int n = 1; n <= kReach; ++n) use(kReach + n, above *= up), use(kReach - n, below *= down);
  }

 private:
  int middle_ = 0, begin_ = 0, end_ = 0;
  float centre_ = 0, step_ = 0, steepness_ = 0, factors_[kRungs] = {};
};

}  // namespace lateops::LATEOPS_ISA
