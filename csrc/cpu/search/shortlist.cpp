// A query's shortlist: fill its tables, scan the sketches of the allowed documents, keep the best.
#include "../threads.h"
#include "leaders.h"
#include "scan.h"

namespace lateops::LATEOPS_ISA {
namespace {

using namespace search;

constexpr int kBlockDocuments = 256, kTaskDocuments = 1024, kTaskCentroids = 384;
// Below this many multiply-adds for the table, or entries' worth, one thread is faster than two.
constexpr int64_t kInlineWork = 1 << 21, kWorkPerDocument = 1 << 11;

// A task of the scan.
struct Stretch {
  const Sketches* run;
  int64_t run_start, begin, end;
};

template <class Entries>
class Shortlister {
 public:
  // `helpers` share each query.
  Shortlister(const ShortlistRequest& r, const Stretch* stretches, int64_t count, Threads helpers)
      : r_(r), stretches_(stretches), stretch_count_(count), helpers_(helpers),
        tables_(int(ceil_div<int64_t>(r.q_length, kTableTokens<Entries>))),
        leaders_(helpers.count) {}

  void find(int64_t query) {
    take_query(query);
    const int64_t slices = ceil_div<int64_t>(r_.centroid_count, kTaskCentroids);
    helpers_.run(table_count_ * slices, [&](int, int64_t task) {
      const int64_t begin = task % slices * kTaskCentroids;
      table(task / slices).fill(begin, min(begin + kTaskCentroids, r_.centroid_count));
    });
    for (int thread = 0; thread < helpers_.count; ++thread) leaders(thread).clear();
    helpers_.run(stretch_count_, [&](int thread, int64_t task) {
      const Stretch s = stretches_[task];
      for (int64_t at = s.begin; at < s.end; at += kBlockDocuments)
        scan({s.run, s.run_start, at, min(at + kBlockDocuments, s.end)}, leaders(thread));
    });
    for (int thread = 1; thread < helpers_.count; ++thread) leaders(0).take_from(leaders(thread));
    leaders(0).write(r_.positions + query * r_.size);
  }

 private:
  // A thread's own cache line, since it writes the count for each document.
  struct alignas(kCacheLine) OwnLeaders : Leaders {
    using Leaders::Leaders;
  };

  Table<Entries>& table(int64_t n) { return tables_.get(int(n), r_); }
  Leaders& leaders(int thread) { return leaders_.get(thread, r_.size, int64_t(kBlockDocuments)); }

  void take_query(int64_t query) {
    const int64_t* offsets = r_.q_offsets;
    const int64_t first = offsets ? offsets[query] : query * r_.q_length;
    const int64_t length = offsets ? offsets[query + 1] - first : r_.q_length;
    const float* rows = r_.q_rows + (offsets ? first * r_.q_row_stride : query * r_.q_item_stride);
    table_count_ = 0;
    for (int64_t n = 0; n < length; ++n) {
      if (r_.q_mask && !r_.q_mask[first + n]) continue;
      if (!table_count_ || table(table_count_ - 1).is_full()) table(table_count_++).clear();
      const float weight = r_.q_weight ? r_.q_weight[first + n] : 1;
      table(table_count_ - 1).add(rows + n * r_.q_row_stride, weight);
    }
    for (int n = 0; n < table_count_; ++n) table(n).finish();
  }

  void scan(Stretch block, Leaders& leaders) {
    const Sketches sketches = *block.run;
    const uint8_t* allowed = r_.allowed ? r_.allowed + block.run_start : nullptr;
    uint32_t documents[kBlockDocuments];
    int count = 0;
    for (int64_t n = block.begin; n < block.end; ++n) {
      const bool is_allowed = !allowed || allowed[n];
      const bool is_empty = sketches.offsets[n] == sketches.offsets[n + 1];
      if (is_empty && is_allowed) leaders.offer(Ranked::of(-kInfinity, block.run_start + n));
      documents[count] = uint32_t(n);
      count += is_allowed & !is_empty;
    }
    float sums[kBlockDocuments] = {};
    for (int n = 0; n < table_count_; ++n) add_terms(table(n), sketches, documents, count, sums);
    for (int n = 0; n < count; ++n) {
      const float estimate = sums[n] * sketches.scales[documents[n]];
      leaders.offer(Ranked::of(estimate, block.run_start + documents[n]));
    }
    leaders.make_room();
  }

  const ShortlistRequest& r_;
  const Stretch* const stretches_;
  const int64_t stretch_count_;
  const Threads helpers_;
  PerThread<Table<Entries>> tables_;  // here one for each table, made when a query first needs it
  int table_count_ = 0;
  PerThread<OwnLeaders> leaders_;
};

template <class Entries>
void find_all(const ShortlistRequest& r, Threads threads) {
  int64_t count = 0, documents = 0;
  for (int64_t n = 0; n < r.run_count; ++n)
    count += ceil_div<int64_t>(r.runs[n].count, kTaskDocuments);
  Buffer<Stretch> stretches(count);
  for (int64_t n = 0, filled = 0; n < r.run_count; documents += r.runs[n++].count)
    for (int64_t at = 0; at < r.runs[n].count; at += kTaskDocuments)
      stretches[filled++] = {r.runs + n, documents, at, min(at + kTaskDocuments, r.runs[n].count)};

  const int64_t work = r.centroid_count * r.q_length * r.dim + documents * kWorkPerDocument;
  if (r.queries * work < kInlineWork) threads.count = 1;
  // With queries enough, each thread takes whole ones, and its table never leaves its own cache.
  Threads helpers = threads;
  (r.queries >= 4 * threads.count ? helpers : threads).count = 1;
  PerThread<Shortlister<Entries>> shortlisters(threads.count);
  threads.run(r.queries, [&](int thread, int64_t query) {
    shortlisters.get(thread, r, &stretches[0], count, helpers).find(query);
  });
}

}  // namespace

void shortlist(const ShortlistRequest& r, Threads threads) {
  bool has_gains = false, has_signs = false;
  for (int64_t n = 0; n < r.run_count; ++n)
    has_gains |= !!r.runs[n].gains, has_signs |= !!r.runs[n].signs;
  if (has_signs) find_all<SignedEntries>(r, threads);
  else if (has_gains) find_all<GainedEntries>(r, threads);
  else find_all<EvenEntries>(r, threads);
}

}  // namespace lateops::LATEOPS_ISA
