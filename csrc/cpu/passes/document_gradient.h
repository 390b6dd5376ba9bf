// Collects the documents' gradient in the dense backward pass. One thread at a time has a document.
#pragma once

#include "../threads.h"
#include "../vectors/buffer.h"
#include "row_gradient.h"

namespace lateops::LATEOPS_ISA {

template <class Element>
class DocumentGradient {
 public:
  // If no document has more than one visit, its rows are written at once and need no float sums.
  DocumentGradient(const Problem& p, const Gradients& g, bool single_visits)
      : p_(p), out_(p, p.d, g.d()), single_visits_(single_visits),
        sums_in_place_(p.d.codec == Codec::kFloat32), visited_(g.d_values ? p.d.count : 0),
        own_sums_(single_visits || sums_in_place_ || !g.d_values ? 0 : p.d.tokens * p.dim),
        sums_(sums_in_place_ ? static_cast<float*>(g.d_values) : own_sums_) {
    if (g.d_values) std::memset(visited_, 0, p.d.count);
  }

  void visit(int64_t id, const Item& document) {
    if (!document.length || visited_[id]) return;
    visited_[id] = true;
    if (!single_visits_)
      std::memset(sums_of(document.first_token), 0, document.length * p_.dim * sizeof(float));
  }

  // Where `add` will write.
  const char* target(int64_t token) const {
    return single_visits_ ? out_.gradient(token) : sums_of(token);
  }

  LATEOPS_INLINE void add(const char* row, int64_t token, float scale, const Vec* sums) const {
    if (single_visits_) return out_.write(row, token, 1, sums, &scale);
    char* total = sums_of(token);
    write_row<Float32>(total, p_.dim, [&](int v, auto read) { return read(total) + sums[v]; });
  }

  void finish(Threads threads) const {
    const bool is_final = single_visits_ || (sums_in_place_ && !p_.normalize);
    PerThread<Buffer<Vec>> staged(threads.count);
    threads.run(p_.d.count, [&](int thread, int64_t id) {
      const Item document = p_.d.item(id);
      Vec* sums = staged.get(thread, whole_vectors(p_.dim));
      for (int position = 0; position < document.length; ++position) {
        const int64_t token = document.first_token + position;
        const char* row = p_.d.row(document, position);
        if (!visited_[id] || !p_.d.is_real(document, position)) {
          out_.clear(token);
        } else if (!is_final) {
          copy_as_floats<Float32>(sums_of(token), p_.dim, 1, sums);
          out_.write(row, token, 1, sums);
        }
      }
    });
  }

 private:
  char* sums_of(int64_t token) const { return reinterpret_cast<char*>(sums_ + token * p_.dim); }

  const Problem& p_;
  const RowGradients<Element> out_;
  const bool single_visits_, sums_in_place_;
  Buffer<bool> visited_;
  Buffer<float> own_sums_;
  float* const sums_;
};

}  // namespace lateops::LATEOPS_ISA
