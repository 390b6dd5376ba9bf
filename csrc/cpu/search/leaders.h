// The documents with the best estimates so far. Their order is total, so the result does not depend
// on which thread saw which document.
#pragma once

#include <algorithm>

#include "../vectors/buffer.h"

namespace lateops::LATEOPS_ISA::search {

// A type of this namespace, so that each instruction set has its own copy of the sorting code.
struct Ranked {
  uint64_t bits;  // higher is better: the estimate above, and the inverted position below

  static LATEOPS_INLINE Ranked of(float estimate, uint32_t position) {
    estimate += 0.0f;  // which turns -0 into 0
    const uint32_t x = load<uint32_t>(&estimate);
    return {uint64_t(x ^ (uint32_t(int32_t(x) >> 31) | 1u << 31)) << 32 | ~position};
  }
  int64_t position() const { return ~uint32_t(bits); }
  bool operator<(Ranked other) const { return bits > other.bits; }  // the best comes first
};

class Leaders {
 public:
  // At most `burst` documents are offered between two calls of `make_room`.
  Leaders(int64_t size, int64_t burst) : size_(size), held_(2 * size + burst) {}

  void clear() { count_ = 0, floor_ = 0; }

  // Without a branch, which would be mispredicted for each document that gets in.
  LATEOPS_INLINE void offer(Ranked document) {
    held_[count_] = document;
    count_ += document.bits >= floor_;
  }

  void make_room() {
    if (count_ >= 2 * size_) trim();
  }

  void take_from(const Leaders& other) {
    for (int64_t n = 0; n < other.count_; ++n) offer(other.held_[n]), make_room();
  }

  void write(int64_t* positions) {
    trim();
    std::sort(&held_[0], &held_[count_]);
    for (int64_t n = 0; n < size_; ++n) positions[n] = n < count_ ? held_[n].position() : -1;
  }

 private:
  void trim() {
    if (count_ <= size_) return;
    std::nth_element(&held_[0], &held_[size_ - 1], &held_[count_]);
    count_ = size_, floor_ = held_[size_ - 1].bits;
  }

  const int64_t size_;
  Buffer<Ranked> held_;
  int64_t count_ = 0;
  uint64_t floor_ = 0;
};

}  // namespace lateops::LATEOPS_ISA::search
