// Stands in for csrc/cuda/platform/runtime.cuh. The "stream" is a pointer to a count of launches.
#pragma once

#include <stdexcept>

#include "fibers.h"

namespace lateops::cuda {

class Queue {
 public:
  explicit Queue(uintptr_t stream) : launches_(reinterpret_cast<int64_t*>(stream)) {}

  template <class Arguments>
  void require(void (*)(Arguments)) const {}

  template <class Arguments>
  void launch(void (*kernel)(Arguments), int blocks, int threads, int shared_bytes,
              int shared_limit, Arguments arguments) const {
    static_assert(sizeof(Arguments) <= 4096);
    emulation::require(blocks > 0, "an empty grid");
    emulation::require(shared_bytes <= shared_limit && shared_limit <= 99 << 10,
                       "too much shared memory");
    ++*launches_;
    emulation::Block block(threads, shared_bytes, [&] { kernel(arguments); });
    // The first block runs in every order in turn, from one launch to the next.
    for (int n = 0; n < blocks; ++n) block.run(n, (n + *launches_) % 4);
  }

 private:
  int64_t* launches_;
};

}  // namespace lateops::cuda
