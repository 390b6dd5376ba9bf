// The backward pass of the max, from saved winners. A token sums the rows that it was matched with,
// in shared memory that one warp owns: no atomics, and a fixed order.
#pragma once

#include "row_gradient.cuh"

namespace lateops::cuda {

struct SparseArguments {
  Problem p;
  Gradients g;
  RowFormat format;
  int block_rows;  // of a document

  LATEOPS_DEVICE float upstream(int64_t pair, int position) const {
    return g.upstream[p.per_token ? pair * p.q.length + position : pair];
  }
};

// What one lane found: a row to add to one of the block's sums, or with a null row nothing.
struct Match {
  const char* row = nullptr;
  float factor = 0;
  int sum = 0;
};

class RowSums {
 public:
  LATEOPS_DEVICE explicit RowSums(const SparseArguments& a) : a_(a), stride_(padded_dim(a.p.dim)) {}

  LATEOPS_DEVICE Four& at(int sum, int column) const {
    return aligned<Four>(shared_memory() + sizeof(float) * (sum * stride_ + column));
  }
  LATEOPS_DEVICE void clear(int sum) const {
    for (int column = 4 * lane(); column < stride_; column += 128) at(sum, column) = {};
  }
  // The warp adds each of its lanes' matches in turn.
  template <class Element>
  LATEOPS_DEVICE void add(const Match& own) const {
    for (uint32_t left = ballot(own.row != nullptr); left; left &= left - 1) {
      const int from = lowest_bit(left), sum = shuffle(own.sum, from);
      const char* row = reinterpret_cast<const char*>(shuffle(uint64_t(own.row), from));
      const float factor = shuffle(own.factor, from),
                  scale = row_scale<Element>(a_.p, row, a_.format);
      read_row<Element>(row, a_.format, [&](int column, const Four& x) {
        add_scaled(at(sum, column), factor * scale, x);
      });
    }
  }

 private:
  const SparseArguments& a_;
  const int stride_;
};

LATEOPS_DEVICE float weight_if_real(const Side& side, const Item& item, int position) {
  return side.is_real(item, position) ? side.weight_of(item, position) : 0;
}

// A block is one query token. Its warps share the slots.
template <class Element>
LATEOPS_KERNEL(kThreads, 4)
sparse_query_kernel(const SparseArguments a) {
  const Problem& p = a.p;
  const int id = int(block_index()) / int(p.q.length),
            position = int(block_index()) % int(p.q.length);
  const Item query = p.q.item(id);
  if (position >= query.length) return;
  const RowSums sums(a);
  sums.clear(warp());
  for (int64_t first = 32 * warp(); first < p.slots; first += kThreads) {
    Match match;
    if (const int64_t slot = first + lane(), pair = id * p.slots + slot; slot < p.slots) {
      const Item document = p.d.item(p.document_id(id, slot));
      const int winner = p.winners[pair * p.q.length + position];
      if (winner < document.length)
        match = {p.d.row(document, winner),
                 a.upstream(pair, position) * p.d.weight_of(document, winner), warp()};
    }
    sums.add<Element>(match);
  }
  sync_block();
  if (warp() != 0) return;
  finish_row<Element>(p, a.format, p.q, query, position, weight_if_real(p.q, query, position),
                      a.g.q(), [&](int column) {
                        Four total = sums.at(0, column);
                        for (int other = 1; other < kWarps; ++other)
                          add_scaled(total, 1, sums.at(other, column));
                        return total;
                      });
}

// A block is a run of one document's rows, which its warps own in turn.
template <class Element>
LATEOPS_KERNEL(kThreads, 4)
sparse_document_kernel(const SparseArguments a) {
  const Problem& p = a.p;
  const int blocks = ceil_div<int>(p.d.length, a.block_rows), id = int(block_index()) / blocks;
  const Item document = p.d.item(id);
  const int begin = int(block_index()) % blocks * a.block_rows;
  const int rows = smaller(a.block_rows, document.length - begin), length = p.q.length;
  if (rows <= 0) return;
  const RowSums sums(a);
  for (int n = warp(); n < rows; n += kWarps) sums.clear(n);

  const PairsOfDocument pairs(p, a.g, id);
  for (int64_t visit = 0; visit < pairs.count; ++visit) {
    const int64_t pair = pairs[visit];
    const Item query = p.q.item(pairs.query(visit));
    for (int first = 0; first < query.length; first += 32) {
      Match match;
      if (const int position = first + lane(); position < query.length) {
        const int n = p.winners[pair * length + position] - begin;
        if (n >= 0 && n < rows && n % kWarps == warp())
          match = {p.q.row(query, position),
                   a.upstream(pair, position) * p.q.weight_of(query, position), n};
      }
      sums.add<Element>(match);
    }
  }
  for (int n = warp(); n < rows; n += kWarps)
    finish_row<Element>(p, a.format, p.d, document, begin + n,
                        weight_if_real(p.d, document, begin + n), a.g.d(),
                        [&](int column) { return sums.at(n, column); });
}

}  // namespace lateops::cuda
