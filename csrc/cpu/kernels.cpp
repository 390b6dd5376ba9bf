// Compiled once per instruction set, with LATEOPS_ISA naming its namespace. These headers use no
// standard containers: the linker would merge their copies across instruction sets.
#include "kernels.h"

#include "contents.h"
#include "folds/above.h"
#include "folds/ceiling.h"
#include "folds/counts.h"
#include "folds/logsumexp.h"
#include "folds/max.h"
#include "passes/dense_backward.h"
#include "passes/forward.h"
#include "passes/fresh_gradients.h"
#include "passes/sparse_backward.h"

namespace lateops::LATEOPS_ISA {
namespace {

// Below this many multiply-adds, waking a second thread costs more than it saves.
constexpr double kInlineWork = 1 << 19;

Threads threads_for(const Problem& p, Threads threads) {
  const double work = double(p.q.count) * p.slots * max<int64_t>(p.q.length, kLanes) * p.d.length;
  if (work * (p.dim + 8 * p.width) < kInlineWork) threads.count = 1;
  return threads;
}

void run_forward_of_fold(const Problem& p, Threads threads) {
  switch (p.fold) {
    case Fold::kMax:
      if (p.winners || p.d.weight) return run_forward<Max<true>>(p, threads);
      return run_forward<Max<false>>(p, threads);
    case Fold::kLogSumExp:
      return run_forward<LogSumExp>(p, threads);
    case Fold::kCounts:
      return run_forward<Counts>(p, threads);
    case Fold::kAbove:
      return run_forward<Above>(p, threads);
    case Fold::kCeiling:
      return run_forward<Ceiling>(p, threads);
  }
  refuse("this fold");
}

void run_backward_of_fold(const Problem& p, const Gradients& g, Threads threads) {
  switch (p.fold) {
    case Fold::kMax:
      return run_sparse_backward(p, g, threads);
    case Fold::kLogSumExp:
      return run_dense_backward<LogSumExp>(p, g, threads);
    case Fold::kCounts:
      return run_dense_backward<Counts>(p, g, threads);
    case Fold::kAbove:
    case Fold::kCeiling:
      break;
  }
  refuse("a gradient for this fold");
}

bool admit(Problem& p, bool all_documents) {
  if (p.dim > kMostDim || p.width > kMostKernels) refuse("rows or results this wide");
  return admit_contents(p, all_documents);
}

bool forward(const Problem& given, Threads threads) {
  Problem p = given;
  if (!admit(p, false)) return false;
  StackSpace space;
  run_forward_of_fold(p, threads_for(p, threads));
  return true;
}

bool backward(const Problem& given, const Gradients& g, Threads threads) {
  Problem p = given;
  // A document that is not scored gets zeros, which must not land on the rows of another.
  if (!admit(p, g.d_values || g.d_weight)) return false;
  prepare_gradients(p.q, p.dim, g.q());
  prepare_gradients(p.d, p.dim, g.d());
  StackSpace space;
  run_backward_of_fold(p, g, threads_for(p, threads));
  return true;
}

}  // namespace

void shortlist(const ShortlistRequest&, Threads);

extern const Kernels kernels{forward, backward, shortlist};

}  // namespace lateops::LATEOPS_ISA
