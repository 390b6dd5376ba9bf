// Memory that is needed next, fetched a little at every step of the work. Left to the hardware,
// rows that are read side by side arrive late, and reranking takes 40% longer.
#pragma once

#include "simd.h"

namespace lateops::LATEOPS_ISA {

constexpr int kCacheLine = 64;

template <class T>
LATEOPS_INLINE void prefetch_all(const T* first, int count) {
  const uintptr_t end = reinterpret_cast<uintptr_t>(first + count);
  for (uintptr_t at = reinterpret_cast<uintptr_t>(first) & -kCacheLine; at < end; at += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(at));
}

struct Prefetch {
  const char* next = nullptr;
  int64_t step = 0;  // in bytes; what a step does not cover in `Lines` is skipped

  template <int Lines = 1>
  LATEOPS_INLINE void advance() {
    LATEOPS_UNROLL
    for (int n = 0; n < Lines; ++n) __builtin_prefetch(next + n * kCacheLine);
    next += step;
  }
};

}  // namespace lateops::LATEOPS_ISA
