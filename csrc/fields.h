// Written by `make fields` from python/lateops/_core/fields.py. Do not edit.
// clang-format off
#pragma once

#include <cstddef>
#include <cstdint>

namespace lateops {

constexpr int64_t kLayout = 3197271371;
constexpr int kMostDim = 4096;
constexpr int kMostKernels = 64;
constexpr int kThresholds = 8;
constexpr float kNormFloor = 1e-12f;

enum class Codec : int64_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kFloat8,
  kInt8,
  kBits,
  kOffsetBits,
  kLowFirstBits,
  kResidual4,
  kResidual2,
};

enum class Fold : int64_t {
  kMax,
  kLogSumExp,
  kCounts,
  kAbove,
  kCeiling,
};

struct SideFields {
  uintptr_t first;  // the address of the first row
  const char* const* addresses;  // per item, for a table
  const int64_t* offsets;  // null when padded
  const uint8_t* mask;
  const float* weight;
  const float* scale;  // per token, for rows of integers
  const uint16_t* centroid_ids;
  const uint16_t* factors;  // bfloat16 [tokens, 2]
  const uint16_t* centroids;  // float16 [K, dim]
  const float* levels;
  Codec codec;
  int64_t count;
  int64_t length;
  int64_t tokens;
  int64_t group_size;
  int64_t group_stride;  // strides are in bytes
  int64_t item_stride;
  int64_t row_stride;
};

template <class Side>
struct ProblemFields {
  int64_t layout;
  Side q, d;
  const int64_t* candidates;
  int64_t listed;
  int64_t slots;
  Fold fold;
  int64_t width;  // values per (pair, query token)
  const float* mu;
  const float* sigma;
  const float* thresholds;  // [q.tokens, kThresholds]
  double temperature;
  double shift;
  double floor;
  Codec product;  // what both sides are loaded as
  int64_t dim;
  int64_t normalize;
  int64_t per_token;
  double empty_score;
  float* scores;  // [pairs, width]; any result may be null
  float* token_values;  // [pairs, q.length, width]
  uint16_t* winners;  // [pairs, q.length]
};

struct GradientFields {
  const float* upstream;  // [pairs] for a sparse pass unless per_token, else [pairs, q.length, width]
  const int64_t* pair_order;  // with candidates only
  const int64_t* pair_starts;
  void* q_values;  // contiguous, in the side's codec; null if not wanted
  float* q_weight;
  void* d_values;
  float* d_weight;
  float* kernels;  // [2, K]: mu, then sigma
};

static_assert(offsetof(SideFields, first) == 0);
static_assert(offsetof(SideFields, addresses) == 8);
static_assert(offsetof(SideFields, offsets) == 16);
static_assert(offsetof(SideFields, mask) == 24);
static_assert(offsetof(SideFields, weight) == 32);
static_assert(offsetof(SideFields, scale) == 40);
static_assert(offsetof(SideFields, centroid_ids) == 48);
static_assert(offsetof(SideFields, factors) == 56);
static_assert(offsetof(SideFields, centroids) == 64);
static_assert(offsetof(SideFields, levels) == 72);
static_assert(offsetof(SideFields, codec) == 80);
static_assert(offsetof(SideFields, count) == 88);
static_assert(offsetof(SideFields, length) == 96);
static_assert(offsetof(SideFields, tokens) == 104);
static_assert(offsetof(SideFields, group_size) == 112);
static_assert(offsetof(SideFields, group_stride) == 120);
static_assert(offsetof(SideFields, item_stride) == 128);
static_assert(offsetof(SideFields, row_stride) == 136);
static_assert(sizeof(SideFields) == 144);
static_assert(offsetof(ProblemFields<SideFields>, candidates) == 296);
static_assert(offsetof(ProblemFields<SideFields>, listed) == 304);
static_assert(offsetof(ProblemFields<SideFields>, slots) == 312);
static_assert(offsetof(ProblemFields<SideFields>, fold) == 320);
static_assert(offsetof(ProblemFields<SideFields>, width) == 328);
static_assert(offsetof(ProblemFields<SideFields>, mu) == 336);
static_assert(offsetof(ProblemFields<SideFields>, sigma) == 344);
static_assert(offsetof(ProblemFields<SideFields>, thresholds) == 352);
static_assert(offsetof(ProblemFields<SideFields>, temperature) == 360);
static_assert(offsetof(ProblemFields<SideFields>, shift) == 368);
static_assert(offsetof(ProblemFields<SideFields>, floor) == 376);
static_assert(offsetof(ProblemFields<SideFields>, product) == 384);
static_assert(offsetof(ProblemFields<SideFields>, dim) == 392);
static_assert(offsetof(ProblemFields<SideFields>, normalize) == 400);
static_assert(offsetof(ProblemFields<SideFields>, per_token) == 408);
static_assert(offsetof(ProblemFields<SideFields>, empty_score) == 416);
static_assert(offsetof(ProblemFields<SideFields>, scores) == 424);
static_assert(offsetof(ProblemFields<SideFields>, token_values) == 432);
static_assert(offsetof(ProblemFields<SideFields>, winners) == 440);
static_assert(sizeof(ProblemFields<SideFields>) == 448);
static_assert(offsetof(GradientFields, upstream) == 0);
static_assert(offsetof(GradientFields, pair_order) == 8);
static_assert(offsetof(GradientFields, pair_starts) == 16);
static_assert(offsetof(GradientFields, q_values) == 24);
static_assert(offsetof(GradientFields, q_weight) == 32);
static_assert(offsetof(GradientFields, d_values) == 40);
static_assert(offsetof(GradientFields, d_weight) == 48);
static_assert(offsetof(GradientFields, kernels) == 56);
static_assert(sizeof(GradientFields) == 64);

}  // namespace lateops
