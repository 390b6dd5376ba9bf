// Owned memory for the kernels' scratch space.
#pragma once

#include <cstddef>
#include <new>

#include "../scratch.h"
#include "prefetch.h"

namespace lateops::LATEOPS_ISA {

// Uninitialised, and aligned to a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(size_t count) : memory_(count * sizeof(T)) {}
  operator T*() const { return static_cast<T*>(memory_.data); }

 private:
  Allocation memory_;
};

// One T per thread, made by that thread when it first asks.
template <class T>
class PerThread {
 public:
  explicit PerThread(int threads) : slots_(threads), threads_(threads) {
    for (int n = 0; n < threads; ++n) slots_[n].made = false;
  }
  ~PerThread() {
    for (int n = 0; n < threads_; ++n)
      if (slots_[n].made) slots_[n].value().~T();
  }
  template <class... Arguments>
  T& get(int thread, const Arguments&... arguments) {
    Slot& slot = slots_[thread];
    if (!slot.made) new (slot.bytes) T(arguments...), slot.made = true;
    return slot.value();
  }

 private:
  // Whole cache lines, so that no two threads write to one.
  struct alignas(kCacheLine) Slot {
    alignas(kCacheLine) char bytes[sizeof(T)];
    bool made;

    T& value() { return *std::launder(reinterpret_cast<T*>(bytes)); }
  };

  Buffer<Slot> slots_;
  int threads_;
};

}  // namespace lateops::LATEOPS_ISA
