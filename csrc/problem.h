// The canonical problem as native kernels see it, and the addressing of every layout.
#pragma once

#include "fields.h"

#ifdef __CUDACC__
#define LATEOPS_INLINE __host__ __device__ __forceinline__
#else
// Always inlined, so that the linker never picks a copy built for another instruction set.
#define LATEOPS_INLINE inline __attribute__((always_inline))
#endif

namespace lateops {

constexpr uint16_t kNoWinner = 0xffff;
constexpr float kLog2e = 1.4426950408889634f;

// One query or document. Where its id or offsets are out of range it has no rows and is not valid.
struct Item {
  const char* rows;
  int64_t first_token;  // into the side's mask, weight and gradient
  int length;
  bool valid;
};

struct Side : SideFields {
  LATEOPS_INLINE const char* first_row() const { return reinterpret_cast<const char*>(first); }
  // Id -1 is an empty document.
  LATEOPS_INLINE Item item(int64_t id) const {
    const char* const values = first_row();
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
struct Problem : ProblemFields<Side> {
  LATEOPS_INLINE int64_t document_id(int64_t query, int64_t slot) const {
    if (!listed) return candidates ? candidates[slot] : slot;
    return candidates ? candidates[query * slots + slot] : query * slots + slot;
  }
};

// Gradients are contiguous, and null when not wanted.
struct SideGradient {
  void* values;
  float* weight;
};

// With candidates, document n is in the pairs pair_order[pair_starts[n] : pair_starts[n + 1]].
struct Gradients : GradientFields {
  LATEOPS_INLINE SideGradient q() const { return {q_values, q_weight}; }
  LATEOPS_INLINE SideGradient d() const { return {d_values, d_weight}; }
};

static_assert(sizeof(Problem) == sizeof(ProblemFields<SideFields>));
static_assert(sizeof(Gradients) == sizeof(GradientFields));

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
