// What a shortlist is computed from. search/coding/sketches.py describes the estimate, and
// _backends/cpu_search.py packs these structs. Every field takes 8 bytes.
#pragma once

#include <cstdint>

namespace lateops {

struct Sketches {
  int64_t count;
  const int64_t* offsets;
  const uint16_t* ids;   // each below the number of centroids
  const uint8_t* gains;  // may be null
  const int8_t* signs;   // null in all runs or in none
  const float* scales;
};

struct ShortlistRequest {
  const float* q_rows;
  const int64_t* q_offsets;  // valid, or null when padded
  const uint8_t* q_mask;
  const float* q_weight;
  int64_t queries, q_length, q_item_stride, q_row_stride;  // strides are in floats
  int64_t dim;
  const int8_t* centroids;  // each padded with zeros to whole 32-bit words
  const float* centroid_scales;
  int64_t centroid_count;
  const Sketches* runs;  // with fewer than 2^32 documents in all
  int64_t run_count;
  const uint8_t* allowed;  // for each document; may be null. At least `size` are allowed.
  int64_t size;
  int64_t* positions;  // the result: [queries, size], best first
};

static_assert(sizeof(Sketches) == 6 * 8 && sizeof(ShortlistRequest) == 17 * 8);

}  // namespace lateops
