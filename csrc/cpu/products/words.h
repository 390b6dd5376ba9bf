// Chooses a problem's product, and how each side's rows become the 32-bit words that it multiplies.
#pragma once

#include "../codecs/norms.h"
#include "../codecs/staging.h"
#include "../system.h"
#include "popcount.h"

namespace lateops::LATEOPS_ISA {

// One vector of query lanes' integer sums with some rows, and what turns them into similarities.
struct IntegerSums {
  Vec* sums;
  int stride, rows, dim;
  const Vec* excess;
  const float *lane_scales, *row_scales;  // the second may be null
};

template <class Product>
void convert_sums(const IntegerSums& given) {
  const IntegerSums s = given;  // so that the stores below cannot change it
  const Vec own = load(s.lane_scales);
  const Ints excess = Ints(*s.excess);
  auto convert = [&](auto scaled) LATEOPS_INLINED {
    Vec* at = s.sums;
    for (int r = 0; r < s.rows; ++r, at += s.stride) {
      const Ints exact = Product::similarity(Ints(*at), excess, s.dim);
      *at = scaled(__builtin_convertvector(exact, Vec) * own, r);
    }
  };
  if (s.row_scales) convert([&](Vec x, int r) { return x * s.row_scales[r]; });
  else convert([](Vec x, int) { return x; });
}

struct Words {
  using Multiply = void (*)(const Operands&, int rows, Panel, Prefetch&);

  int count;      // per row
  bool in_place;  // otherwise a document's rows are staged first
  Stage stage_query, stage_document;
  Multiply multiply;
  bool shares_lanes = true;
  int most_tile_rows = ProductDefaults::kMostRows;
  // For float products: of rows of words.
  void (*inverse_norms)(const char* const* rows, int count, int dim, float* out,
                        Prefetch&) = nullptr;
  // For integer products.
  void (*convert_sums)(const IntegerSums&) = nullptr;
  // May stand in for `multiply`: it gives one row, of the best similarities.
  Multiply multiply_best = nullptr;

  int vectors() const { return whole_vectors(count); }
};

// For a product whose words hold `elements` each. A side in the codec `native` holds such words.
inline Words words_holding(const Problem& p, int elements, Codec native, bool has_native,
                           Stage Stages::* convert, Words::Multiply multiply) {
  auto is_native = [&](const Side& side) { return has_native && side.codec == native; };
  auto stage_of = [&](const Side& side) {
    const Stages& stages = stages_of(side.codec);
    if (!(stages.*convert)) refuse("this codec in this product");
    return is_native(side) ? stages.unchanged : stages.*convert;
  };
  return {.count = ceil_div(int(p.dim), elements),
          .in_place = is_native(p.d) && p.dim % elements == 0,
          .stage_query = stage_of(p.q),
          .stage_document = stage_of(p.d),
          .multiply = multiply};
}

inline Words float_words(const Problem& p, Stage Stages::* rounded) {
  Words words = words_holding(p, 1, Codec::kFloat32, p.product == Codec::kFloat32, rounded,
                              multiply_panel<FloatProduct>);
  // Rows of the product's own type need no rounding.
  const Stage widened = stages_of(p.product).as_float32;
  if (p.q.codec == p.product) words.stage_query = widened;
  if (p.d.codec == p.product) words.stage_document = widened;
  words.inverse_norms = inverse_norms<Float32>;
  return words;
}

inline Words bfloat16_words(const Problem& p) {
  Words words = words_holding(p, 2, Codec::kBFloat16, true, &Stages::as_bfloat16,
                              multiply_panel<BFloat16Product>);
  words.inverse_norms = inverse_norms<BFloat16>;
  return words;
}

inline Words code_words(const Problem& p) {
  Words words = words_holding(p, kCodesPerWord, Codec::kInt8, sizeof(Code) == 1, &Stages::as_codes,
                              multiply_panel<Int8Product>);
  words.convert_sums = convert_sums<Int8Product>;
  return words;
}

template <class Product>
Words sign_words(const Problem& p) {
  // Signs differ alike in any order of the bits, if both sides have it and no word has spare bits.
  const bool are_alike = p.q.codec == p.d.codec && p.dim % 32 == 0;
  Words words =
      words_holding(p, 32, p.d.codec, are_alike, &Stages::as_signs, multiply_panel<Product>);
  words.shares_lanes = Product::kSharesLanes;
  words.most_tile_rows = Product::kMostRows;
  words.convert_sums = convert_sums<SignProduct>;
  if (!p.q.scale && !p.d.scale) words.multiply_best = multiply_nearest<Product>;
  return words;
}

inline Words words_of_product(const Problem& p) {
  switch (p.product) {
    case Codec::kFloat32:
      return float_words(p, &Stages::as_float32);
    case Codec::kFloat16:
      return float_words(p, &Stages::rounded_to_float16);
    case Codec::kBFloat16:
      if constexpr (kHasBFloat16Product) return bfloat16_words(p);
      else return float_words(p, &Stages::rounded_to_bfloat16);
    case Codec::kInt8:
      return code_words(p);
    case Codec::kBits:
      return chip_features().avx512_popcount ? sign_words<PopcountProduct>(p)
                                             : sign_words<SignProduct>(p);
    default:
      refuse("this product");
  }
}

inline Words words_of(const Problem& p) {
  const Words words = words_of_product(p);
  if (p.normalize && !words.inverse_norms) refuse("cosines in an integer product");
  return words;
}

}  // namespace lateops::LATEOPS_ISA
