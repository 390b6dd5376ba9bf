// From sums to a token's gradients: the last step of both backward passes, for both sides.
#pragma once

#include "../codecs/norms.h"
#include "product_rows.h"

namespace lateops::LATEOPS_ISA {

template <class Element>
class RowGradients {
 public:
  RowGradients(const Problem& p, const Side& side, const SideGradient& out)
      : rows_(p, side), out_(out), dim_(p.dim), row_bytes_(stages_of(side.codec).row_bytes(dim_)),
        write_floats_(stages_of(side.codec).write_gradient), normalize_(p.normalize) {}

  // `sums` is the gradient of the row as it was multiplied: times its inverse norm under cosines,
  // and without `weight`. `known_scale` spares computing that norm again.
  LATEOPS_INLINE void write(const char* stored, int64_t token, float weight, const Vec* sums,
                            const float* known_scale = nullptr) const {
    if (!rows_.are_in_place()) return write_converted(stored, token, weight, sums, known_scale);
    differentiate(stored, token, weight, sums, known_scale, [&](auto make) LATEOPS_INLINED {
      write_row<Element>(gradient(token), dim_, make);
    });
  }

  void clear(int64_t token) const {
    if (out_.values) std::memset(gradient(token), 0, row_bytes_);
    if (out_.weight) out_.weight[token] = 0;
  }

  char* gradient(int64_t token) const {
    return static_cast<char*>(out_.values) + token * row_bytes_;
  }

 private:
  // The side has another dtype than the product, and its gradient is in that.
  __attribute__((noinline)) void write_converted(const char* stored, int64_t token, float weight,
                                                 const Vec* sums, const float* known_scale) const {
    RowSpace space, floats;
    const char* row = reads_rows() ? rows_.read(stored, token, space) : nullptr;
    differentiate(row, token, weight, sums, known_scale, [&](auto make) LATEOPS_INLINED {
      for_each_vector<Element>(dim_, [&](int v, auto read) { floats[v] = make(v, read); });
      write_floats_(floats, dim_, gradient(token));
    });
  }

  bool reads_rows() const { return normalize_ || out_.weight; }

  // Calls put(make), where make(v, the reader of a row's vth vector) is that vector's gradient.
  template <class Put>
  LATEOPS_INLINE void differentiate(const char* row, int64_t token, float weight, const Vec* sums,
                                    const float* known_scale, Put put) const {
    const float scale = !normalize_   ? 1
                        : known_scale ? *known_scale
                                      : inverse_norm<Element>(row, dim_);
    float radial = 0;
    if (reads_rows()) {
      Vec products{};
      read_row<Element>(row, dim_, [&](int v, Vec x) { products += x * scale * sums[v]; });
      const float along = sum_lanes(products);
      if (out_.weight) out_.weight[token] = along;
      radial = along * scale;
    }
    if (!out_.values) return;
    const float factor = scale * weight;
    // A row below the floor has no direction, and gets no gradient.
    if (scale >= 1 / kNormFloor) std::memset(gradient(token), 0, row_bytes_);
    else if (!normalize_) put([&](int v, auto) { return sums[v] * factor; });
    else put([&](int v, auto read) { return (sums[v] - read(row) * radial) * factor; });
  }

  const ProductRows<Element> rows_;
  const SideGradient out_;
  const int dim_, row_bytes_;
  const decltype(Stages::write_gradient) write_floats_;
  const bool normalize_;
};

}  // namespace lateops::LATEOPS_ISA
