// Reads and writes one token's row in any dtype. As floats it is whole vectors, padded with zeros.
#pragma once

#include "elements.h"

namespace lateops::LATEOPS_ISA {

// Gives one vector of any row as floats: `bytes` of it, from byte `at` on.
template <class Element, bool IsWhole>
struct VectorReader {
  using Stored = typename Element::Stored;
  static constexpr bool kIsWhole = IsWhole;
  int64_t at;
  int bytes = sizeof(Stored);

  LATEOPS_INLINE Vec operator()(const char* row) const {
    return Element::decode(IsWhole ? load<Stored>(row + at) : load_part<Stored>(row + at, bytes));
  }
};

// Calls use(n, the reader of a row's nth vector).
template <class Element, class Use>
LATEOPS_INLINE void for_each_vector(int dim, Use use) {
  constexpr int64_t kBytes = sizeof(typename Element::Stored);
  const int full = dim / kLanes, rest = dim % kLanes * kElementBytes<Element>;
  for (int n = 0; n < full; ++n) use(n, VectorReader<Element, true>{n * kBytes});
  if (rest) use(full, VectorReader<Element, false>{full * kBytes, rest});
}

// Calls use(n, the row's nth vector as floats).
template <class Element, class Use>
LATEOPS_INLINE void read_row(const char* row, int dim, Use use) {
  for_each_vector<Element>(dim, [&](int n, auto read) LATEOPS_INLINED { use(n, read(row)); });
}

// Stores make(n, read) as the row's nth vector, with `read` as above.
template <class Element, class Make>
LATEOPS_INLINE void write_row(char* row, int dim, Make make) {
  for_each_vector<Element>(dim, [&](int n, auto read) LATEOPS_INLINED {
    const auto x = Element::encode(make(n, read));
    if constexpr (decltype(read)::kIsWhole) store(row + read.at, x);
    else store_part(row + read.at, x, read.bytes);
  });
}

template <class Element>
LATEOPS_INLINE void copy_as_floats(const char* row, int dim, float scale, Vec* to) {
  read_row<Element>(row, dim, [&](int n, Vec x) { to[n] = x * scale; });
}

}  // namespace lateops::LATEOPS_ISA
