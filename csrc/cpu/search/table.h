// Some of a query's tokens, and the table of their cosines with every centroid.
#pragma once

#include "../codecs/rows.h"
#include "../products/multiply.h"
#include "../vectors/buffer.h"
#include "entries.h"

namespace lateops::LATEOPS_ISA::search {

using Product = ByteProduct;

template <class Entries>
class Table {
 public:
  static constexpr int kTokens = kTableTokens<Entries>, kVectors = kTokens / kLanes;
  static constexpr int kPanel = kVectors < kPanelVectors ? kVectors : kPanelVectors;
  static constexpr int kBlock = 48;  // centroids at a time: whole register tiles of 8, 6 and 4

  explicit Table(const ShortlistRequest& r)
      : r_(r), steps_(ceil_div(int(r.dim), 4)), codes_(kVectors * steps_),
        rows_(r.centroid_count * kRowBytes) {}

  void clear() {
    std::memset(codes_, 0, kVectors * steps_ * sizeof(Vec));
    for (int n = 0; n < kTokens; ++n) weights[n] = scales_[n] = 0;
    std::memset(flips, 0, sizeof flips);
    tokens_ = 0;
  }

  // A token that is zero or not finite ranks all documents alike, and so gets no weight.
  void add(const float* row, float weight) {
    const int token = tokens_++, vector = token / kLanes;
    const char* const bytes = reinterpret_cast<const char*>(row);
    Vec largest{}, probe{};
    read_row<Float32>(bytes, int(r_.dim), [&](int, Vec x) LATEOPS_INLINED {
      largest = max(max(x, -x), largest), probe += x * 0;
    });
    if (sum_lanes(probe) != 0) return;
    float scale = 0;
    for (int n = 0; n < kLanes; ++n) scale = max(largest[n], scale);
    scale = max(scale / 127, __FLT_MIN__);
    Vec* panel = codes_ + vector / kPanel * kPanel * steps_ + vector % kPanel;
    Vec sums{};  // of whole numbers, below 2^24 in each lane
    read_row<Float32>(bytes, int(r_.dim), [&](int n, Vec x) LATEOPS_INLINED {
      constexpr float kRounder = 3 << 22;  // adding it leaves no bits for a fraction
      const Vec codes = x / scale + kRounder - kRounder;
      const Octets narrow = __builtin_convertvector(__builtin_convertvector(codes, Ints), Octets);
      for (int word = 0, step = n * kLanes / 4; word < kLanes / 4 && step < steps_; ++word, ++step)
        std::memcpy(reinterpret_cast<char*>(panel + step * kPanel) + token % kLanes * 4,
                    reinterpret_cast<const char*>(&narrow) + 4 * word, 4);
      sums += codes * codes;
    });
    const float squares = sum_lanes(sums);
    if (!squares) return;
    const float length = __builtin_sqrtf(squares);
    scales_[token] = kTopLevel / length;
    weights[token] = weight * (length * scale);
    if constexpr (Entries::kPerWord == 2) {
      const int word = token / (2 * kWords) * kWords + token % kWords;
      flips[2 * word + token / kWords % 2] = weight < 0 ? 0x7f : 0x80;
    }
  }

  // After the last `add`. VNNI's product has an excess, which is what a row of zeros gives.
  void finish() {
    Buffer<char> zeros(4 * steps_);
    std::memset(zeros, 0, 4 * steps_);
    const char* row = zeros;
    for (int v = 0; v < kVectors; v += kPanel) multiply_by(v, &row, 1, excess_ + v);
  }

  // The rows of the centroids [begin, end).
  void fill(int64_t begin, int64_t end) {
    const char* centroids[kBlock];
    Vec sums[kVectors / kPanel][kBlock * kPanel];
    for (; begin < end; begin += kBlock) {
      const int count = int(min<int64_t>(end - begin, kBlock));
      for (int n = 0; n < count; ++n)
        centroids[n] = reinterpret_cast<const char*>(r_.centroids) + (begin + n) * 4 * steps_;
      for (int v = 0; v < kVectors; v += kPanel) multiply_by(v, centroids, count, sums[v / kPanel]);
      for (int n = 0; n < count; ++n) {
        alignas(Vec) int32_t levels[kTokens];
        LATEOPS_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Ints sum = Ints(sums[v / kPanel][n * kPanel + v % kPanel]) - Ints(excess_[v]);
          const Vec level = __builtin_convertvector(sum, Vec) * load(scales_ + v * kLanes) *
                            r_.centroid_scales[begin + n];
          // Conversion truncates, which rounds a positive number that has been raised by a half.
          store(levels + v * kLanes,
                __builtin_convertvector(level + 128.5f, Ints) + (Entries::kZeroLevel - 128));
        }
        store_row<Entries>(rows_ + (begin + n) * kRowBytes, levels);
      }
    }
  }

  bool is_full() const { return tokens_ == kTokens; }
  const char* rows() const { return rows_; }

  float weights[kTokens];
  int16_t flips[kRowBytes / 2];  // for SignedEntries, laid out like a row

 private:
  void multiply_by(int vector, const char* const* rows, int count, Vec* out) const {
    Prefetch nothing;
    const Operands operands{rows, codes_ + vector * steps_, out, steps_};
    constexpr int kRows = tile_rows(kPanel, Product::kTemporaries, Product::kMostRows);
    multiply_tiles<Product, Dense<1>, kPanel>(operands, count, nothing,
                                              std::make_index_sequence<kRows>{});
  }

  const ShortlistRequest& r_;
  const int steps_;
  int tokens_ = 0;
  Buffer<Vec> codes_;  // as [panel][step][vector]
  Buffer<char> rows_;
  float scales_[kTokens];
  Vec excess_[kVectors];
};

}  // namespace lateops::LATEOPS_ISA::search
