// One thread's part in the backward pass of the smooth folds. Similarities are computed again,
// turned into slopes, and multiplied by each side's rows to give the other's gradient.
#pragma once

#include "../folds/fold.h"
#include "document_gradient.h"

namespace lateops::LATEOPS_ISA {

template <class Fold, class Element>
class DenseWorker {
 public:
  DenseWorker(const Problem& p, const Gradients& g, int capacity,
              DocumentGradient<Element>* documents)
      : p_(p), g_(g), fold_(p), lanes_(p, capacity), rows_(p), stored_queries_(p, p.q),
        stored_documents_(p, p.d), documents_(*documents), vectors_(whole_vectors(p.dim)),
        stride_(capacity / kLanes | 1), upstream_(stride_ * p.width), values_(stride_),
        slopes_(kBlockRows * stride_), slopes_at_(max(capacity, kBlockRows)),
        query_rows_(capacity * vectors_), query_sums_(capacity * vectors_),
        document_rows_(kBlockRows * vectors_), document_sums_(kBlockRows * vectors_) {}

  // Queries [first, end), which have the same documents, against the slots that `owns` accepts.
  // Calls use(query, position, sums) for each real query token, unless it accepts none.
  template <class Owns, class Use>
  void run(int64_t first, int64_t end, Vec* parameters, Owns owns, Use use) {
    int64_t first_slot = 0;
    while (first_slot < p_.slots && !owns(first, first_slot)) ++first_slot;
    if (first_slot == p_.slots) return;
    const FlushSubnormals flush;
    for (QueryCursor at{first}; at.query < end;) {
      lanes_.take(at, end);
      if (!lanes_.count) continue;
      for (int lane = 0; g_.d_values && lane < lanes_.count; ++lane)
        stage(stored_queries_, lanes_.rows[lane], lanes_.tokens[lane], lanes_.scales + lane,
              query_rows_ + lane * vectors_);
      std::memset(query_sums_, 0, lanes_.count * vectors_ * sizeof(Vec));
      rows_.expect_query(p_.q.item(p_.listed && p_.slots == 1 ? end : -1));
      for (int64_t slot = first_slot; slot < p_.slots; ++slot)
        if (owns(first, slot)) add_document(slot, p_.document_id(first, slot), parameters);
      if (!g_.q_values) continue;
      for_each_lane([&](int64_t query, int lane) {
        use(query, lanes_.positions[lane], query_sums_ + lane * vectors_);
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

  // A row as it was multiplied, in floats.
  LATEOPS_INLINE void stage(const ProductRows<Element>& side, const char* stored, int64_t token,
                            const float* scale, Vec* to) const {
    RowSpace space;
    copy_as_floats<Element>(side.read(stored, token, space), p_.dim, p_.normalize ? *scale : 1, to);
  }

  void add_document(int64_t slot, int64_t id, Vec* parameters) {
    const Item document = p_.d.item(id);
    if (g_.d_values) documents_.visit(id, document);
    gather_upstream(slot);
    // Documents mostly lie one after another, so what is past this one's end is worth fetching.
    Span following(p_.d, document, document.length, document.length);
    following.real = kBlockRows;
    for (Span span(p_.d, document); rows_.take(span, following);) {
      const int count = rows_.count, row_bytes = stride_ * sizeof(Vec);
      rows_.multiply(lanes_, fold_.prefetch_steps(), [&](int v, Column column) {
        fold_.slopes(column, upstream_ + v * p_.width, values_ + v, parameters);
        for (int r = 0; r < count; ++r) slopes_[r * stride_ + v] = column[r];
      });
      if (g_.q_values) {
        for (int r = 0; r < count; ++r)
          stage(stored_documents_, rows_.rows[r], document.first_token + rows_.positions[r],
                rows_.scales + r, document_rows_ + r * vectors_);
        multiply_slopes(lanes_.count, 4, count, row_bytes, document_rows_, query_sums_, true, {});
      }
      if (!g_.d_values) continue;
      const char* target = documents_.target(document.first_token + rows_.positions[0]);
      const int tile_bytes = tile_rows(kPanelVectors) * kPanelVectors * sizeof(Vec);
      multiply_slopes(count, row_bytes, lanes_.count, 4, query_rows_, document_sums_, false,
                      {target, min(ceil_div(tile_bytes, lanes_.count), kCacheLine)});
      for (int r = 0; r < count; ++r)
        documents_.add(rows_.rows[r], document.first_token + rows_.positions[r],
                       p_.normalize ? rows_.scales[r] : 1, document_sums_ + r * vectors_);
    }
  }

  // sums = slopes @ rows. The two steps, in bytes, read the slopes as they lie or transposed.
  void multiply_slopes(int outputs, int output_step, int depth, int depth_step, const Vec* rows,
                       Vec* sums, bool accumulate, Prefetch prefetch) {
    for (int n = 0; n < outputs; ++n)
      slopes_at_[n] = reinterpret_cast<const char*>(&slopes_[0]) + n * output_step;
    for_each_panel(vectors_, [&](Panel panel) {
      multiply<FloatProduct, Strided>({slopes_at_, rows + panel.first, sums + panel.first, depth,
                                       depth_step, vectors_, accumulate},
                                      outputs, panel.width, prefetch);
    });
  }

  const Problem& p_;
  const Gradients& g_;
  const Fold fold_;
  QueryLanes lanes_;
  DocumentRows rows_;
  const ProductRows<Element> stored_queries_, stored_documents_;
  DocumentGradient<Element>& documents_;
  const int vectors_, stride_;  // the stride is odd, to spread a column over the cache's sets
  Buffer<Vec> upstream_, values_, slopes_;
  Buffer<const char*> slopes_at_;
  Buffer<Vec> query_rows_, query_sums_, document_rows_, document_sums_;
};

}  // namespace lateops::LATEOPS_ISA
