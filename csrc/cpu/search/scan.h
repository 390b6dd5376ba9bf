// Documents' estimates: a running maximum over their entries' rows of a table.
#pragma once

#include "table.h"

namespace lateops::LATEOPS_ISA::search {

LATEOPS_INLINE float sum_of(PartFloats x) {
  using Four = float __attribute__((vector_size(16)));
  Four sum = load<Four>(&x);
  if constexpr (kWords == 8) sum += load<Four>(reinterpret_cast<const char*>(&x) + sizeof sum);
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Adds the table's query tokens' weighted terms to the sums of the documents, which have entries.
template <class Entries>
void add_terms(const Table<Entries>& table, const Sketches sketches, const uint32_t* documents,
               int count, float* sums) {
  using Keys = typename Entries::Keys;
  constexpr int kStep = 8;
  const char* const rows = table.rows();
  Keys flips[kParts];
  std::memcpy(flips, table.flips, sizeof flips);
  for (int n = 0; n < count; ++n) {
    const int64_t begin = sketches.offsets[documents[n]], end = sketches.offsets[documents[n] + 1];
    auto key = [&](int64_t entry, int p) LATEOPS_INLINED {
      const char* row = rows + size_t(sketches.ids[entry]) * kRowBytes;
      return Entries::key(load<Keys>(row + p * sizeof(Keys)), sketches, entry, flips[p]);
    };
    Keys best[kParts], other[kParts];  // two, so that no maximum waits for the one before
    LATEOPS_UNROLL
    for (int p = 0; p < kParts; ++p) best[p] = other[p] = key(begin, p);
    auto take_two = [&](int64_t first, int64_t second) LATEOPS_INLINED {
      LATEOPS_UNROLL
      for (int p = 0; p < kParts; ++p)
        best[p] = max(best[p], key(first, p)), other[p] = max(other[p], key(second, p));
    };
    auto take_step = [&](int64_t at) LATEOPS_INLINED {
      LATEOPS_UNROLL
      for (int e = 0; e < kStep; e += 2) take_two(at + e, at + e + 1);
    };
    // An entry may be taken twice, so the last step overlaps the one before, and no tail remains.
    if (end - begin >= kStep) {
      for (int64_t at = begin + 1; at < end - kStep; at += kStep) take_step(at);
      take_step(end - kStep);
    } else {
      for (int64_t at = begin + 1; at < end; at += 2) take_two(at, min(at + 1, end - 1));
    }
    PartFloats terms{};
    LATEOPS_UNROLL
    for (int p = 0; p < kParts; ++p) {
      LATEOPS_UNROLL
      for (int j = 0; j < Entries::kPerWord; ++j)
        terms += Entries::term(max(best[p], other[p]), j, flips[p]) *
                 load<PartFloats>(table.weights + (p * Entries::kPerWord + j) * kWords);
    }
    sums[n] += sum_of(terms) * Entries::kUnit;
  }
}

}  // namespace lateops::LATEOPS_ISA::search
