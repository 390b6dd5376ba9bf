// The backward pass of the max, from saved winners. Both sides work alike: a token sums the rows
// it was matched with, and one thread owns each item, so there are no atomics.
#pragma once

#include "../threads.h"
#include "../vectors/buffer.h"
#include "row_gradient.h"

namespace lateops::LATEOPS_ISA {

// Float sums for a run of one item's tokens. Most rows of a long document never win, so a row is
// only cleared when it is first added to.
template <class Element>
class MatchedSums {
 public:
  MatchedSums(const Problem& p, const SideGradient& out, int capacity)
      : dim_(p.dim), vectors_(whole_vectors(dim_)), out_(p, out),
        sums_(size_t(capacity) * vectors_), touched_(capacity) {
    std::memset(touched_, 0, capacity);
  }

  LATEOPS_INLINE void add(int n, float factor, const char* row) {
    factor *= out_.scale(row);
    Vec* to = sum(n);
    if (touched_[n]) read_row<Element>(row, dim_, [&](int v, Vec x) { to[v] += x * factor; });
    else copy_as_floats<Element>(row, dim_, factor, to);
    touched_[n] = true;
  }

  // Writes the gradients of tokens [begin, end) of the item, and forgets their sums.
  void finish(const Side& side, const Item& item, int begin, int end) {
    for (int position = begin; position < end; ++position) {
      const int n = position - begin;
      const int64_t token = item.first_token + position;
      const char* row = side.row(item, position);
      if (!touched_[n]) out_.clear(token);
      else out_.write(row, token, out_.scale(row), side.weight_of(item, position), sum(n));
      touched_[n] = false;
    }
  }

 private:
  Vec* sum(int n) const { return sums_ + size_t(n) * vectors_; }

  const int dim_, vectors_;
  const RowGradients<Element> out_;
  Buffer<Vec> sums_;
  Buffer<bool> touched_;
};

// Calls use(position, its winner, its upstream gradient) for the query tokens [begin, end) of a
// pair that have a winner in the document. Tokens' own gradients are mostly zero, and skipped then.
template <class Use>
LATEOPS_INLINE void for_each_match(const Problem& p, const Gradients& g, int64_t pair, int begin,
                                   int end, const Item& document, Use use) {
  const int64_t first = pair * p.q.length;
  for (int position = begin; position < end; ++position) {
    const float upstream = g.upstream[p.per_token ? first + position : pair];
    if (p.per_token && upstream == 0) continue;
    const int winner = p.winners[first + position];
    if (winner < document.length) use(position, winner, upstream);
  }
}

constexpr int kQueryTokensPerTask = 16;

template <class Element>
void sparse_query_gradient(const Problem& p, const Gradients& g, Threads threads) {
  const int64_t runs = ceil_div<int64_t>(p.q.length, kQueryTokensPerTask);
  PerThread<MatchedSums<Element>> workers(threads.count);
  threads.run(p.q.count * runs, [&](int thread, int64_t task) {
    auto& sums = workers.get(thread, p, g.q(), kQueryTokensPerTask);
    const int64_t id = task / runs;
    const Item query = p.q.item(id);
    const int begin = task % runs * kQueryTokensPerTask;
    const int end = min(begin + kQueryTokensPerTask, query.length);
    for (int64_t slot = 0; slot < p.slots; ++slot) {
      const int64_t pair = id * p.slots + slot;
      const Item document = p.d.item(p.document_id(id, slot));
      for_each_match(p, g, pair, begin, end, document,
                     [&](int position, int winner, float upstream) {
                       sums.add(position - begin, upstream * p.d.weight_of(document, winner),
                                p.d.row(document, winner));
                     });
    }
    sums.finish(p.q, query, begin, end);
  });
}

template <class Element>
void sparse_document_gradient(const Problem& p, const Gradients& g, Threads threads) {
  PerThread<MatchedSums<Element>> workers(threads.count);
  threads.run(p.d.count, [&](int thread, int64_t id) {
    auto& sums = workers.get(thread, p, g.d(), int(p.d.length));
    const Item document = p.d.item(id);
    const PairsOfDocument pairs(p, g, id);
    for (int64_t n = 0; n < pairs.count; ++n) {
      const int64_t pair = pairs[n];
      const Item query = p.q.item(pairs.query(n));
      for_each_match(
          p, g, pair, 0, query.length, document, [&](int position, int winner, float upstream) {
            sums.add(winner, upstream * p.q.weight_of(query, position), p.q.row(query, position));
          });
    }
    sums.finish(p.d, document, 0, document.length);
  });
}

inline void run_sparse_backward(const Problem& p, const Gradients& g, Threads threads) {
  with_element(p.product, [&]<class Element>(Element) {
    if (g.q_values || g.q_weight) sparse_query_gradient<Element>(p, g, threads);
    if (g.d_values || g.d_weight) sparse_document_gradient<Element>(p, g, threads);
  });
}

}  // namespace lateops::LATEOPS_ISA
