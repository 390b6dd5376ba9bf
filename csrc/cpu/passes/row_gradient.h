// From sums to a token's gradients: the last step of both backward passes, for both sides.
#pragma once

#include "../codecs/norms.h"

namespace lateops::LATEOPS_ISA {

template <class Element>
class RowGradients {
 public:
  RowGradients(const Problem& p, const SideGradient& out)
      : out_(out), dim_(p.dim), normalize_(p.normalize) {}

  float scale(const char* row) const { return normalize_ ? inverse_norm<Element>(row, dim_) : 1; }

  // `sums` is the gradient of the row as it was multiplied: times `scale`, and without `weight`.
  LATEOPS_INLINE void write(const char* row, int64_t token, float scale, float weight,
                            const Vec* sums) const {
    float radial = 0;
    if (normalize_ || out_.weight) {
      Vec products{};
      read_row<Element>(row, dim_, [&](int v, Vec x) { products += x * scale * sums[v]; });
      const float along = sum_lanes(products);
      if (out_.weight) out_.weight[token] = along;
      radial = along * scale;
    }
    if (!out_.values) return;
    // A row below the floor has no direction, and gets no gradient.
    if (scale >= 1 / kNormFloor)
      return void(std::memset(gradient(token), 0, dim_ * kElementBytes<Element>));
    const float factor = scale * weight;
    if (normalize_)
      write_row<Element>(gradient(token), dim_,
                         [&](int v, auto read) { return (sums[v] - read(row) * radial) * factor; });
    else write_row<Element>(gradient(token), dim_, [&](int v, auto) { return sums[v] * factor; });
  }

  void clear(int64_t token) const {
    if (out_.values) std::memset(gradient(token), 0, dim_ * kElementBytes<Element>);
    if (out_.weight) out_.weight[token] = 0;
  }

  char* gradient(int64_t token) const {
    return static_cast<char*>(out_.values) + token * dim_ * kElementBytes<Element>;
  }

 private:
  const SideGradient out_;
  const int dim_;
  const bool normalize_;
};

}  // namespace lateops::LATEOPS_ISA
