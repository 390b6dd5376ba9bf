// How stored bytes become numbers: one policy for each codec of _core/codecs.py. It offers
//   kBits                        per stored element
//   floats<To>(row, token, put)  calls put(k, the elements from k on), and ends with zeros up to a
//                                whole vector; a later call may overwrite an earlier one's lanes
//   codes(row, to)               if it holds integers: them, with zeros up to a whole word
//   signs(row, use)              if it holds bits: calls use(k, 64 from k on, lowest first)
//   Gradient                     if it has one: the element that it is written in
#pragma once

#include "../vectors/prefetch.h"
#include "../vectors/shuffles.h"
#include "codes.h"
#include "rows.h"

namespace lateops::LATEOPS_ISA {

struct CodecDefaults {
  const Side& side;
  const int dim;

  CodecDefaults(const Side& side, int dim) : side(side), dim(dim) {}
  // Prefetches what it needs besides the rows: for the next block's tokens, and then for one token
  // a few rows before its turn.
  static void expect(const Side&, int64_t, int) {}
  void approach(int64_t) const {}

  // What multiplies a row of integers. Like the row, it is rounded to the product's type.
  template <class To>
  LATEOPS_INLINE Vec scale(int64_t token) const {
    return side.scale ? Rounded<To>::encode(splat(side.scale[token])) : splat(1);
  }
};

template <class Element>
struct Floats : CodecDefaults {
  using CodecDefaults::CodecDefaults;
  static constexpr int kBits = 8 * kElementBytes<Element>;

  template <class To, class Put>
  LATEOPS_INLINE void floats(const char* row, int64_t, Put put) const {
    read_row<Element>(row, dim, [&](int n, Vec x) LATEOPS_INLINED { put(n * kLanes, x); });
  }
};

template <class Element>
struct Trainable : Floats<Element> {
  using Floats<Element>::Floats;
  using Gradient = Element;
};

struct Integers : CodecDefaults {
  using CodecDefaults::CodecDefaults;
  static constexpr int kBits = 8;

  template <class To, class Put>
  LATEOPS_INLINE void floats(const char* row, int64_t token, Put put) const {
    const Vec factor = scale<To>(token);
    read_row<Int8>(row, dim, [&](int n, Vec x) LATEOPS_INLINED { put(n * kLanes, x * factor); });
  }
  LATEOPS_INLINE void codes(const char* row, Vec* to) const {
    for (int k = 0; k < dim; k += kCodesPerVector) *to++ = codes_of_bytes(row + k, dim - k);
  }
};

// A set bit is +1 and a clear one -1. `Flipped` has the bits of each byte that are inverted.
template <bool LowFirst, uint8_t Flipped = 0>
struct SignBits : CodecDefaults {
  using CodecDefaults::CodecDefaults;
  static constexpr int kBits = 1;

  // Bits past the row's last are clear.
  template <class Use>
  LATEOPS_INLINE void signs(const char* row, Use use) const {
    int k = 0;
    for (; k + 64 <= dim; k += 64) use(k, low_first(load<uint64_t>(row + k / 8)));
    if (const int rest = dim - k) {
      const uint64_t stored = load_up_to<uint64_t>(row + k / 8, ceil_div(rest, 8));
      use(k, low_first(stored) & ((uint64_t(1) << rest) - 1));
    }
  }
  template <class To, class Put>
  LATEOPS_INLINE void floats(const char* row, int64_t token, Put put) const {
    const Vec factor = scale<To>(token);
    const Bits own = (Bits{} + 1) << Bits(lane_numbers());
    signs(row, [&](int first, uint64_t bits) LATEOPS_INLINED {
      for (int k = first; k < min(first + 64, dim); k += kLanes, bits >>= kLanes) {
        const Vec x = (uint32_t(bits) & own) != 0 ? factor : -factor;
        put(k, k + kLanes <= dim ? x : lane_numbers() < dim - k ? x : Vec{});
      }
    });
  }
  LATEOPS_INLINE void codes(const char* row, Vec* to) const {
    Code* const end = reinterpret_cast<Code*>(to) + dim;
    signs(row, [&](int first, uint64_t bits) LATEOPS_INLINED {
      LATEOPS_UNROLL
      for (int n = 0; n < 64; n += kCodesPerVector)
        if (first + n < dim) *to++ = codes_of_signs(bits >> n);
    });
    if (dim % kCodesPerWord) store(end, uint32_t{});
  }

 private:
  static LATEOPS_INLINE uint64_t low_first(uint64_t bits) {
    constexpr uint64_t kEachByte = 0x0101010101010101;
    bits ^= Flipped * kEachByte;
    auto swap = [&](int width, uint64_t low) LATEOPS_INLINED {
      bits = (bits >> width & low * kEachByte) | (bits & low * kEachByte) << width;
    };
    if (!LowFirst) swap(4, 0x0f), swap(2, 0x33), swap(1, 0x55);
    return bits;
  }
};

// A row is factors[0] * centroids[id] + factors[1] * levels[codes]. In a row of W bytes, element k
// lies in byte k % W, and in the plane k / W of its bits.
template <int PlaneBits>
struct Residuals : CodecDefaults {
  static constexpr int kBits = PlaneBits, kPlanes = 8 / kBits;
  const int width = ceil_div(dim, kPlanes);
  const Lookup<1 << kBits> levels{side.levels};

  using CodecDefaults::CodecDefaults;
  static void expect(const Side& side, int64_t token, int count) {
    prefetch_all(side.centroid_ids + token, count);
    prefetch_all(side.factors + 2 * token, 2 * count);
  }
  LATEOPS_INLINE void approach(int64_t token) const { prefetch_all(centroid_of(token), dim); }

  template <class To, class Put>
  LATEOPS_INLINE void floats(const char* row, int64_t token, Put put) const {
    const uint16_t* const centroid = centroid_of(token);
    const Bits factors = load<uint32_t>(side.factors + 2 * token) + Bits{};  // two bfloat16
    const Token own{Vec(factors << 16), levels.times(Vec(factors & 0xffff0000))};
    if (dim % (kLanes * kPlanes)) return ragged_floats(row, centroid, own, dim, put);
    for (int64_t at = 0; at < width; at += kLanes) {
      const Bits bytes = widen(load<Octets>(row + at));
      LATEOPS_UNROLL
      for (int64_t plane = 0, k = at; plane < kPlanes; ++plane, k += width)
        put(k, own.decode(load<Halves>(centroid + k), bytes, plane));
    }
  }

 private:
  struct Token {
    Vec of_centroid;
    Lookup<1 << kBits> residuals;

    LATEOPS_INLINE Vec decode(Halves centroid, Bits bytes, int plane) const {
      return of_centroid * from_float16(centroid) + residuals[bytes >> plane * kBits];
    }
  };

  // Planes that are not whole vectors. It is kept apart, so that the usual loop has the registers.
  template <class Put>
  __attribute__((noinline)) static void ragged_floats(const char* row, const uint16_t* centroid,
                                                      Token own, int dim, Put put) {
    const int width = ceil_div(dim, kPlanes);
    for (int plane = 0; plane < kPlanes; ++plane)
      for (int at = 0, k = plane * width; at < width && k < dim; at += kLanes, k += kLanes)
        put(k, own.decode(load_up_to<Halves>(centroid + k, 2 * (dim - k)),
                          widen(load_up_to<Octets>(row + at, width - at)), plane));
    put(dim, Vec{});
  }

  LATEOPS_INLINE const uint16_t* centroid_of(int64_t token) const {
    return side.centroids + int64_t(side.centroid_ids[token]) * dim;
  }
};

}  // namespace lateops::LATEOPS_ISA
