// How a column of similarities is reduced. A fold keeps fields() vectors of state per vector of
// query lanes, and offers:
//   prepare                keeps what it needs of `count` query tokens in the state, for all pairs
//   start, update, merge   build that state, merge taking the state of later rows
//   value(state, k, w)     the kth result of each query token, whose weight is w
//   term(value)            what a result adds to the score, before its weight
//   slopes                 for the dense backward: replaces similarities by their gradients,
//                          and adds those of its own parameters unless that pointer is null
#pragma once

#include "../products/document_rows.h"

namespace lateops::LATEOPS_ISA {

struct FoldDefaults {
  static constexpr bool kHasWinner = false;
  static constexpr bool kNeedsOnlyBest = false;         // of a column
  static constexpr bool kScoresEmptyDocuments = false;  // otherwise they get empty_score
  static constexpr int kParameters = 0;                 // per k, with gradients
  void prepare(Vec*, const int64_t*, int) const {}
  LATEOPS_INLINE Vec term(Vec value) const { return value; }
  // A fold that takes long keeps memory busy meanwhile, by advancing the column's prefetch.
  int prefetch_steps() const { return 0; }
};

}  // namespace lateops::LATEOPS_ISA
