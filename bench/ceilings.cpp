// Loops that do nothing but multiply, or nothing but read. ceilings.py builds and times them.
#include <cstdint>

#include "../csrc/cpu/threads.h"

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

// So that the compiler cannot leave the work out.
void keep(Vec result) { volatile Vec kept = result; }

constexpr int kTasksPerThread = 16;

template <class Step>
void repeat(double flops, int flops_per_lane, lateops::Threads threads, Step step) {
  const int tasks = threads.count * kTasksPerThread;
  const int64_t steps = flops / (tasks * kChains * kLanes * flops_per_lane);
  threads.run(tasks, [&](int, int64_t) {
    Vec sums[kChains];
    const Vec factor = unknown - Vec{};
#pragma GCC unroll 16
    for (Vec& sum : sums) sum = unknown - Vec{};
    for (int64_t n = 0; n < steps; ++n) {
#pragma GCC unroll 16
      for (Vec& sum : sums) sum = step(sum, factor);
    }
#pragma GCC unroll 16
    for (const Vec& sum : sums) keep(sum);
  });
}

extern "C" void multiply(double flops, bool in_bfloat16, lateops::ParallelFor pool, int threads) {
#ifdef __AVX512BF16__
  if (in_bfloat16)
    return repeat(flops, 4, {pool, threads},
                  [](Vec sum, Vec x) { return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(x)); });
#endif
  repeat(flops, 2, {pool, threads}, [](Vec sum, Vec x) { return sum * x + x; });
}

// Four streams at once, and prefetches, are what a core needs to reach its bandwidth.
extern "C" void read_memory(const Vec* data, int64_t bytes, lateops::ParallelFor pool,
                            int threads) {
  constexpr int kAhead = 2048 / sizeof(Vec);
  const int tasks = threads * kTasksPerThread;
  const int64_t quarter = bytes / sizeof(Vec) / tasks / 4;
  lateops::Threads{pool, threads}.run(tasks, [&](int, int64_t task) {
    Vec sum{};
    for (const Vec *at = data + 4 * quarter * task, *end = at + quarter; at < end; ++at) {
#pragma GCC unroll 4
      for (int n = 0; n < 4; ++n) __builtin_prefetch(at + n * quarter + kAhead);
      sum += (at[0] + at[quarter]) + (at[2 * quarter] + at[3 * quarter]);
    }
    keep(sum);
  });
}
