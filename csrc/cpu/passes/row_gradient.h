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
    RowSpace space;
    const char* row = nullptr;
    float scale = 1, radial = 0;
    if (normalize_ || out_.weight) {
      row = rows_.read(stored, token, space);
      if (normalize_) scale = known_scale ? *known_scale : inverse_norm<Element>(row, dim_);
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
    else if (!normalize_) put(token, [&](int v, auto) { return sums[v] * factor; });
    else put(token, [&](int v, auto read) { return (sums[v] - read(row) * radial) * factor; });
  }

  void clear(int64_t token) const {
    if (out_.values) std::memset(gradient(token), 0, row_bytes_);
    if (out_.weight) out_.weight[token] = 0;
  }

  char* gradient(int64_t token) const {
    return static_cast<char*>(out_.values) + token * row_bytes_;
  }

 private:
  // Writes make(v, the reader of a row's vth vector) in the side's own dtype.
  template <class Make>
  LATEOPS_INLINE void put(int64_t token, Make make) const {
    if (rows_.are_in_place()) return write_row<Element>(gradient(token), dim_, make);
    RowSpace floats;
    for_each_vector<Element>(dim_, [&](int v, auto read) { floats[v] = make(v, read); });
    write_floats_(floats, dim_, gradient(token));
  }

  const ProductRows<Element> rows_;
  const SideGradient out_;
  const int dim_, row_bytes_;
  const decltype(Stages::write_gradient) write_floats_;
  const bool normalize_;
};

}  // namespace lateops::LATEOPS_ISA
