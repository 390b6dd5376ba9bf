// The backward pass of the max, from saved winners. Both sides work alike: a token sums the rows
// it was matched with, and one thread owns each item, so there are no atomics.
#pragma once

#include "buffer.h"
#include "rows.h"
#include "threads.h"

namespace lateops::LATEOPS_ISA {

// Float sums for a run of one item's tokens. Most rows of a long document never win, so a row is
// only cleared when it is first added to.
template <class Element>
class MatchedSums {
 public:
  MatchedSums(const Problem& p, int capacity)
      : dim_(p.dim), vectors_(whole_vectors(dim_)), normalize_(p.normalize),
        sums_(size_t(capacity) * vectors_), touched_(capacity) {
    std::memset(touched_, 0, capacity);
  }

  LATEOPS_INLINE void add(int n, float factor, const char* row) {
    if (normalize_) factor *= inverse_norm<Element>(row, dim_);
    Vec* sum = sums_ + size_t(n) * vectors_;
    if (touched_[n]) read_row<Element>(row, dim_, [&](int v, Vec x) { sum[v] += x * factor; });
    else copy_as_floats<Element>(row, dim_, factor, sum);
    touched_[n] = true;
  }

  // Writes the gradients of tokens [begin, end) of the item, and forgets their sums.
  void finish(const Side& side, const Item& item, int begin, int end, const SideGradient& out) {
    const size_t row_bytes = dim_ * kElementBytes<Element>;
    for (int position = begin; position < end; ++position) {
      const int n = position - begin;
      const int64_t token = item.first_token + position;
      char* gradient = out.values ? static_cast<char*>(out.values) + token * row_bytes : nullptr;
      if (!touched_[n]) {
        if (gradient) std::memset(gradient, 0, row_bytes);
        if (out.weight) out.weight[token] = 0;
        continue;
      }
      touched_[n] = false;
      Vec* sum = sums_ + size_t(n) * vectors_;
      const char* row = side.row(item, position);
      const float scale = normalize_ ? inverse_norm<Element>(row, dim_) : 1.0f;
      if (normalize_ || out.weight) {
        Vec products{};
        read_row<Element>(row, dim_, [&](int v, Vec x) { products += x * scale * sum[v]; });
        const float along = sum_lanes(products), radial = radial_part(along, scale) * scale;
        if (out.weight) out.weight[token] = along;
        if (normalize_) read_row<Element>(row, dim_, [&](int v, Vec x) { sum[v] -= x * radial; });
      }
      const float factor = scale * side.weight_of(item, position);
      if (gradient) write_row<Element>(gradient, dim_, [&](int v) { return sum[v] * factor; });
    }
  }

 private:
  const int dim_, vectors_;
  const bool normalize_;
  Buffer<Vec> sums_;
  Buffer<bool> touched_;
};

constexpr int kQueryTokensPerTask = 16;

template <class Element>
void sparse_query_gradient(const Problem& p, const Gradients& g, Threads threads) {
  const int64_t runs = ceil_div<int64_t>(p.q.length, kQueryTokensPerTask);
  PerThread<MatchedSums<Element>> workers(threads.count);
  threads.run(p.q.count * runs, [&](int thread, int64_t task) {
    auto& sums = workers.get(thread, p, kQueryTokensPerTask);
    const int64_t id = task / runs;
    const Item query = p.q.item(id);
    const int begin = task % runs * kQueryTokensPerTask;
    const int end = min(begin + kQueryTokensPerTask, query.length);
    for (int64_t slot = 0; slot < p.slots; ++slot) {
      const int64_t pair = id * p.slots + slot;
      const Item document = p.d.item(p.document_id(id, slot));
      for (int position = begin; position < end; ++position) {
        const int winner = p.winners[pair * p.q.length + position];
        if (winner >= document.length) continue;
        sums.add(position - begin, g.upstream[pair] * p.d.weight_of(document, winner),
                 p.d.row(document, winner));
      }
    }
    sums.finish(p.q, query, begin, end, g.q);
  });
}

template <class Element>
void sparse_document_gradient(const Problem& p, const Gradients& g, Threads threads) {
  PerThread<MatchedSums<Element>> workers(threads.count);
  // Neighbouring documents share pages of the fresh gradient, which one thread should fault in.
  const int64_t run = ceil_div<int64_t>(p.d.count, 8 * threads.count);
  threads.run(ceil_div(p.d.count, run), [&](int thread, int64_t task) {
    auto& sums = workers.get(thread, p, int(p.d.length));
    for (int64_t id = task * run; id < min((task + 1) * run, p.d.count); ++id) {
      const Item document = p.d.item(id);
      const PairsOfDocument pairs(p, g, id);
      for (int64_t n = 0; n < pairs.count; ++n) {
        const int64_t pair = pairs[n];
        const Item query = p.q.item(pairs.query(n));
        for (int position = 0; position < query.length; ++position) {
          const int winner = p.winners[pair * p.q.length + position];
          if (winner >= document.length) continue;
          sums.add(winner, g.upstream[pair] * p.q.weight_of(query, position),
                   p.q.row(query, position));
        }
      }
      sums.finish(p.d, document, 0, document.length, g.d);
    }
  });
}

inline void run_sparse_backward(const Problem& p, const Gradients& g, Threads threads) {
  with_element(p.dtype, [&]<class Element>(Element) {
    if (g.q.values || g.q.weight) sparse_query_gradient<Element>(p, g, threads);
    if (g.d.values || g.d.weight) sparse_document_gradient<Element>(p, g, threads);
  });
}

}  // namespace lateops::LATEOPS_ISA
