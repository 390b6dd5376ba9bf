// The CUDA backend's entry points. None of them waits for the device or allocates on it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "../problem.h"

namespace lateops::cuda {

// Queries stay in shared memory at their full depth, and tensor cores truncate a running sum.
constexpr int kMaxDim = 512;

struct Place {
  int device;
  uintptr_t stream;
  // Scratch memory from torch, which stays valid for all work that the call queues.
  std::function<uintptr_t(size_t bytes)> allocate;
};

// Throws if the driver is too old, or the module has no code for the device.
void require_device(int device);
void forward(const Problem&, const Place&);
void backward(const Problem&, const Gradients&, const Place&);

}  // namespace lateops::cuda
