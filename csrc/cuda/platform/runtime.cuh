// Everything that the launch code needs of the CUDA runtime. Every status is checked.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace lateops::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a later call does not report it again
  throw std::runtime_error(std::string("lateops: CUDA error: ") + cudaGetErrorString(status));
}

// Launches on a stream of the current device. Choosing that is left to torch: to switch back to a
// device that is not in use, as cudaSetDevice would, makes a context there and takes its memory.
class Queue {
 public:
  explicit Queue(uintptr_t stream) : stream_(cudaStream_t(stream)) {}

  // Throws if the driver cannot load the kernel for this device.
  template <class Arguments>
  void require(void (*kernel)(Arguments)) const {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel));
  }

  // The limit on shared memory is the same in every call, so threads cannot undo each other's.
  template <class Arguments>
  void launch(void (*kernel)(Arguments), int blocks, int threads, int shared_bytes,
              int shared_limit, Arguments arguments) const {
    if (shared_bytes > 48 << 10)
      check(
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit));
    void* pointers[] = {&arguments};
    check(cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), pointers, shared_bytes, stream_));
  }

 private:
  cudaStream_t stream_;
};

}  // namespace lateops::cuda
