// Everything that the kernels need of the device, as thin wrappers. tests/cuda_emulation has a
// header of the same name, with which the same kernels run on the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#define LATEOPS_DEVICE __device__ __forceinline__
#define LATEOPS_KERNEL(threads, resident) __global__ __launch_bounds__(threads, resident) void
#define LATEOPS_UNROLL _Pragma("unroll")
#define LATEOPS_PRAGMA(text) _Pragma(#text)
#define LATEOPS_UNROLL_BY(passes) LATEOPS_PRAGMA(unroll passes)
#define LATEOPS_KEEP_LOOP LATEOPS_UNROLL_BY(1)

namespace lateops::cuda {

// Tags for the two element types. A word holds two elements, the first in its low half.
struct Float16 {};
struct BFloat16 {};

LATEOPS_DEVICE int thread_index() { return threadIdx.x; }
LATEOPS_DEVICE int64_t block_index() { return blockIdx.x; }
LATEOPS_DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

LATEOPS_DEVICE void sync_block() { __syncthreads(); }
// All 32 lanes must take part in these two.
LATEOPS_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0u, vote); }
template <class T>
LATEOPS_DEVICE T shuffle(T value, int from_lane) {
  return __shfl_sync(~0u, value, from_lane);
}

LATEOPS_DEVICE int lowest_bit(uint64_t bits) { return __ffsll(bits) - 1; }
LATEOPS_DEVICE float as_float(uint32_t bits) { return __uint_as_float(bits); }
LATEOPS_DEVICE uint32_t as_bits(float x) { return __float_as_uint(x); }

LATEOPS_DEVICE float max_keeping_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}
LATEOPS_DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}
// These two, unlike 1 / x and sqrt, need no call to a slow path.
LATEOPS_DEVICE float fast_reciprocal(float x) { return __fdividef(1.0f, x); }
LATEOPS_DEVICE float fast_rsqrt(float x) { return rsqrtf(x); }

LATEOPS_DEVICE float decode(Float16, uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
LATEOPS_DEVICE float decode(BFloat16, uint16_t bits) { return as_float(uint32_t(bits) << 16); }
LATEOPS_DEVICE uint16_t encode(Float16, float x) { return __half_as_ushort(__float2half_rn(x)); }
LATEOPS_DEVICE uint16_t encode(BFloat16, float x) {
  return __bfloat16_as_ushort(__float2bfloat16_rn(x));
}

// One access of sizeof(T) bytes, at an address that is a multiple of that.
template <class T>
LATEOPS_DEVICE T& aligned(void* address) {
  return *static_cast<T*>(address);
}
template <class T>
LATEOPS_DEVICE T aligned(const void* address) {
  return *static_cast<const T*>(address);
}

LATEOPS_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Starts copying 16 aligned bytes to shared memory; or, without reading, zeros.
LATEOPS_DEVICE void copy_async(char* to, const char* from, bool reads) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(reads ? 16 : 0)
               : "memory");
}
LATEOPS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until at most `Pending` of this thread's committed groups are unfinished.
template <int Pending>
LATEOPS_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Four 8x8 matrices. Lane 8m + r names row r of matrix m; lane 4g + t gets, of each matrix,
// elements 2t and 2t + 1 of row g, or with `Transposed` of column g.
template <bool Transposed>
LATEOPS_DEVICE void load_matrices(uint32_t (&m)[4], const char* row) {
  if constexpr (Transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// c[16, 8] += a[16, 16] b[16, 8]. Lane 4g + t holds, each time with the element after it:
//   a: (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8)
//   b: (2t, g), (2t + 8, g), running down the column
//   c: (g, 2t), (g + 8, 2t)
#define LATEOPS_MMA(Element, type)                                                      \
  LATEOPS_DEVICE void mma(Element, float (&c)[4], const uint32_t (&a)[4], uint32_t b0,  \
                          uint32_t b1) {                                                \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));       \
  }
LATEOPS_MMA(Float16, "f16")
LATEOPS_MMA(BFloat16, "bf16")

}  // namespace lateops::cuda
