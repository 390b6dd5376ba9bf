// The canonical problem as native kernels see it, and the addressing of every layout.
// python/lateops/backends/native.py packs these structs field by field, in 8-byte words.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define LATEOPS_INLINE __host__ __device__ __forceinline__
#else
// Always inlined, so that the linker never picks a copy built for another instruction set.
#define LATEOPS_INLINE inline __attribute__((always_inline))
#endif

namespace lateops {

// The last two are search's codes, with a scale per token. Under kSignBits queries are int8, and a
// document's element k is +1 if bit k % 8 of its byte k / 8 is set, else -1.
enum class Dtype : int64_t { kFloat32, kFloat16, kBFloat16, kInt8, kSignBits };
enum class Fold : int64_t { kMax, kLogSumExp, kCounts, kCeiling };

constexpr uint16_t kNoWinner = 0xffff;
constexpr int kMostKernels = 64;
constexpr float kNormFloor = 1e-12f;
constexpr float kLog2e = 1.4426950408889634f;

// One query or document. Where its id or offsets are out of range it has no rows and is not valid.
struct Item {
  const char* rows;
  int64_t first_token;  // into the side's mask, weight and gradient
  int length;
  bool valid;
};

struct Side {
  const char* values;
  const char* const* addresses;  // per item, when the items are separate allocations
  const int64_t* offsets;        // null when padded
  const uint8_t* mask;
  const float *weight, *scale;
  int64_t count, length, tokens;
  int64_t group_size, group_stride, item_stride, row_stride;  // strides in bytes

  // Id -1 is an empty document.
  LATEOPS_INLINE Item item(int64_t id) const {
    if (id < 0 || id >= count) return {values, 0, 0, id == -1};
    if (!offsets) {
      const int64_t group = group_size == count ? 0 : id / group_size;
      const int64_t start = group * group_stride + (id - group * group_size) * item_stride;
      return {values + start, id * length, int(length), true};
    }
    const int64_t begin = offsets[id], end = offsets[id + 1];
    if (begin < 0 || end < begin || end > tokens || end - begin > length)
      return {values, 0, 0, false};
    return {addresses ? addresses[id] : values + begin * row_stride, begin, int(end - begin), true};
  }
  LATEOPS_INLINE const char* row(const Item& item, int position) const {
    return item.rows + position * row_stride;
  }
  LATEOPS_INLINE bool is_real(const Item& item, int position) const {
    return position < item.length && (!mask || mask[item.first_token + position]);
  }
  LATEOPS_INLINE float weight_of(const Item& item, int position) const {
    return weight ? weight[item.first_token + position] : 1.0f;
  }
};

// Query n meets `slots` documents, and pair n * slots + slot indexes every result.
struct Problem {
  Side q, d;
  const int64_t* candidates;
  const float *mu, *sigma;
  int64_t dim, slots, listed, normalize;
  int64_t width;  // values per (pair, query token): K for the counts, else 1
  Dtype dtype;
  Fold fold;
  double empty_score, shift, floor, temperature;
  float* scores;        // [pairs, width]; each of the three may be null
  float* token_values;  // [pairs, q.length, width]
  uint16_t* winners;    // [pairs, q.length]

  LATEOPS_INLINE int64_t document_id(int64_t query, int64_t slot) const {
    if (!listed) return slot;
    return candidates ? candidates[query * slots + slot] : query * slots + slot;
  }
};

// Gradients are contiguous, and null when not wanted.
struct SideGradient {
  void* values;
  float* weight;
};

struct Gradients {
  const float* upstream;  // max: [pairs]; the dense folds: [pairs, q.length, width]
  // With candidates, document n is in the pairs pair_order[pair_starts[n] : pair_starts[n + 1]].
  const int64_t *pair_order, *pair_starts;
  SideGradient q, d;
  float* kernels;  // [2, K]: mu, then sigma
};

// The pairs that one document takes part in, in rising order.
struct PairsOfDocument {
  const int64_t* order;
  int64_t first, slots, count;
  bool listed;

  PairsOfDocument() = default;
  LATEOPS_INLINE PairsOfDocument(const Problem& p, const Gradients& g, int64_t id)
      : order(g.pair_order), first(id), slots(p.slots), count(p.listed ? 1 : p.q.count),
        listed(p.listed) {
    if (p.candidates) first = g.pair_starts[id], count = g.pair_starts[id + 1] - first;
  }
  LATEOPS_INLINE int64_t operator[](int64_t n) const {
    return order ? order[first + n] : first + n * slots;
  }
  LATEOPS_INLINE int64_t query(int64_t n) const { return listed ? (*this)[n] / slots : n; }
};

}  // namespace lateops
