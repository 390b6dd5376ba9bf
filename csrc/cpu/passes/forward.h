// The forward pass. A task is some queries against a slice of their slots. Sums are ordered by
// the shapes alone, so results do not depend on the number of threads.
#pragma once

#include "../folds/fold.h"
#include "../threads.h"

namespace lateops::LATEOPS_ISA {

constexpr int kForwardLaneBytes = 256 << 10;  // stays in L2 beside a block of document rows
constexpr int kTasksPerThread = 32;
// With fewer pairs than this, long documents are cut into parts that threads can share.
constexpr int kFewPairs = 32, kPartRows = 8 * kBlockRows;

template <class Fold>
void fold_rows(const Fold& fold, const QueryLanes& lanes, DocumentRows& rows, Span span,
               const Span& following, Vec* state) {
  for (int v = 0; v < lanes.vectors(); ++v) fold.start(state + v * fold.fields());
  while (rows.take(span, following))
    rows.multiply<Fold::kNeedsOnlyBest>(lanes, fold.prefetch_steps(), [&](int v, Column column) {
      fold.update(state + v * fold.fields(), column);
    });
}

template <class Fold>
class Scorer {
 public:
  // `helpers` share each document; pass one thread to take its parts in turn.
  Scorer(const Problem& p, int capacity, int parts, Threads helpers)
      : p_(p), fold_(p), lanes_(p, capacity), helpers_(helpers), rows_(helpers.count),
        parts_(parts), state_size_(capacity / kLanes * fold_.fields()), state_(parts * state_size_),
        values_(capacity + kLanes), winners_(capacity) {}

  void score(int64_t first_query, int64_t end_query, int64_t first_slot, int64_t end_slot) {
    for (QueryCursor at{first_query}; at.query < end_query;) {
      const bool from_start = at.query == first_query && at.position == 0;
      if (from_start && held_query_ == first_query) at.query = end_query;
      else take_queries(at, end_query);
      held_query_ = from_start && at.query == end_query ? first_query : -1;

      auto document_of = [&](int64_t query, int64_t slot) {
        return Span(p_.d, p_.d.item(query < p_.q.count ? p_.document_id(query, slot) : -1));
      };
      Span next = document_of(first_query, first_slot);
      for (int64_t slot = first_slot; slot < end_slot; ++slot) {
        const Span document = next;
        next = slot + 1 < p_.slots ? document_of(first_query, slot + 1) : document_of(end_query, 0);
        if (slot + 1 == p_.slots) rows_.get(0, p_).expect_query(p_.q.item(end_query));
        fold_document(document, next);
        write_results(slot, document.item, document.real > 0);
      }
    }
  }

 private:
  void take_queries(QueryCursor& at, int64_t end) {
    lanes_.take(at, end);
    for (int part = 0; part < parts_; ++part)
      for (int v = 0; v < lanes_.vectors(); ++v)
        fold_.prepare(state_ + part * state_size_ + v * fold_.fields(), lanes_.tokens + v * kLanes,
                      lanes_.count - v * kLanes);
  }

  void fold_document(const Span& document, const Span& following) {
    if (parts_ == 1) return fold_rows(fold_, lanes_, rows_.get(0, p_), document, following, state_);
    const int length = document.end - document.at, parts = max(ceil_div(length, kPartRows), 1);
    auto span_of = [&](int part) {
      return Span(p_.d, document.item, document.at + length * part / parts,
                  document.at + length * (part + 1) / parts);
    };
    helpers_.run(parts, [&](int thread, int part) {
      fold_rows(fold_, lanes_, rows_.get(thread, p_), span_of(part),
                part + 1 < parts ? span_of(part + 1) : following, state_ + part * state_size_);
    });
    for (int part = 1; part < parts; ++part)
      for (int at = 0; at < lanes_.vectors() * fold_.fields(); at += fold_.fields())
        fold_.merge(state_ + at, state_ + part * state_size_ + at);
  }

  void write_results(int64_t slot, const Item& document, bool any_real) {
    const bool has_values = any_real || Fold::kScoresEmptyDocuments;
    for (int k = 0; k < p_.width; ++k) {
      for (int v = 0; v < lanes_.vectors(); ++v) {
        const Vec* state = state_ + v * fold_.fields();
        store(values_ + v * kLanes,
              has_values ? fold_.value(state, k, load(lanes_.weights + v * kLanes)) : Vec{});
        if constexpr (Fold::kHasWinner) store(winners_ + v * kLanes, fold_.winner(state));
      }
      if (Fold::kHasWinner && p_.d.weight && any_real)
        for (int lane = 0; lane < lanes_.count; ++lane)
          values_[lane] *= p_.d.weight_of(document, winners_[lane]);
      for (int n = 0; n < lanes_.segment_count; ++n) {
        const Segment segment = lanes_.segments[n];
        const int64_t pair = segment.query * p_.slots + slot;
        write_tokens(segment, pair * p_.q.length, k);
        if (!p_.scores) continue;
        float& score = p_.scores[pair * p_.width + k];
        if (!has_values) score = p_.empty_score;
        else score = (segment.continues ? score : 0) + weighted_sum(segment);
      }
    }
  }

  void write_tokens(Segment segment, int64_t first, int k) {
    if (k == 0 && !segment.continues && segment.end - segment.begin < p_.q.length) {
      // Tokens that are not real have no lane.
      if (p_.token_values)
        std::memset(p_.token_values + first * p_.width, 0, p_.q.length * p_.width * sizeof(float));
      for (int n = 0; p_.winners && n < p_.q.length; ++n) p_.winners[first + n] = kNoWinner;
    }
    for (int lane = segment.begin; p_.token_values && lane < segment.end; ++lane)
      p_.token_values[(first + lanes_.positions[lane]) * p_.width + k] = values_[lane];
    for (int lane = segment.begin; p_.winners && lane < segment.end; ++lane)
      p_.winners[first + lanes_.positions[lane]] = uint16_t(winners_[lane]);
  }

  float weighted_sum(Segment segment) const {
    Vec sum{};
    int lane = segment.begin;
    for (; lane + kLanes <= segment.end; lane += kLanes)
      sum += fold_.term(load(values_ + lane)) * load(lanes_.weights + lane);
    if (const int rest = segment.end - lane) {
      const Vec terms = fold_.term(load(values_ + lane)) * load(lanes_.weights + lane);
      sum += lane_numbers() < rest ? terms : Vec{};
    }
    return sum_lanes(sum);
  }

  const Problem& p_;
  const Fold fold_;
  QueryLanes lanes_;
  int64_t held_query_ = -1;  // the first query of the task that `lanes_` holds whole
  const Threads helpers_;
  PerThread<DocumentRows> rows_;
  const int parts_, state_size_;
  Buffer<Vec> state_;
  Buffer<float> values_;
  Buffer<int> winners_;
};

template <class Fold>
void run_forward(const Problem& p, Threads threads) {
  const int capacity = QueryLanes::capacity_for(p, kForwardLaneBytes, p.listed ? 1 : p.q.count);
  const int64_t group = p.listed ? 1 : max<int64_t>(capacity / max<int64_t>(p.q.length, 1), 1);
  const int64_t groups = ceil_div(p.q.count, group);

  const int64_t pairs = groups * p.slots;
  const int parts =
      pairs < kFewPairs && p.d.length >= 4 * kPartRows ? ceil_div<int>(p.d.length, kPartRows) : 1;
  const bool shares_documents = parts > 1 && pairs < 4 * threads.count;
  const Threads alone{nullptr, 1}, helpers = shares_documents ? threads : alone;
  if (shares_documents) threads = alone;

  const int64_t wanted = threads.count == 1 ? 1 : threads.count * kTasksPerThread;
  const int64_t slice = ceil_div(p.slots, ceil_div(wanted, groups));
  const int64_t slices = ceil_div(p.slots, slice);
  PerThread<Scorer<Fold>> scorers(threads.count);
  threads.run(groups * slices, [&](int thread, int64_t task) {
    const int64_t first = task / slices * group, slot = task % slices * slice;
    scorers.get(thread, p, capacity, parts, helpers)
        .score(first, min(first + group, p.q.count), slot, min(slot + slice, p.slots));
  });
}

}  // namespace lateops::LATEOPS_ISA
