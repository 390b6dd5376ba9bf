// Where the kernels' scratch space comes from. A call needs some twenty buffers, and for a small
// one the heap would take longer than the arithmetic.
#pragma once

#include <cstddef>

namespace lateops {

// While one lives, its thread's allocations come from it for as long as they fit.
class StackSpace {
 public:
  StackSpace();
  StackSpace(const StackSpace&) = delete;
  ~StackSpace();

 private:
  friend class Allocation;

  StackSpace* const outer_;
  size_t used_ = 0;
  alignas(64) char bytes_[48 << 10];
};

// Aligned to a cache line. It must not outlive the StackSpace of the thread that made it.
class Allocation {
 public:
  explicit Allocation(size_t bytes);
  Allocation(const Allocation&) = delete;
  __attribute__((always_inline)) ~Allocation() {
    if (on_heap_) ::operator delete(on_heap_);
  }

  void* data;

 private:
  void* on_heap_ = nullptr;
};

}  // namespace lateops
