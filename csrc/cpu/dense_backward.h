// The backward pass of the smooth folds. Similarities are computed again, turned into slopes, and
// multiplied by each side's rows to give the other's gradient, all in one pass.
//
// Documents are dealt into slices. A slice owns its documents' gradients and keeps its own sums for
// the queries, which are added up in order afterwards. Gradients are float32, zeroed by the caller.
#pragma once

#include "folds.h"
#include "threads.h"

namespace lateops::LATEOPS_ISA {

constexpr int kBackwardLaneBytes = 128 << 10;
constexpr int64_t kMostSlices = 32;
constexpr int64_t kQuerySumBytes = 4 << 20, kMostQuerySumBytes = 64 << 20;

// Adds the gradient of a row as it was multiplied, which is `unit` when normalising, to `to`.
inline void add_row_gradient(const Problem& p, const Vec* unit, float inverse_norm,
                             const Vec* gradient, float* to) {
  Vec products{};
  for (int v = 0; p.normalize && v < whole_vectors(p.dim); ++v) products += unit[v] * gradient[v];
  const float radial = radial_part(sum_lanes(products), inverse_norm);
  const int dim = p.dim;
  auto add = [&](auto term) {
    write_row<Float32>(reinterpret_cast<char*>(to), dim, [&](int v) {
      const int left = dim - v * kLanes;
      return term(v) +
             (left < kLanes ? load_part(to + v * kLanes, 4 * left) : load(to + v * kLanes));
    });
  };
  if (p.normalize) add([&](int v) { return (gradient[v] - unit[v] * radial) * inverse_norm; });
  else add([&](int v) { return gradient[v]; });
}

inline void stage_scaled(const Problem& p, const char* row, float scale, Vec* to) {
  with_element(p.dtype,
               [&]<class Element>(Element) { copy_as_floats<Element>(row, p.dim, scale, to); });
}

template <class Fold>
class DenseWorker {
 public:
  DenseWorker(const Problem& p, const Gradients& g, int capacity)
      : p_(p), g_(g), fold_(p), lanes_(p, capacity), rows_(p), vectors_(whole_vectors(p.dim)),
        stride_(capacity / kLanes | 1), upstream_(stride_ * p.width), values_(stride_),
        slopes_(kBlockRows * stride_), slopes_at_(max(capacity, kBlockRows)),
        query_rows_(capacity * vectors_), query_sums_(capacity * vectors_),
        document_rows_(kBlockRows * vectors_), document_sums_(kBlockRows * vectors_) {}

  // Queries [first, end), which have the same documents, against the slots that `owns` accepts.
  // `query_sums` has q.length rows for each of them.
  template <class Owns>
  void run(int64_t first, int64_t end, Owns owns, Vec* query_sums, Vec* parameters) {
    int64_t first_slot = 0;
    while (first_slot < p_.slots && !owns(first, first_slot)) ++first_slot;
    if (first_slot == p_.slots) return;
    const FlushSubnormals flush;
    for (QueryCursor at{first}; at.query < end;) {
      lanes_.take(at, end);
      if (!lanes_.count) continue;
      for (int lane = 0; g_.d.values && lane < lanes_.count; ++lane)
        stage_scaled(p_, lanes_.rows[lane], p_.normalize ? lanes_.scales[lane] : 1,
                     query_rows_ + lane * vectors_);
      std::memset(query_sums_, 0, lanes_.count * vectors_ * sizeof(Vec));
      for (int64_t slot = first_slot; slot < p_.slots; ++slot)
        if (owns(first, slot))
          add_document(slot, p_.d.item(p_.document_id(first, slot)), parameters);
      for_each_lane([&](int64_t query, int lane) {
        const int64_t row = (query - first) * p_.q.length + lanes_.positions[lane];
        std::memcpy(query_sums + row * vectors_, query_sums_ + lane * vectors_,
                    vectors_ * sizeof(Vec));
      });
    }
  }

 private:
  template <class Body>
  LATEOPS_INLINE void for_each_lane(Body body) const {
    for (int n = 0; n < lanes_.segment_count; ++n) {
      const Segment segment = lanes_.segments[n];
      for (int lane = segment.begin; lane < segment.end; ++lane) body(segment.query, lane);
    }
  }

  void gather_upstream(int64_t slot) {
    const int width = p_.width, last = lanes_.vectors() - 1;
    // Spare lanes get a slope of exactly zero.
    for (int k = 0; k < width; ++k) upstream_[last * width + k] = Vec{};
    values_[last] = Vec{};
    for_each_lane([&](int64_t query, int lane) {
      const int64_t token = (query * p_.slots + slot) * p_.q.length + lanes_.positions[lane];
      for (int k = 0; k < width; ++k)
        upstream_[lane / kLanes * width + k][lane % kLanes] = g_.upstream[token * width + k];
      if (p_.token_values) values_[lane / kLanes][lane % kLanes] = p_.token_values[token * width];
    });
  }

  void add_document(int64_t slot, const Item& document, Vec* parameters) {
    gather_upstream(slot);
    // Documents mostly lie one after another, so what is past this one's end is worth fetching.
    Span following(p_.d, document, document.length, document.length);
    following.real = kBlockRows;
    for (Span span(p_.d, document); rows_.take(span, following);) {
      const int count = rows_.count;
      rows_.multiply(lanes_, 0, [&](int v, Column column) {
        fold_.slopes(column, upstream_ + v * p_.width, values_ + v, parameters);
        for (int r = 0; r < count; ++r) slopes_[r * stride_ + v] = column[r];
      });
      auto scale = [&](int r) { return p_.normalize ? rows_.scales[r] : 1.0f; };
      for (int r = 0; r < count; ++r)
        stage_scaled(p_, rows_.rows[r], scale(r), document_rows_ + r * vectors_);
      const int row_bytes = stride_ * sizeof(Vec);
      if (g_.q.values)
        multiply_slopes(lanes_.count, 4, count, row_bytes, document_rows_, query_sums_, true, {});
      if (!g_.d.values) continue;
      float* gradient = static_cast<float*>(g_.d.values) + document.first_token * p_.dim;
      const char* target = reinterpret_cast<char*>(gradient + rows_.positions[0] * p_.dim);
      multiply_slopes(count, row_bytes, lanes_.count, 4, query_rows_, document_sums_, false,
                      {target, min(ceil_div(4 * kLanes * kPanelVectors * 6, lanes_.count), 64)});
      for (int r = 0; r < count; ++r)
        add_row_gradient(p_, document_rows_ + r * vectors_, scale(r), document_sums_ + r * vectors_,
                         gradient + rows_.positions[r] * p_.dim);
    }
  }

  // sums = slopes @ rows. The two steps, in bytes, read the slopes as they lie or transposed.
  void multiply_slopes(int outputs, int output_step, int depth, int depth_step, const Vec* rows,
                       Vec* sums, bool accumulate, Prefetch prefetch) {
    for (int n = 0; n < outputs; ++n)
      slopes_at_[n] = reinterpret_cast<const char*>(&slopes_[0]) + n * output_step;
    for_each_panel(vectors_, [&](int first, int width) {
      multiply<FloatProduct>({slopes_at_, depth_step, rows + first, vectors_, sums + first,
                              vectors_, depth, accumulate},
                             outputs, width, prefetch);
    });
  }

  const Problem& p_;
  const Gradients& g_;
  const Fold fold_;
  QueryLanes lanes_;
  DocumentRows rows_;
  const int vectors_, stride_;  // the stride is odd, to spread a column over the cache's sets
  Buffer<Vec> upstream_, values_, slopes_;
  Buffer<const char*> slopes_at_;
  Buffer<Vec> query_rows_, query_sums_, document_rows_, document_sums_;
};

// Adds up the slices' sums for one query, which lie `slice_stride` apart, into its gradient.
inline void finish_query(const Problem& p, const Gradients& g, int64_t id, Vec* sums, int slices,
                         int64_t slice_stride) {
  const int vectors = whole_vectors(p.dim);
  const Item query = p.q.item(id);
  const Buffer<Vec> unit(vectors);
  for (int position = 0; position < query.length; ++position, sums += vectors) {
    if (!p.q.is_real(query, position)) continue;
    for (int slice = 1; slice < slices; ++slice)
      for (int v = 0; v < vectors; ++v) sums[v] += sums[slice * slice_stride + v];
    const char* row = p.q.row(query, position);
    float scale = 1;
    if (p.normalize) words_of(p).inverse_norms(&row, 1, p.dim, &scale);
    stage_scaled(p, row, scale, unit);
    add_row_gradient(p, unit, scale, sums,
                     static_cast<float*>(g.q.values) + (query.first_token + position) * p.dim);
  }
}

template <class Fold>
void run_dense_backward(const Problem& p, const Gradients& g, Threads threads) {
  // Where no document has two queries, queries can run side by side and need fewer slices.
  const bool exclusive = p.listed && !p.candidates;
  const int64_t query_size = p.q.length * whole_vectors(p.dim), bytes = query_size * sizeof(Vec);
  const int64_t useful = min(p.slots, exclusive ? ceil_div(kMostSlices, p.q.count) : kMostSlices);
  const int64_t slices = min(useful, max<int64_t>(kMostQuerySumBytes / bytes, 1));
  const int64_t fewest = exclusive ? ceil_div(kMostSlices, slices) : 1;
  const int64_t wave = min(max(kQuerySumBytes / (slices * bytes), fewest), p.q.count);
  const int64_t most_tasks = exclusive ? slices * wave : slices;
  const int parameter_count = Fold::kParameters * p.width;
  const int capacity = QueryLanes::capacity_for(p, kBackwardLaneBytes, p.listed ? 1 : wave);

  const Buffer<Vec> sums(slices * wave * query_size);
  const Buffer<float> parameter_sums(most_tasks * parameter_count);
  std::memset(parameter_sums, 0, most_tasks * parameter_count * sizeof(float));
  PerThread<DenseWorker<Fold>> workers(threads.count);
  for (int64_t first = 0; first < p.q.count; first += wave) {
    const int64_t queries = min(wave, p.q.count - first);
    threads.run(exclusive ? slices * queries : slices, [&](int thread, int64_t task) {
      const int64_t slice = task % slices, begin = task / slices;
      const int64_t end = exclusive ? begin + 1 : queries, step = p.listed ? 1 : queries;
      auto owns = [&](int64_t query, int64_t slot) {
        const int64_t owner = p.candidates ? p.document_id(query, slot) : slot * slices / p.slots;
        return owner % slices == slice;
      };
      Vec* own = sums + slice * wave * query_size;
      std::memset(own + begin * query_size, 0, (end - begin) * bytes);
      Vec parameters[2 * kMostKernels];
      std::memset(parameters, 0, parameter_count * sizeof(Vec));
      for (int64_t n = begin; n < end; n += step)
        workers.get(thread, p, g, capacity)
            .run(first + n, first + n + step, owns, own + n * query_size,
                 g.kernels ? parameters : nullptr);
      for (int n = 0; n < parameter_count; ++n)
        parameter_sums[task * parameter_count + n] += sum_lanes(parameters[n]);
    });
    threads.run(g.q.values ? queries : 0, [&](int, int64_t n) {
      finish_query(p, g, first + n, sums + n * query_size, slices, wave * query_size);
    });
  }
  for (int n = 0; g.kernels && n < parameter_count; ++n) {
    double total = 0;
    for (int64_t task = 0; task < most_tasks; ++task)
      total += parameter_sums[task * parameter_count + n];
    g.kernels[n] = float(total);
  }
}

}  // namespace lateops::LATEOPS_ISA
