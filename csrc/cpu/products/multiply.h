// The one matrix product: out[r][v] = sum over k of broadcast(rows[r][k]) * panel[k][v].
// Rows are read in place through a table of pointers, so documents need no packing.
#pragma once

#include "../vectors/prefetch.h"
#include "../vectors/shuffles.h"
#include "products.h"

namespace lateops::LATEOPS_ISA {

constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;

// Rows per register tile. Each panel vector and the broadcast take a register too.
constexpr int tile_rows(int vectors, int temporaries = 0, int most = ProductDefaults::kMostRows) {
  const int fitting = (kRegisters - vectors - 1 - temporaries) / vectors;
  return fitting < most ? fitting : most;
}

// Rounding error grows with the length of a running sum, so long rows are summed in blocks.
constexpr int kDepthBlock = 256;

struct Operands {
  const char* const* rows;
  const Vec* panel;
  Vec* out;
  int steps;
  // Only for Strided. `row_step` is in bytes, and `stride` is that of both the panel and `out`.
  int64_t row_step, stride;
  bool accumulate;
};

// Operands with no gaps, whose strides then take no registers. A step multiplies `Words` words of a
// row: with more than one, each token of the panel has that many lanes, which are added at the end
// to give one vector.
template <int Words>
struct Dense {
  static constexpr int kWords = Words;
  static int64_t row_step(const Operands&) { return 4 * Words; }
  static int64_t stride(const Operands&, int vectors) { return vectors; }
};

struct Strided {
  static constexpr int kWords = 1;
  static int64_t row_step(const Operands& o) { return o.row_step; }
  static int64_t stride(const Operands& o, int) { return o.stride; }
};

template <class Product, class Layout, int Vectors, int Rows>
void multiply_tile(const Operands& o, int first_row, int first_step, Prefetch& prefetch) {
  using Sums = typename Product::Sums;
  static_assert(Rows * Vectors + Vectors + 1 + Product::kTemporaries <= kRegisters);
  const int64_t row_step = Layout::row_step(o), stride = Layout::stride(o, Vectors);
  const int64_t end = min(first_step + kDepthBlock, o.steps) * row_step;
  const char* row_ends[Rows];
  LATEOPS_UNROLL
  for (int r = 0; r < Rows; ++r) row_ends[r] = o.rows[first_row + r] + end;
  const Vec* panel = o.panel + first_step * stride;
  Prefetch ahead = prefetch;
  Sums sums[Rows][Vectors] = {};
  int64_t at = first_step * row_step - end;  // counting up to zero saves a register
  do {
    Vec columns[Vectors];
    LATEOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) columns[v] = panel[v];
    ahead.advance<Layout::kWords>();
    LATEOPS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec words = repeat_words<Layout::kWords>(row_ends[r] + at);
      LATEOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = Product::add(sums[r][v], words, columns[v]);
    }
    panel += stride;
  } while (at += row_step);
  prefetch = ahead;

  const bool accumulate = o.accumulate || first_step > 0;
  constexpr int kResults = ceil_div(Vectors, Layout::kWords);
  const int64_t out_stride = Layout::stride(o, kResults);
  Sums* out = reinterpret_cast<Sums*>(o.out) + first_row * out_stride;
  LATEOPS_UNROLL
  for (int r = 0; r < Rows; ++r, out += out_stride) {
    LATEOPS_UNROLL
    for (int v = 0; v < kResults; ++v) {
      const Sums sum = sum_runs<Layout::kWords, Vectors>(sums[r] + v);
      out[v] = accumulate ? out[v] + sum : sum;
    }
  }
}

template <class Product, class Layout, int Vectors, size_t... Row>
void multiply_tiles(const Operands& o, int rows, Prefetch& prefetch, std::index_sequence<Row...>) {
  static constexpr decltype(&multiply_tile<Product, Layout, 1, 1>) kTiles[] = {
      multiply_tile<Product, Layout, Vectors, Row + 1>...};
  // Tiles of even height: a last tile of one or two rows would wait on the adder's latency.
  const int tiles = ceil_div<int>(rows, sizeof...(Row));
  const int height = rows / tiles, taller = rows % tiles;
  for (int step = 0; step < o.steps; step += kDepthBlock)
    for (int tile = 0; tile < tiles; ++tile)
      kTiles[height - (tile >= taller)](o, tile * height + min(tile, taller), step, prefetch);
}

template <class Product, class Layout, int Vectors>
void multiply_vectors(const Operands& o, int rows, Prefetch& prefetch) {
  constexpr int kRows = tile_rows(Vectors, Product::kTemporaries, Product::kMostRows);
  static_assert(kRows >= 1);
  multiply_tiles<Product, Layout, Vectors>(o, rows, prefetch, std::make_index_sequence<kRows>{});
}

// Calls body.operator()<vectors>(), for 1 to kPanelVectors.
template <int Most = kPanelVectors, class Body>
LATEOPS_INLINE void with_vectors(int vectors, Body body) {
  if constexpr (Most > 1)
    if (vectors < Most) return with_vectors<Most - 1>(vectors, body);
  body.template operator()<Most>();
}

// For at least one row, one vector and one step.
template <class Product, class Layout>
void multiply(const Operands& o, int rows, int vectors, Prefetch& prefetch) {
  with_vectors(vectors, [&]<int Vectors>() {
    multiply_vectors<Product, Layout, Vectors>(o, rows, prefetch);
  });
}

// Vectors that are multiplied together.
struct Panel {
  int first, width;
  // A panel with more than one word per step is one vector wide, but is held in 1 or 3.
  int words = 1, held = width;
};

template <class Product>
void multiply_panel(const Operands& o, int rows, Panel panel, Prefetch& prefetch) {
  if constexpr (Product::kSharesLanes) {
    if (panel.words == 2) return multiply_vectors<Product, Dense<2>, 1>(o, rows, prefetch);
    if (panel.words == 4 && panel.held == 1)
      return multiply_vectors<Product, Dense<4>, 1>(o, rows, prefetch);
    if (panel.words == 4) return multiply_vectors<Product, Dense<4>, 3>(o, rows, prefetch);
  }
  multiply<Product, Dense<1>>(o, rows, panel.width, prefetch);
}

// Calls body(panel) for panels of even width that cover `vectors`.
template <class Body>
LATEOPS_INLINE void for_each_panel(int vectors, Body body) {
  for (int first = 0, left = ceil_div(vectors, kPanelVectors); left > 0; --left) {
    const int width = left == 1 ? vectors - first : ceil_div(vectors - first, left);
    body(Panel{first, width});
    first += width;
  }
}

}  // namespace lateops::LATEOPS_ISA
