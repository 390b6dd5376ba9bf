// How a dtype's rows become the 32-bit words that the product multiplies.
#pragma once

#include "multiply.h"
#include "rows.h"

namespace lateops::LATEOPS_ISA {

struct Words {
  int count;      // per row
  int row_bytes;  // as the user stores it
  bool in_place;  // otherwise each row is staged first
  void (*stage)(const char* row, int dim, Vec* to);
  void (*multiply)(const Operands&, int rows, int vectors, Prefetch&);
  void (*inverse_norms)(const char* const* rows, int count, int dim, float* out);

  int vectors() const { return whole_vectors(count); }
};

template <class Element>
void stage_as_floats(const char* row, int dim, Vec* to) {
  copy_as_floats<Element>(row, dim, 1.0f, to);
}

// Pads the last word, which would otherwise reach past the row.
template <int ElementBytes>
void stage_unchanged(const char* row, int dim, Vec* to) {
  for (int left = dim * ElementBytes; left > 0; left -= sizeof(Vec), row += sizeof(Vec))
    *to++ = left < int(sizeof(Vec)) ? load_part(row, left) : load(row);
}

inline Words words_of(const Problem& p) {
  const int dim = int(p.dim);
  if (kHasBFloat16Product && p.dtype == Dtype::kBFloat16)
    return {ceil_div(dim, 2),          2 * dim, dim % 2 == 0, stage_unchanged<2>,
            multiply<BFloat16Product>, inverse_norms<BFloat16>};
  return with_element(p.dtype, [&]<class Element>(Element) {
    return Words{dim,
                 dim * kElementBytes<Element>,
                 p.dtype == Dtype::kFloat32,
                 stage_as_floats<Element>,
                 multiply<FloatProduct>,
                 inverse_norms<Element>};
  });
}

}  // namespace lateops::LATEOPS_ISA
