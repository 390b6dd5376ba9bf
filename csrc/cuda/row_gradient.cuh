// One warp's work on one token row. Each lane always has the same columns, four in every 128, so
// lanes share no memory and need no barrier.
#pragma once

#include "slabs.cuh"

namespace lateops::cuda {

struct alignas(16) Four {
  float x[4];
};

LATEOPS_INLINE constexpr int padded_dim(int64_t dim) { return ceil_div<int>(dim, 4) * 4; }

// Calls use(first column, its four values), with zeros past the row's end.
template <class Element, class Use>
LATEOPS_DEVICE void read_row(const char* row, RowFormat format, Use use) {
  LATEOPS_KEEP_LOOP
  for (int column = 4 * lane(); column < format.dim; column += 128) {
    uint64_t bits = 0;
    if (format.aligned) bits = aligned<uint64_t>(row + 2 * column);
    for (int n = 0; !format.aligned && n < smaller(4, format.dim - column); ++n)
      bits |= uint64_t(aligned<uint16_t>(row + 2 * (column + n))) << 16 * n;
    Four values;
    LATEOPS_UNROLL
    for (int n = 0; n < 4; ++n) values.x[n] = decode(Element{}, bits >> 16 * n);
    use(column, values);
  }
}

LATEOPS_DEVICE float dot(const Four& a, const Four& b) {
  return a.x[0] * b.x[0] + a.x[1] * b.x[1] + a.x[2] * b.x[2] + a.x[3] * b.x[3];
}
LATEOPS_DEVICE void add_scaled(Four& sum, float factor, const Four& values) {
  LATEOPS_UNROLL
  for (int n = 0; n < 4; ++n) sum.x[n] += factor * values.x[n];
}

template <class Element>
LATEOPS_DEVICE float row_scale(const Problem& p, const char* row, RowFormat format) {
  if (!p.normalize) return 1;
  float squares = 0;
  read_row<Element>(row, format, [&](int, const Four& x) { squares += dot(x, x); });
  return inverse_norm(sum_across<32>(squares));
}

// Writes a token's gradients. sums(column) is the gradient of its row as that was multiplied:
// normalised, and without `weight`.
template <class Element, class Sums>
LATEOPS_DEVICE void finish_row(const Problem& p, RowFormat format, const Side& side,
                               const Item& item, int position, float weight,
                               const SideGradient& out, Sums sums) {
  const int64_t token = item.first_token + position;
  const char* row = side.row(item, position);
  auto write = [&](int column, const Four& gradient) {
    char* to = static_cast<char*>(out.values) + 2 * (token * format.dim + column);
    uint64_t bits = 0;
    LATEOPS_UNROLL
    for (int n = 0; n < 4; ++n) bits |= uint64_t(encode(Element{}, gradient.x[n])) << 16 * n;
    if (format.aligned) aligned<uint64_t>(to) = bits;
    for (int n = 0; !format.aligned && n < smaller(4, format.dim - column); ++n)
      aligned<uint16_t>(to + 2 * n) = bits >> 16 * n;
  };

  const bool real = side.is_real(item, position);
  const float scale = real ? row_scale<Element>(p, row, format) : 0;
  float along = 0;
  if (real && (p.normalize || out.weight)) {
    read_row<Element>(row, format,
                      [&](int column, const Four& x) { along += dot(x, sums(column)); });
    along = sum_across<32>(along) * scale;
  }
  if (out.weight && lane() == 0) out.weight[token] = along;
  if (!out.values) return;
  const bool is_below_floor = p.normalize && scale >= 1 / kNormFloor;
  const bool has_gradient = real && !is_below_floor;
  if (has_gradient && p.normalize) {
    const float radial = along * scale;
    read_row<Element>(row, format, [&](int column, const Four& x) {
      Four tangent = sums(column), gradient{};
      add_scaled(tangent, -radial, x);
      add_scaled(gradient, scale * weight, tangent);
      write(column, gradient);
    });
    return;
  }
  LATEOPS_KEEP_LOOP
  for (int column = 4 * lane(); column < format.dim; column += 128) {
    Four gradient{};
    if (has_gradient) add_scaled(gradient, weight, sums(column));
    write(column, gradient);
  }
}

}  // namespace lateops::cuda
