// Real query tokens, one per vector lane. Short queries share vectors, and a long one is taken in
// several turns, so the scratch space stays the size of a tile.
#pragma once

#include "buffer.h"
#include "words.h"

namespace lateops::LATEOPS_ISA {

// The lanes that belong to one query.
struct Segment {
  int64_t query;
  int begin, end;
  bool continues;  // an earlier turn took the query's first tokens
};

// Where the next turn starts.
struct QueryCursor {
  int64_t query;
  int position = 0;
};

class QueryLanes {
 public:
  // Lanes whose words fill about `bytes` of cache, but no more than `queries` can use.
  static int capacity_for(const Problem& p, int bytes, int64_t queries) {
    constexpr int kPanel = kPanelVectors * kLanes;
    const int fitting = min(max(bytes / (4 * words_of(p).count) / kPanel, 1) * kPanel, 1024);
    return whole_vectors(min<int64_t>(fitting, max<int64_t>(queries * p.q.length, 1))) * kLanes;
  }

  QueryLanes(const Problem& p, int capacity)
      : capacity(capacity), segments(capacity), rows(capacity), tokens(capacity),
        positions(capacity), weights(capacity + kLanes), scales(capacity), excess(capacity), p_(p),
        words_(words_of(p)), panels_(capacity / kLanes * words_.count),
        staged_(kLanes * words_.vectors()) {}

  // Takes tokens from the cursor on, up to query `end`, and moves the cursor past them.
  void take(QueryCursor& at, int64_t end) {
    count = segment_count = 0;
    while (at.query < end && count < capacity && segment_count < capacity) {
      const Item item = p_.q.item(at.query);
      Segment segment{at.query, count, count, at.position > 0};
      for (; at.position < item.length && count < capacity; ++at.position) {
        if (!p_.q.is_real(item, at.position)) continue;
        rows[count] = p_.q.row(item, at.position);
        tokens[count] = item.first_token + at.position;
        positions[count] = at.position;
        weights[count++] = p_.q.weight_of(item, at.position);
      }
      segment.end = count;
      segments[segment_count++] = segment;
      if (at.position == item.length) at = {at.query + 1};
    }
    if (!count) return;
    store(scales + (vectors() - 1) * kLanes, Vec{});
    if (p_.normalize) words_.inverse_norms(rows, count, p_.dim, scales);
    for_each_panel(vectors(), [&](int first, int width) {
      for (int v = 0; v < width; ++v) transpose_vector(first + v, panel(first) + v, width);
      if (words_.are_codes()) measure_excess(first, width);
    });
    for (int lane = 0; words_.are_codes() && lane < count; ++lane)
      scales[lane] = p_.q.scale[tokens[lane]];
  }

  int vectors() const { return whole_vectors(count); }
  // The words of the panel that starts at this vector, as [word][vector].
  Vec* panel(int first_vector) const { return panels_ + first_vector * words_.count; }

  const int capacity;
  int count = 0, segment_count = 0;
  Buffer<Segment> segments;
  Buffer<const char*> rows;
  Buffer<int64_t> tokens;
  Buffer<int> positions;
  Buffer<float> weights, scales;  // the scales are inverse norms, or those of codes
  Buffer<int32_t> excess;         // what the int8 product gives for a row of zeros

 private:
  void measure_excess(int first_vector, int width) {
    for (int v = 0; v < width; ++v) {
      Ints sums{};
      for (int k = 0; k < words_.count; ++k)
        sums = Int8Product::add(sums, Vec{}, panel(first_vector)[k * width + v]);
      store(excess + (first_vector + v) * kLanes, sums);
    }
  }

  void transpose_vector(int vector, Vec* to, int stride) {
    const int row_vectors = words_.vectors(), real = min(count - vector * kLanes, kLanes);
    for (int n = 0; n < real; ++n)
      words_.stage_query(rows[vector * kLanes + n], p_.dim, staged_ + n * row_vectors);
    for (int v = 0; v < row_vectors; ++v) {
      Vec square[kLanes];
      LATEOPS_UNROLL
      for (int n = 0; n < kLanes; ++n) square[n] = n < real ? staged_[n * row_vectors + v] : Vec{};
      transpose(square);
      LATEOPS_UNROLL
      for (int n = 0; n < kLanes; ++n)
        if (v * kLanes + n < words_.count) to[(v * kLanes + n) * stride] = square[n];
    }
  }

  const Problem& p_;
  const Words words_;
  Buffer<Vec> panels_, staged_;
};

}  // namespace lateops::LATEOPS_ISA
