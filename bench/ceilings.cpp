// Loops that do nothing but multiply, or nothing but read. ceilings.py builds and times them.
#include <cstdint>

#ifdef __AVX512F__
#include <immintrin.h>
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes), aligned(4)));
constexpr int kChains = 14;  // enough to hide the latency of two pipelines
volatile float unknown = 1e-3f;

// Returns the number of floating-point operations done.
template <class Step>
double repeat(int steps, int flops_per_lane, Step step) {
  Vec sums[kChains];
  const Vec factor = unknown - Vec{};
  for (Vec& sum : sums) sum = unknown - Vec{};
  for (int n = 0; n < steps; ++n) {
#pragma GCC unroll 16
    for (Vec& sum : sums) sum = step(sum, factor);
  }
  for (const Vec& sum : sums) unknown = sum[0] < 0 ? 0 : 1e-3f;
  return double(steps) * kChains * kLanes * flops_per_lane;
}

extern "C" double multiply_float32(int steps) {
  return repeat(steps, 2, [](Vec sum, Vec x) { return sum * x + x; });
}

extern "C" double multiply_bfloat16(int steps) {
#ifdef __AVX512BF16__
  return repeat(steps, 4,
                [](Vec sum, Vec x) { return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(x)); });
#else
  return multiply_float32(steps);
#endif
}

// Four streams at once, which is what a core needs to reach its bandwidth.
extern "C" void read_memory(const Vec* data, int64_t bytes) {
  const int64_t quarter = bytes / sizeof(Vec) / 4;
  Vec sum{};
  for (int64_t n = 0; n < quarter; ++n)
    sum += (data[n] + data[n + quarter]) + (data[n + 2 * quarter] + data[n + 3 * quarter]);
  unknown = sum[0] < 0 ? 0 : 1e-3f;
}
