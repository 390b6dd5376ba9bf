// Real query tokens, one per vector lane. Short queries share vectors, and a long one is taken in
// several turns, so the scratch space stays the size of a tile.
#pragma once

#include "../interruption.h"
#include "../vectors/buffer.h"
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
      : capacity(capacity), segments(capacity), panels(capacity / kLanes), rows(capacity),
        tokens(capacity), positions(capacity), weights(capacity + kLanes), scales(capacity),
        excess(capacity / kLanes), p_(p), words_(words_of(p)),
        panel_words_(capacity / kLanes * words_.count), staged_(kLanes * words_.vectors() + 1) {}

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
    panel_count = 0;
    if (!count) return;
    pace_.spend(count * words_.count);
    divide_into_panels();
    for (int n = 0; n < panel_count; ++n) fill(panels[n]);
    if (words_.convert_sums) measure_codes();
  }

  int vectors() const { return whole_vectors(count); }
  int steps(Panel panel) const { return words_.count >> panel.words / 2; }

  // For out[row][the panel's vector], from rows of words.
  Operands operands(Panel panel, const char* const* rows, Vec* out) const {
    return {rows, words_of_panel(panel), out, steps(panel)};
  }

  const int capacity;
  int count = 0, segment_count = 0, panel_count = 0;
  Buffer<Segment> segments;
  Buffer<Panel> panels;
  Buffer<const char*> rows;
  Buffer<int64_t> tokens;
  Buffer<int> positions;
  Buffer<float> weights, scales;  // the scales are inverse norms, or those of codes
  Buffer<Vec> excess;             // what an integer product gives for a row of zeros

 private:
  // As [step][vector].
  Vec* words_of_panel(Panel panel) const { return panel_words_ + panel.first * words_.count; }

  // A last vector that is partly empty gives each token several lanes, and takes fewer products.
  // That changes the order of the sums. Search mixes all pairs with candidates and must give
  // duplicates equal scores, so with several queries neither of those does it.
  void divide_into_panels() {
    const bool may_share =
        words_.shares_lanes && (p_.q.count == 1 || (p_.listed && !p_.candidates));
    const int last = count - (vectors() - 1) * kLanes;
    int words = !may_share ? 1 : whole_vectors(last * 4) == 2 ? 2 : 4;
    while (words > 1 && (whole_vectors(last * words) == words || words_.count % words)) words /= 2;
    for_each_panel(vectors() - (words > 1), [&](Panel panel) { panels[panel_count++] = panel; });
    if (words > 1) panels[panel_count++] = {vectors() - 1, 1, words, whole_vectors(last * words)};
  }

  void fill(Panel panel) {
    for (int v = 0; v < panel.width; ++v) {
      const int first = (panel.first + v) * kLanes, real = min(count - first, kLanes);
      stage(first, real);
      if (panel.words == 1) transpose_staged(real, words_of_panel(panel) + v, panel.width);
      else if (panel.words == 2) interleave_staged<2>(real, words_of_panel(panel), panel.held);
      else interleave_staged<4>(real, words_of_panel(panel), panel.held);
    }
  }

  // A block's positions are 32 bits, so lanes of different queries are staged apart.
  void stage(int first, int real) {
    const char* staged_rows[kLanes];
    for (int n = 0, end; n < real; n = end) {
      const int64_t first_token = tokens[first + n] - positions[first + n];
      for (end = n; end < real && tokens[first + end] - positions[first + end] == first_token;
           ++end)
        staged_rows[end] = reinterpret_cast<const char*>(staged_ + end * words_.vectors());
      words_.stage_query(p_.q, p_.dim,
                         {rows + first + n, positions + first + n, first_token, end - n},
                         staged_ + n * words_.vectors(), words_.vectors());
    }
    Prefetch nothing;
    if (p_.normalize) words_.inverse_norms(staged_rows, real, p_.dim, scales + first, nothing);
  }

  void measure_codes() {
    store(scales + (vectors() - 1) * kLanes, Vec{});
    for (int lane = 0; lane < count; ++lane)
      scales[lane] = p_.q.scale ? p_.q.scale[tokens[lane]] : 1;
    std::memset(staged_, 0, words_.vectors() * sizeof(Vec));
    const char* zeros = reinterpret_cast<const char*>(&staged_[0]);
    Prefetch nothing;
    for (int n = 0; n < panel_count; ++n)
      words_.multiply(operands(panels[n], &zeros, excess + panels[n].first), 1, panels[n], nothing);
  }

  template <int Words>
  void interleave_staged(int real, Vec* to, int stride) const {
    const int steps = words_.count / Words;
    std::memset(to, 0, steps * stride * sizeof(Vec));
    for (int n = 0; n < real; ++n) {
      const char* row = reinterpret_cast<const char*>(staged_ + n * words_.vectors());
      char* lanes = reinterpret_cast<char*>(to) + n * 4 * Words;
      for (int step = 0; step < steps; ++step)
        std::memcpy(lanes + step * stride * sizeof(Vec), row + step * 4 * Words, 4 * Words);
    }
  }

  void transpose_staged(int real, Vec* to, int stride) const {
    const int row_vectors = words_.vectors();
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
  Buffer<Vec> panel_words_, staged_;
  Pace pace_;
};

}  // namespace lateops::LATEOPS_ISA
