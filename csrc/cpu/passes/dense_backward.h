// Shares out the backward pass of the smooth folds.
//
// Documents are dealt into slices. A slice owns its documents' gradients and keeps its own sums for
// the queries, which are added up in order afterwards.
#pragma once

#include "dense_worker.h"

namespace lateops::LATEOPS_ISA {

constexpr int kBackwardLaneBytes = 128 << 10;
constexpr int64_t kMostSlices = 32, kMostRuns = 256;
constexpr int64_t kQuerySumBytes = 4 << 20, kMostQuerySumBytes = 64 << 20;

// How the work is cut up. It follows from the shapes alone, and so does the order of every sum.
struct DensePlan {
  bool exclusive;  // no document has two queries, so that runs of queries can go side by side
  int64_t query_size, slices, runs;
  int64_t wave;  // the queries whose slices' sums are held at once
  int capacity;
  bool single_visits;

  explicit DensePlan(const Problem& p)
      : exclusive(p.listed && !p.candidates), query_size(p.q.length * whole_vectors(p.dim)) {
    const int64_t bytes = query_size * sizeof(Vec);
    const int64_t useful = min(p.slots, exclusive ? ceil_div(kMostSlices, p.q.count) : kMostSlices);
    slices = min(useful, max<int64_t>(kMostQuerySumBytes / bytes, 1));
    runs = exclusive ? min(kMostRuns, p.q.count) : 1;
    const int64_t fitting = max<int64_t>(kQuerySumBytes / (slices * bytes), 1);
    wave = exclusive || slices == 1 ? p.q.count : min(fitting, p.q.count);
    capacity = QueryLanes::capacity_for(p, kBackwardLaneBytes, p.listed ? 1 : wave);
    single_visits = exclusive ? p.q.length <= capacity
                              : !p.listed && wave == p.q.count && wave * p.q.length <= capacity;
  }
};

template <class Fold, class Element>
class DenseBackward {
 public:
  DenseBackward(const Problem& p, const Gradients& g, Threads threads)
      : p_(p), g_(g), threads_(threads), plan_(p), tasks_(plan_.runs * plan_.slices),
        parameter_count_(g.kernels ? Fold::kParameters * p.width : 0), queries_(p, p.q, g.q()),
        documents_(p, g, plan_.single_visits), workers_(threads.count),
        slice_sums_(plan_.slices > 1 && g.q_values ? plan_.slices * plan_.wave * plan_.query_size
                                                   : 0),
        parameter_sums_(tasks_ * parameter_count_) {}

  void run() {
    std::memset(parameter_sums_, 0, tasks_ * parameter_count_ * sizeof(double));
    for (int64_t first = 0; first < p_.q.count; first += plan_.wave) {
      const int64_t count = min(plan_.wave, p_.q.count - first);
      threads_.run(tasks_, [&](int thread, int64_t task) {
        run_task(workers_.get(thread, p_, g_, plan_.capacity, &documents_), task, first, count);
      });
      threads_.run(g_.q_values ? count : 0, [&](int, int64_t n) { finish_query(first + n); });
    }
    if (g_.d_values) documents_.finish(threads_);
    for (int n = 0; n < parameter_count_; ++n) {
      double total = 0;
      for (int64_t task = 0; task < tasks_; ++task)
        total += parameter_sums_[task * parameter_count_ + n];
      g_.kernels[n] = float(total);
    }
  }

 private:
  using Worker = DenseWorker<Fold, Element>;

  void run_task(Worker& worker, int64_t task, int64_t first, int64_t count) {
    const int64_t slices = plan_.slices, slice = task % slices, run = task / slices;
    const int64_t begin = first + count * run / plan_.runs,
                  end = first + count * (run + 1) / plan_.runs;
    auto owns = [&](int64_t query, int64_t slot) {
      if (!p_.candidates) return slot * slices / p_.slots == slice;
      return max<int64_t>(p_.document_id(query, slot), 0) % slices == slice;
    };
    auto keep = [&](int64_t query, int position, const Vec* sums) {
      if (slices == 1) write_query_row(p_.q.item(query), position, sums);
      else std::memcpy(sums_of(slice, query, position), sums, whole_vectors(p_.dim) * sizeof(Vec));
    };
    if (slices > 1 && g_.q_values)
      std::memset(sums_of(slice, begin, 0), 0, (end - begin) * plan_.query_size * sizeof(Vec));
    for (int64_t query = begin, step = p_.listed ? 1 : count; query < end; query += step) {
      Vec parameters[2 * kMostKernels];
      std::memset(parameters, 0, parameter_count_ * sizeof(Vec));
      worker.run(query, query + step, g_.kernels ? parameters : nullptr, owns, keep);
      for (int n = 0; n < parameter_count_; ++n)
        parameter_sums_[task * parameter_count_ + n] += sum_lanes(parameters[n]);
    }
  }

  void finish_query(int64_t id) const {
    const Item query = p_.q.item(id);
    for (int position = 0; position < query.length; ++position) {
      if (!p_.q.is_real(query, position)) {
        queries_.clear(query.first_token + position);
      } else if (plan_.slices > 1) {
        Vec* total = sums_of(0, id, position);
        for (int64_t slice = 1; slice < plan_.slices; ++slice) {
          const Vec* sums = sums_of(slice, id, position);
          for (int v = 0; v < whole_vectors(p_.dim); ++v) total[v] += sums[v];
        }
        write_query_row(query, position, total);
      }
    }
  }

  void write_query_row(const Item& query, int position, const Vec* sums) const {
    // Any weights are already in the upstream gradient.
    queries_.write(p_.q.row(query, position), query.first_token + position, 1, sums);
  }

  Vec* sums_of(int64_t slice, int64_t query, int position) const {
    const int64_t held = slice * plan_.wave + query % plan_.wave;
    return slice_sums_ + held * plan_.query_size + position * whole_vectors(p_.dim);
  }

  const Problem& p_;
  const Gradients& g_;
  const Threads threads_;
  const DensePlan plan_;
  const int64_t tasks_;
  const int parameter_count_;
  const RowGradients<Element> queries_;
  DocumentGradient<Element> documents_;
  PerThread<Worker> workers_;
  Buffer<Vec> slice_sums_;
  Buffer<double> parameter_sums_;
};

template <class Fold>
void run_dense_backward(const Problem& p, const Gradients& g, Threads threads) {
  with_element(p.product,
               [&]<class Element>(Element) { DenseBackward<Fold, Element>(p, g, threads).run(); });
}

}  // namespace lateops::LATEOPS_ISA
