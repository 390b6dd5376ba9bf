#include "contents.h"

#include <algorithm>

namespace lateops {
namespace {

// Whether the items it has seen have offsets in range, and the longest of them.
class Extent {
 public:
  explicit Extent(const Side& side) : side_(side) {}

  void add(int64_t id) {
    // As unsigned numbers, negative ones are too large.
    const uint64_t begin = side_.offsets[id], end = side_.offsets[id + 1];
    furthest_ = std::max({furthest_, begin, end});
    longest_ = std::max(longest_, end - begin);
  }
  Extent& add_all() {
    for (int64_t id = 0; side_.offsets && id < side_.count; ++id) add(id);
    return *this;
  }
  bool is_valid() const {
    return furthest_ <= uint64_t(side_.tokens) && longest_ <= uint64_t(side_.length);
  }
  int64_t longest() const { return longest_; }

 private:
  const Side& side_;
  uint64_t furthest_ = 0, longest_ = 0;
};

}  // namespace

bool admit_contents(Problem& p, bool all_documents) {
  Extent documents(p.d);
  const int64_t candidates = p.candidates ? (p.listed ? p.q.count : 1) * p.slots : 0;
  for (int64_t n = 0; n < candidates; ++n) {
    const int64_t id = p.candidates[n];
    if (id < -1 || id >= p.d.count) return false;
    if (id >= 0 && p.d.offsets) documents.add(id);
  }
  if (all_documents || !p.candidates) documents.add_all();
  if (!documents.is_valid() || !Extent(p.q).add_all().is_valid()) return false;
  if (p.d.offsets) p.d.length = documents.longest();
  return !p.sigma || std::all_of(p.sigma, p.sigma + p.width, [](float sigma) { return sigma > 0; });
}

}  // namespace lateops
