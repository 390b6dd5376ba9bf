#include "scratch.h"

#include <cstdint>
#include <new>

namespace lateops {
namespace {

constexpr size_t kLine = 64;
thread_local StackSpace* current = nullptr;

#ifdef __SANITIZE_ADDRESS__
constexpr bool kIsSanitized = true;  // the sanitizer only sees the ends of buffers on the heap
#else
constexpr bool kIsSanitized = false;
#endif

}  // namespace

StackSpace::StackSpace() : outer_(current) { current = this; }
StackSpace::~StackSpace() { current = outer_; }

Allocation::Allocation(size_t bytes) {
  StackSpace* const space = current;
  if (!kIsSanitized && space && bytes <= sizeof space->bytes_ - space->used_) {
    data = space->bytes_ + space->used_;
    space->used_ += (bytes + kLine - 1) & -kLine;
  } else {
    on_heap_ = ::operator new(bytes + kLine);
    data = reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(on_heap_) + kLine - 1) & -kLine);
  }
}

}  // namespace lateops
