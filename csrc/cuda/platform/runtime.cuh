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

// Makes a device current for its lifetime, and launches on one of its streams.
class Queue {
 public:
  Queue(int device, uintptr_t stream) : device_(device), stream_(cudaStream_t(stream)) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~Queue() noexcept(false) {
    if (previous_ == device_) return;
    const cudaError_t status = cudaSetDevice(previous_);
    if (!std::uncaught_exceptions()) check(status);
  }

  int multiprocessors() const {
    int count;
    check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device_));
    return count;
  }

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
  int device_, previous_;
  cudaStream_t stream_;
};

}  // namespace lateops::cuda
