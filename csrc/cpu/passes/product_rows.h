// A side's rows as the backward passes read them: rounded to the product, and held in its element.
#pragma once

#include "../codecs/staging.h"

namespace lateops::LATEOPS_ISA {

template <class Element>
struct ProductType;
template <>
struct ProductType<Float32> {
  static constexpr Codec kCodec = Codec::kFloat32;
  static constexpr auto kStage = &Stages::as_float32;
};
template <>
struct ProductType<Float16> {
  static constexpr Codec kCodec = Codec::kFloat16;
  static constexpr auto kStage = &Stages::as_float16;
};
template <>
struct ProductType<BFloat16> {
  static constexpr Codec kCodec = Codec::kBFloat16;
  static constexpr auto kStage = &Stages::as_bfloat16;
};

template <class Body>
LATEOPS_INLINE void with_element(Codec product, Body body) {
  switch (product) {
    case Codec::kFloat16:
      return body(Float16{});
    case Codec::kBFloat16:
      return body(BFloat16{});
    case Codec::kFloat32:
    case Codec::kInt8:  // the weights of integer rows have gradients
    case Codec::kBits:
      return body(Float32{});
    default:
      refuse("this product");
  }
}

template <class Element>
class ProductRows {
 public:
  ProductRows(const Problem& p, const Side& side)
      : side_(side), dim_(p.dim),
        stage_(side.codec == Type::kCodec ? nullptr : stages_of(side.codec).*Type::kStage) {}

  bool are_in_place() const { return !stage_; }

  // The stored row itself, or its copy in `space`.
  LATEOPS_INLINE const char* read(const char* stored, int64_t token, Vec* space) const {
    if (are_in_place()) return stored;
    stage_row(stage_, side_, dim_, stored, token, space);
    return reinterpret_cast<const char*>(space);
  }

 private:
  using Type = ProductType<Element>;

  const Side& side_;
  const int dim_;
  const Stage stage_;
};

}  // namespace lateops::LATEOPS_ISA
