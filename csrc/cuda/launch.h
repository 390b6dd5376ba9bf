// The CUDA backend's entry points. None of them waits for the device or allocates on it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "../problem.h"

namespace lateops::cuda {

// Queries stay in shared memory at their full depth, and tensor cores truncate a running sum.
constexpr int kMaxDim = 512;

// The device must be the current one.
struct Place {
  uintptr_t stream;
  int multiprocessors;
  // Scratch memory from torch, which stays valid for all work that the call queues.
  std::function<uintptr_t(size_t bytes)> allocate;
};

struct Tile {
  int rows;      // the most query tokens that a forward block may hold
  int programs;  // blocks to aim for on each multiprocessor
};

// Throws if the driver is too old, or the module has no code for the current device.
void require_device();
void forward(const Problem&, Tile, const Place&);
void backward(const Problem&, const Gradients&, Tile, const Place&);

}  // namespace lateops::cuda
