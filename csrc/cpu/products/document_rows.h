// The main loop: a block of one document's real rows, multiplied by the query lanes.
#pragma once

#include "../interruption.h"
#include "query_lanes.h"

namespace lateops::LATEOPS_ISA {

constexpr int kBlockRows = 60;  // whole register tiles of 10, 6 and 4 rows
static_assert(kBlockRows % tile_rows(kPanelVectors) == 0 && kBlockRows % tile_rows(2) == 0);

// The similarities of one vector of query lanes with a block's rows.
struct Column {
  Vec* similarities;
  int stride, rows;
  const int* positions;
  const float* signs;  // the document's, by position
  Prefetch& prefetch;

  LATEOPS_INLINE Vec& operator[](int row) const { return similarities[row * stride]; }
};

// Rows of a document that are still to be read, trimmed to begin and end with a real one.
struct Span {
  Item item;
  int at, end, real;

  Span(const Side& d, const Item& item, int from, int to) : item(item), at(from), end(to) {
    real = end - at;
    if (!d.mask) return;
    const uint8_t* mask = d.mask + item.first_token;
    real = count_nonzero(mask + at, end - at);
    if (!real) at = end;
    while (at + 8 <= end && !load<uint64_t>(mask + at)) at += 8;
    while (at + 8 <= end && !load<uint64_t>(mask + end - 8)) end -= 8;
    while (at < end && !mask[at]) ++at;
    while (at < end && !mask[end - 1]) --end;
  }
  Span(const Side& d, const Item& item) : Span(d, item, 0, item.length) {}

  // Blocks are of even size, so that each has the time to prefetch the next.
  int block_rows(int most) const {
    return real <= most ? real : ceil_div(real, ceil_div(real, most));
  }
  bool has_holes() const { return real < end - at; }
};

class DocumentRows {
 public:
  explicit DocumentRows(const Problem& p)
      : p_(p), words_(words_of(p)), stages_(stages_of(p.d.codec)),
        staged_(words_.in_place ? 0 : kBlockRows * words_.vectors() + 1) {
    for (int n = 0; n < kLanes / 2; ++n) first_addresses_[n] = n * p.d.row_stride;
    for (int r = 0; !words_.in_place && r < kBlockRows; ++r)
      staged_rows_[r] = reinterpret_cast<const char*>(staged_ + r * words_.vectors());
  }

  // Takes the span's next block; false when there is none. Masked rows are never read.
  // `following` is what will be read after the span.
  bool take(Span& span, const Span& following) {
    const Side& d = p_.d;
    const Item item = span.item;
    const int taken = count = span.block_rows(most_rows_);
    const char* const first_row = item.rows;
    const int64_t stride = d.row_stride;
    if (span.has_holes()) {
      const uint8_t* mask = d.mask + item.first_token;
      int position = span.at;
      for (int r = 0; r < taken; r += mask[position++] != 0) positions[r] = position;
      span.at = position;
      for (int r = 0; r < taken; ++r) rows[r] = first_row + positions[r] * stride;
    } else {
      // By whole vectors, past the block's end: scalar loops would be a tenth of an int8 scan.
      const int at = span.at;
      for (int r = 0; r < taken; r += kLanes) store(positions + r, lane_numbers() + (at + r));
      Longs addresses = first_addresses_ + uintptr_t(first_row + at * stride);
      for (int r = 0; r < taken; r += kLanes / 2, addresses += kLanes / 2 * stride)
        store(rows + r, addresses);
      span.at += taken;
    }
    span.real -= taken;
    if (!words_.in_place)
      words_.stage_document(d, p_.dim, {rows, positions, item.first_token, taken}, staged_,
                            words_.vectors());
    signs_ = d.weight ? d.weight + item.first_token : nullptr;
    if (d.scale && taken) find_code_scales(d.scale + item.first_token);
    const Span& next = span.real ? span : following;
    next_ = d.row(next.item, next.at);
    const int next_rows = next.block_rows(most_rows_);
    if (!words_.in_place) stages_.expect(d, next.item.first_token + next.at, next_rows);
    next_bytes_ = next_rows * row_bytes_;
    if (next.has_holes())
      next_bytes_ = int64_t(next_bytes_) * min(next.end - next.at, 2 * next.real) / next.real;
    for (int n = 0; n < kQueryLinesPerBlock && query_lines_ > 0; ++n, --query_lines_)
      next_query_.advance();
    return taken > 0;
  }

  // The blocks that follow also fetch this query, which is needed after them.
  void expect_query(const Item& query) {
    next_query_ = {query.rows, kCacheLine};
    query_lines_ = query.length * query_row_bytes_ / kCacheLine;
  }

  // Calls use(vector, its Column) for each vector of lanes. `use` should advance the column's
  // prefetch `steps_per_row` times for each row. With `OnlyBest` a column may be one row of maxima.
  template <bool OnlyBest = false, class Use>
  LATEOPS_INLINE void multiply(const QueryLanes& lanes, int steps_per_row, Use use) {
    if (!lanes.panel_count) return;
    const int64_t step = ceil_div(next_bytes_, steps_of_block(lanes, steps_per_row));
    Prefetch prefetch{next_};
    const char* const* words = words_.in_place ? rows : staged_rows_;
    const bool gives_best = OnlyBest && words_.multiply_best;
    const auto multiply = gives_best ? words_.multiply_best : words_.multiply;
    pace_.spend(count * lanes.vectors() * (words_.count + 16 * p_.width));
    for (int n = 0; n < lanes.panel_count; ++n) {
      const Panel panel = lanes.panels[n];
      prefetch.step = min<int64_t>(step, panel.words * kCacheLine);
      multiply(lanes.operands(panel, words, similarities_), count, panel, prefetch);
      prefetch.step = min<int64_t>(step, kCacheLine);
      // After the first product, which has brought the rows into the cache.
      if (p_.normalize && n == 0) words_.inverse_norms(words, count, p_.dim, scales, prefetch);
      for (int v = 0; v < panel.width; ++v) {
        const Column column{similarities_ + v, panel.width, gives_best ? 1 : count,
                            positions,         signs_,      prefetch};
        scale(column, lanes, panel.first + v);
        use(panel.first + v, column);
      }
    }
  }

  int count = 0;
  int positions[whole_vectors(kBlockRows) * kLanes];
  const char* rows[whole_vectors(kBlockRows) * kLanes];
  float scales[whole_vectors(kBlockRows) * kLanes];  // inverse norms

 private:
  static constexpr int kQueryLinesPerBlock = 32;  // more at once would fill the queue of misses

  // The next block's bytes are spread evenly over these.
  int steps_of_block(const QueryLanes& lanes, int steps_per_row) const {
    const Panel first = lanes.panels[0], last = lanes.panels[lanes.panel_count - 1];
    auto steps = [&](Panel panel) {
      return ceil_div(count, tile_rows(panel.held, 0, words_.most_tile_rows)) * lanes.steps(panel);
    };
    return steps(first) * (lanes.panel_count - 1) + steps(last) +
           (p_.normalize ? norm_steps(count, p_.dim) : 0) + lanes.vectors() * count * steps_per_row;
  }

  void find_code_scales(const float* by_position) {
    const bool has_holes = positions[count - 1] - positions[0] >= count;
    for (int r = 0; has_holes && r < count; ++r) scales[r] = by_position[positions[r]];
    code_scales_ = has_holes ? scales : by_position + positions[0];
  }

  LATEOPS_INLINE void scale(Column column, const QueryLanes& lanes, int vector) const {
    const float* lane_scales = lanes.scales + vector * kLanes;
    if (words_.convert_sums) {
      words_.convert_sums({column.similarities, column.stride, column.rows, int(p_.dim),
                           lanes.excess + vector, lane_scales, code_scales_});
    } else if (p_.normalize) {
      const Vec own = load(lane_scales);
      for (int r = 0; r < column.rows; ++r) column[r] = column[r] * own * scales[r];
    }
  }

  const Problem& p_;
  const Words words_;
  const Stages& stages_;
  const int row_bytes_ = stages_.row_bytes(p_.dim);
  const int query_row_bytes_ = stages_of(p_.q.codec).row_bytes(p_.dim);
  // Rows are read again for their norms, and should still be in the first cache by then. The block
  // follows the product and not the codec, so that sums are ordered as after a cast.
  const int most_rows_ =
      p_.normalize && stages_of(p_.product).row_bytes(p_.dim) > 256 ? kBlockRows / 2 : kBlockRows;
  Pace pace_;
  Buffer<Vec> staged_;
  Longs first_addresses_;  // of consecutive rows, from zero
  const char* staged_rows_[kBlockRows];
  const char* next_ = nullptr;
  const float* signs_ = nullptr;
  const float* code_scales_ = nullptr;  // of the block
  int next_bytes_ = 0, query_lines_ = 0;
  Prefetch next_query_;
  Vec similarities_[kBlockRows * kPanelVectors];
};

}  // namespace lateops::LATEOPS_ISA
