// How a dtype's rows become the 32-bit words that the product multiplies.
#pragma once

#include "../codecs/norms.h"
#include "multiply.h"

namespace lateops::LATEOPS_ISA {

using Stage = void (*)(const char* row, int dim, Vec* to);

struct Words {
  int count;      // per row
  int row_bytes;  // of a document, as it is stored
  bool in_place;  // otherwise each of a document's rows is staged first
  Stage stage_query, stage_document;
  void (*multiply)(const Operands&, int rows, Panel, Prefetch&);
  // Null for codes, whose sums are integers and whose scales are given.
  void (*inverse_norms)(const char* const* rows, int count, int dim, float* out, Prefetch&);

  int vectors() const { return whole_vectors(count); }
  bool are_codes() const { return !inverse_norms; }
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

inline void stage_signs(const char* row, int dim, Vec* to) {
  constexpr int kBytes = sizeof(Vec) / 8;
  for (int left = ceil_div(dim, 8); left > 0; left -= kBytes, row += kBytes) {
    uint64_t bits = 0;
    if (left < kBytes) std::memcpy(&bits, row, left);
    else std::memcpy(&bits, row, kBytes);
    *to++ = expand_signs(bits);
  }
}

inline Words words_of(const Problem& p) {
  const int dim = int(p.dim);
  if (p.d.codec == Codec::kInt8)
    return {ceil_div(dim, 4),           dim, dim % 4 == 0, stage_unchanged<1>, stage_unchanged<1>,
            multiply_panel<Int8Product>};
  if (p.d.codec == Codec::kLowFirstBits)
    return {ceil_div(dim, 4),   ceil_div(dim, 8), false,
            stage_unchanged<1>, stage_signs,      multiply_panel<Int8Product>};
  if (kHasBFloat16Product && p.product == Codec::kBFloat16)
    return {ceil_div(dim, 2),       2 * dim,
            dim % 2 == 0,           stage_unchanged<2>,
            stage_unchanged<2>,     multiply_panel<BFloat16Product>,
            inverse_norms<BFloat16>};
  return with_element(p.product, [&]<class Element>(Element) {
    return Words{dim,
                 dim * kElementBytes<Element>,
                 p.product == Codec::kFloat32,
                 stage_as_floats<Element>,
                 stage_as_floats<Element>,
                 multiply_panel<FloatProduct>,
                 inverse_norms<Element>};
  });
}

}  // namespace lateops::LATEOPS_ISA
