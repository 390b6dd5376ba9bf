// Owned memory for the kernels' scratch space.
#pragma once

#include <cstddef>
#include <new>

#include "prefetch.h"

namespace lateops::LATEOPS_ISA {

// Uninitialised, and aligned to a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(size_t count) : memory_(::operator new(count * sizeof(T) + kCacheLine)) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { ::operator delete(memory_); }
  operator T*() const { return data_; }

 private:
  void* memory_;
  T* data_ =
      reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(memory_) + kCacheLine - 1) & -kCacheLine);
};

// One T per thread, made by that thread when it first asks.
template <class T>
class PerThread {
 public:
  explicit PerThread(int threads) : slots_(threads), threads_(threads) {
    for (int n = 0; n < threads; ++n) slots_[n] = nullptr;
  }
  ~PerThread() {
    for (int n = 0; n < threads_; ++n) delete slots_[n];
  }
  template <class... Arguments>
  T& get(int thread, const Arguments&... arguments) {
    if (!slots_[thread]) slots_[thread] = new T(arguments...);
    return *slots_[thread];
  }

 private:
  Buffer<T*> slots_;
  int threads_;
};

}  // namespace lateops::LATEOPS_ISA
