// The backward pass of the max, from saved winners. Both sides work alike: a token sums the rows
// it was matched with, and one thread owns each item, so there are no atomics.
#pragma once

#include "../interruption.h"
#include "../threads.h"
#include "../vectors/buffer.h"
#include "row_gradient.h"

namespace lateops::LATEOPS_ISA {

// Float sums for a run of one item's tokens. Most rows of a long document never win, so a row is
// only cleared when it is first added to.
template <class Element>
class MatchedSums {
 public:
  MatchedSums(const Problem& p, const Side& own, const Side& other, const SideGradient& out,
              int capacity)
      : own_(own), other_(other), dim_(p.dim), vectors_(whole_vectors(dim_)),
        normalize_(p.normalize), others_(p, other), out_(p, own, out),
        sums_(size_t(capacity) * vectors_), touched_(capacity) {
    std::memset(touched_, 0, capacity);
  }

  // Adds a token of the other side's `item` to sum n.
  LATEOPS_INLINE void add(int n, float upstream, const Item& item, int position) {
    RowSpace space;
    const char* row = others_.read(other_.row(item, position), item.first_token + position, space);
    float factor = upstream * other_.weight_of(item, position);
    if (normalize_) factor *= inverse_norm<Element>(row, dim_);
    Vec* to = sum(n);
    if (touched_[n]) read_row<Element>(row, dim_, [&](int v, Vec x) { to[v] += x * factor; });
    else copy_as_floats<Element>(row, dim_, factor, to);
    touched_[n] = true;
  }

  // Writes the gradients of tokens [begin, end) of the item, and forgets their sums.
  void finish(const Item& item, int begin, int end) {
    for (int position = begin; position < end; ++position) {
      const int n = position - begin;
      const int64_t token = item.first_token + position;
      if (!touched_[n]) out_.clear(token);
      else out_.write(own_.row(item, position), token, own_.weight_of(item, position), sum(n));
      touched_[n] = false;
    }
    count_work(end - begin);
  }

  void count_work(int rows) { pace_.spend(rows * vectors_); }

 private:
  Vec* sum(int n) const { return sums_ + size_t(n) * vectors_; }

  const Side &own_, &other_;
  const int dim_, vectors_;
  const bool normalize_;
  const ProductRows<Element> others_;
  const RowGradients<Element> out_;
  Buffer<Vec> sums_;
  Buffer<bool> touched_;
  Pace pace_;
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
// A longer document takes several turns over its winners, so that the sums stay small.
constexpr int kDocumentTokensPerTurn = 2048;

template <class Element>
void sparse_query_gradient(const Problem& p, const Gradients& g, Threads threads) {
  const int64_t runs = ceil_div<int64_t>(p.q.length, kQueryTokensPerTask);
  PerThread<MatchedSums<Element>> workers(threads.count);
  threads.run(p.q.count * runs, [&](int thread, int64_t task) {
    auto& sums = workers.get(thread, p, p.q, p.d, g.q(), kQueryTokensPerTask);
    const int64_t id = task / runs;
    const Item query = p.q.item(id);
    const int begin = task % runs * kQueryTokensPerTask;
    const int end = min(begin + kQueryTokensPerTask, query.length);
    if (begin >= end) return;
    for (int64_t slot = 0; slot < p.slots; ++slot) {
      const Item document = p.d.item(p.document_id(id, slot));
      for_each_match(p, g, id * p.slots + slot, begin, end, document,
                     [&](int position, int winner, float upstream) LATEOPS_INLINED {
                       sums.add(position - begin, upstream, document, winner);
                     });
      sums.count_work(end - begin);
    }
    sums.finish(query, begin, end);
  });
}

// The pairs of each document, by a counting sort of the candidates.
class InvertedCandidates {
 public:
  explicit InvertedCandidates(const Problem& p)
      : pairs_(p.candidates ? p.q.count * p.slots : 0), order_(pairs_),
        starts_(pairs_ ? p.d.count + 2 : 0) {
    if (!pairs_) return;
    if (!p.listed) refuse("document gradients of shared candidates");
    // Each count is kept two places on. Placing the pairs then moves each start to its own place.
    std::memset(starts_, 0, (p.d.count + 2) * sizeof(int64_t));
    for (int64_t pair = 0; pair < pairs_; ++pair)
      if (p.candidates[pair] >= 0) ++starts_[p.candidates[pair] + 2];
    for (int64_t n = 2; n < p.d.count + 2; ++n) starts_[n] += starts_[n - 1];
    for (int64_t pair = 0; pair < pairs_; ++pair)
      if (p.candidates[pair] >= 0) order_[starts_[p.candidates[pair] + 1]++] = pair;
  }

  Gradients added_to(Gradients g) const {
    if (pairs_) g.pair_order = order_, g.pair_starts = starts_;
    return g;
  }

 private:
  const int64_t pairs_;
  Buffer<int64_t> order_, starts_;
};

template <class Element>
void sparse_document_gradient(const Problem& p, const Gradients& given, Threads threads) {
  const InvertedCandidates inverted(p);
  const Gradients g = inverted.added_to(given);
  const int turn = min<int64_t>(p.d.length, kDocumentTokensPerTurn);
  PerThread<MatchedSums<Element>> workers(threads.count);
  threads.run(p.d.count, [&](int thread, int64_t id) {
    auto& sums = workers.get(thread, p, p.d, p.q, g.d(), turn);
    const Item document = p.d.item(id);
    const PairsOfDocument pairs(p, g, id);
    for (int begin = 0; begin < document.length; begin += turn) {
      for (int64_t n = 0; n < pairs.count; ++n) {
        const Item query = p.q.item(pairs.query(n));
        for_each_match(p, g, pairs[n], 0, query.length, document,
                       [&](int position, int winner, float upstream) LATEOPS_INLINED {
                         if (unsigned(winner - begin) < unsigned(turn))
                           sums.add(winner - begin, upstream, query, position);
                       });
        sums.count_work(query.length);
      }
      sums.finish(document, begin, min(begin + turn, document.length));
    }
  });
}

inline void run_sparse_backward(const Problem& p, const Gradients& g, Threads threads) {
  with_element(p.product, [&]<class Element>(Element) {
    if (g.q_values || g.q_weight) sparse_query_gradient<Element>(p, g, threads);
    if (g.d_values || g.d_weight) sparse_document_gradient<Element>(p, g, threads);
  });
}

}  // namespace lateops::LATEOPS_ISA
