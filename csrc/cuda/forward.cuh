// The forward kernels. A block holds a tile of query tokens and streams a slice of their documents
// past it: several short queries for all pairs, or one query, a long one in turns.
//
// When that makes too few blocks, documents are cut into parts. forward_kernel then stores each
// part's partials, and merge_kernel finishes them.
#pragma once

#include "folds.cuh"

namespace lateops::cuda {

struct ForwardArguments {
  Problem p;
  RowFormat format;
  int span, queries_per_tile, turns;  // span: a query's rows in one tile
  int groups;                         // of queries
  int64_t slots_per_block;
  int parts, part_rows;
  // With more than one part, for each [group, slot, turn, part]:
  void* part_partials;  // [width, rows]
  int* part_first_reals;
};

template <class S, class Fold>
struct ForwardMemory {
  using Partial = typename Fold::Partial;
  char *stages, *held;
  const char** rows;
  Partial* partials;
  float *terms, *row_settings;

  static LATEOPS_INLINE constexpr int bytes(int64_t dim, int64_t width) {
    return kPipelineBytes + slab_count(dim) * S::kSlabBytes + S::kRows * sizeof(char*) +
           width * (kThreads * sizeof(Partial) + S::kRows * sizeof(float)) +
           Fold::kRowSettings * S::kRows * sizeof(float);
  }
  LATEOPS_DEVICE explicit ForwardMemory(const Problem& p)
      : stages(shared_memory()), held(stages + kPipelineBytes),
        rows(reinterpret_cast<const char**>(held + slab_count(p.dim) * S::kSlabBytes)),
        partials(reinterpret_cast<Partial*>(rows + S::kRows)),
        terms(reinterpret_cast<float*>(partials + p.width * kThreads)),
        row_settings(terms + p.width * S::kRows) {}
};

// The row of the query tile that this thread finishes.
struct QueryRow {
  int64_t first_query, query, token;
  int position;
  bool has_entry, real, valid;
  float weight;
  const char* data;

  LATEOPS_DEVICE QueryRow(const ForwardArguments& a, int group, int turn, int tile_rows) {
    const Side& q = a.p.q;
    const int member = thread_index() / a.span;
    first_query = int64_t(group) * a.queries_per_tile, query = first_query + member;
    position = turn * tile_rows + thread_index() % a.span;
    const bool listed = member < a.queries_per_tile && query < q.count;
    const Item item = q.item(listed ? query : -1);
    has_entry = listed && position < q.length, real = q.is_real(item, position), valid = item.valid;
    token = item.first_token + position;
    weight = real ? q.weight_of(item, position) : 0;
    data = real ? q.row(item, position) : nullptr;
  }
};

struct DocumentVisits {
  const ForwardArguments& a;
  int64_t query, first_slot, count;
  int part;

  LATEOPS_DEVICE Stretch stretch(int64_t n) const {
    const Item item = a.p.d.item(a.p.document_id(query, first_slot + n));
    return {item, part * a.part_rows, smaller((part + 1) * a.part_rows, item.length)};
  }
};

// Writes one document's results from total(k), this thread's row's partial. `first_real` is the
// document's first real position, or kNoWinner. The whole block calls it.
template <class S, class Fold, class Total>
LATEOPS_DEVICE void write_results(const ForwardArguments& a, const Fold& fold, const QueryRow& row,
                                  int turn, int64_t slot, const Item& document, int first_real,
                                  float* terms, Total total) {
  const Problem& p = a.p;
  const int width = Fold::width(p);
  const bool has_values = first_real != kNoWinner || Fold::kScoresEmptyDocuments;
  const bool counted = row.real && has_values;
  const int64_t entry = (row.query * p.slots + slot) * p.q.length + row.position;
  LATEOPS_KEEP_LOOP
  for (int k = 0; k < width && thread_index() < S::kRows; ++k) {
    const auto partial = total(k);
    float value = counted ? fold.value(partial, k) : 0;
    if constexpr (Fold::kHasWinner) {
      // Nothing beats NaN or -inf, but gradients still need a winner.
      const int winner = partial.second < kNoWinner ? int(partial.second) : first_real;
      if (counted) value *= p.d.weight_of(document, winner);
      if (p.winners && row.has_entry) p.winners[entry] = counted ? winner : kNoWinner;
    }
    if (p.token_values && row.has_entry)
      p.token_values[entry * width + k] = row.valid && document.valid ? value : not_a_number();
    const float term = row.real ? row.weight * fold.term(value) : 0;
    terms[k * S::kRows + thread_index()] = row.valid ? term : not_a_number();
  }
  sync_block();  // the terms are complete, and the partials may be overwritten

  const int queries = smaller<int64_t>(a.queries_per_tile, p.q.count - row.first_query);
  for (int n = warp(); p.scores && n < queries * width; n += kWarps) {
    const int member = n / width, k = n % width;
    float sum = 0;
    LATEOPS_KEEP_LOOP
    for (int i = lane(); i < a.span; i += 32) sum += terms[k * S::kRows + member * a.span + i];
    sum = sum_across<32>(sum);
    if (lane() != 0) continue;
    const int64_t query = row.first_query + member;
    float& score = p.scores[(query * p.slots + slot) * width + k];
    if (!has_values) sum = p.q.item(query).valid ? float(p.empty_score) : not_a_number();
    else if (turn > 0) sum += score;  // which this same thread wrote
    score = document.valid ? sum : not_a_number();
  }
}

LATEOPS_DEVICE int64_t first_part(const ForwardArguments& a, int group, int64_t slot, int turn) {
  return ((group * a.p.slots + slot) * a.turns + turn) * a.parts;
}

template <class S, class Fold>
LATEOPS_DEVICE auto& stored_partial(const ForwardArguments& a, int64_t part, int k) {
  const int64_t n = (part * a.p.width + k) * S::kRows + thread_index();
  return static_cast<typename Fold::Partial*>(a.part_partials)[n];
}

template <class Element, class S, class Fold, bool Normalize>
LATEOPS_KERNEL(kThreads, S::kResidentBlocks)
forward_kernel(const ForwardArguments a) {
  const Problem& p = a.p;
  const ForwardMemory<S, Fold> memory(p);
  // Neighbouring blocks take the same documents, so that those come from memory once.
  const int block = block_index(), group = block % a.groups, part = block / a.groups % a.parts;
  const int64_t first_slot = block / a.groups / a.parts * a.slots_per_block;
  const DocumentVisits visits{a, group, first_slot,
                              smaller(a.slots_per_block, p.slots - first_slot), part};
  Fold fold(p);

  // Warps side by side each published a partial for this thread's row.
  auto total = [&](int k) {
    const int row = thread_index();
    const auto* own = memory.partials + k * kThreads + row / 32 * 32 + row % 8 * 4 + row % 32 / 8;
    auto merged = own[0];
    LATEOPS_UNROLL
    for (int n = 1; n < S::kWarpsAcross; ++n) merged = fold.merge(merged, own[n * S::kRows]);
    return merged;
  };

  for (int turn = 0; turn < a.turns; ++turn) {
    const QueryRow row(a, group, turn, S::kRows);
    if (thread_index() < S::kRows) {
      memory.rows[thread_index()] = row.data;
      fold.hold(row.real ? row.token : -1,
                memory.row_settings + thread_index() * Fold::kRowSettings);
    }
    sync_block();
    HeldRows<Element, S, Normalize> held(memory.held, a.format, [&](int r) {
      return Source{memory.rows[r] ? memory.rows[r] : p.q.first_row(), memory.rows[r] != nullptr};
    });
    Pipeline<DocumentVisits> pipeline(p.d, visits, a.format, memory.stages);
    held.await();

    for (int64_t n = 0; n < visits.count; ++n) {
      const Stretch document = visits.stretch(n);
      int first_real = kNoWinner;
      fold.start(memory.partials);
      held.for_each_tile(pipeline, p.d, document, [&](const Similarities<S>& tile) {
        first_real = smaller(first_real, tile.at + lowest_bit(tile.real_columns));
        fold.update(tile, memory.partials, memory.row_settings);
      });
      fold.publish(memory.partials);
      sync_block();  // the partials are complete, and the last document's terms have been summed
      if (a.parts == 1) {
        write_results<S>(a, fold, row, turn, first_slot + n, document.item, first_real,
                         memory.terms, total);
        continue;
      }
      const int64_t stored = first_part(a, group, first_slot + n, turn) + part;
      LATEOPS_KEEP_LOOP
      for (int k = 0; k < Fold::width(p) && thread_index() < S::kRows; ++k)
        stored_partial<S, Fold>(a, stored, k) = total(k);
      if (thread_index() == 0) a.part_first_reals[stored] = first_real;
      sync_block();
    }
  }
}

template <class S, class Fold>
LATEOPS_KERNEL(kThreads, 4)
merge_kernel(const ForwardArguments a) {
  const Problem& p = a.p;
  const int group = int(block_index()) % a.groups, slot = int(block_index()) / a.groups;
  const Item document = p.d.item(p.document_id(group, slot));
  const Fold fold(p);
  for (int turn = 0; turn < a.turns; ++turn) {
    const int64_t first = first_part(a, group, slot, turn);
    int first_real = kNoWinner;
    LATEOPS_KEEP_LOOP
    for (int part = 0; part < a.parts; ++part)
      first_real = smaller(first_real, a.part_first_reals[first + part]);
    write_results<S>(a, fold, QueryRow(a, group, turn, S::kRows), turn, slot, document, first_real,
                     reinterpret_cast<float*>(shared_memory()), [&](int k) {
                       auto merged = stored_partial<S, Fold>(a, first, k);
                       LATEOPS_KEEP_LOOP
                       for (int part = 1; part < a.parts; ++part)
                         merged = fold.merge(merged, stored_partial<S, Fold>(a, first + part, k));
                       return merged;
                     });
    sync_block();
  }
}

}  // namespace lateops::cuda
