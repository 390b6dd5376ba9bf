// The main loop: a block of one document's real rows, multiplied by the query lanes.
#pragma once

#include "query_lanes.h"

namespace lateops::LATEOPS_ISA {

constexpr int kBlockRows = 60;  // whole register tiles of 10, 6 and 4 rows

// The similarities of one vector of query lanes with a block's rows.
struct Column {
  Vec* similarities;
  int stride, rows;
  const int* positions;

  LATEOPS_INLINE Vec& operator[](int row) const { return similarities[row * stride]; }
};

class DocumentRows {
 public:
  explicit DocumentRows(const Problem& p)
      : p_(p), words_(words_of(p)), staged_(words_.in_place ? 0 : kBlockRows * words_.vectors()) {}

  // Takes the next real rows from `at` on, below `end`; false when there are none. `following` is
  // where reading goes on after `end`. Masked rows are never read.
  bool take(const Item& item, int& at, int end, const char* following) {
    const Side& d = p_.d;
    int taken = 0, position = at;
    if (d.mask) {
      const uint8_t* mask = d.mask + item.first_token;
      for (; position < end && taken < kBlockRows; ++position) {
        positions[taken] = position;
        taken += mask[position] != 0;
      }
      while (position + 8 <= end && !load<uint64_t>(mask + position)) position += 8;
      while (position < end && !mask[position]) ++position;
    } else {
      taken = min(end - position, kBlockRows);
      for (int r = 0; r < taken; ++r) positions[r] = position + r;
      position += taken;
    }
    for (int r = 0; r < taken; ++r) words_at_[r] = rows[r] = d.row(item, positions[r]);
    for (int r = 0; !words_.in_place && r < taken; ++r) {
      Vec* staged = staged_ + r * words_.vectors();
      words_.stage(rows[r], p_.dim, staged);
      words_at_[r] = reinterpret_cast<const char*>(staged);
    }
    next_ = position < end ? d.row(item, position) : following;
    at = position, count = taken;
    return taken > 0;
  }

  // Calls use(vector, its Column) for each vector of lanes.
  template <class Use>
  LATEOPS_INLINE void multiply(const QueryLanes& lanes, Use use) {
    // Spread the next block's bytes evenly over this block's steps.
    const int vectors = lanes.vectors(), panels = ceil_div(vectors, kPanelVectors);
    if (!panels) return;
    const int tiles = panels * ceil_div(count, tile_rows(ceil_div(vectors, panels)));
    Prefetch prefetch{next_, min(ceil_div(kBlockRows * words_.row_bytes, tiles * words_.count), 64)};
    for_each_panel(vectors, [&](int first, int width) {
      words_.multiply({words_at_, 4, lanes.panel(first), width, similarities_, width, words_.count},
                      count, width, prefetch);
      // After the first product, which has brought the rows into the cache.
      for (int r = 0; p_.normalize && first == 0 && r < count; ++r)
        inverse_norms[r] = words_.inverse_norm(rows[r], p_.dim);
      for (int v = 0; v < width; ++v) {
        const Column column{similarities_ + v, width, count, positions};
        if (p_.normalize) {
          const Vec scales = load(lanes.inverse_norms + (first + v) * kLanes);
          for (int r = 0; r < column.rows; ++r) column[r] = column[r] * scales * inverse_norms[r];
        }
        use(first + v, column);
      }
    });
  }

  int count = 0;
  int positions[kBlockRows];
  const char* rows[kBlockRows];
  float inverse_norms[kBlockRows];

 private:
  const Problem& p_;
  const Words words_;
  Buffer<Vec> staged_;
  const char* words_at_[kBlockRows];
  const char* next_ = nullptr;
  Vec similarities_[kBlockRows * kPanelVectors];
};

}  // namespace lateops::LATEOPS_ISA
