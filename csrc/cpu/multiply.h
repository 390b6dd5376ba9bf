// The one matrix product: out[r][v] = sum over k of broadcast(rows[r][k]) * panel[k][v].
// Rows are read in place through a table of pointers, so documents need no packing.
#pragma once

#include "products.h"

namespace lateops::LATEOPS_ISA {

constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;

// Rows per register tile. Each panel vector and the broadcast take a register too. Past ten
// rows their pointers no longer fit the integer registers; past eight, GCC spills int8 sums.
constexpr int tile_rows(int vectors, int temporaries = 0) {
  const int fitting = (kRegisters - vectors - 1 - temporaries) / vectors,
            most = temporaries ? 8 : 10;
  return fitting < most ? fitting : most;
}

// Rounding error grows with the length of a running sum, so long rows are summed in blocks.
constexpr int kDepthBlock = 256;

// Memory that is needed next, fetched a little at every step of the work.
struct Prefetch {
  const char* next = nullptr;
  int64_t step = 0;

  LATEOPS_INLINE void advance() {
    __builtin_prefetch(next, 0, 2);
    next += step;
  }
};

struct Operands {
  const char* const* rows;
  int64_t row_step;  // bytes from one word of a row to the next
  const Vec* panel;
  int64_t panel_stride;
  Vec* out;
  int64_t out_stride;
  int depth;
  bool accumulate;
};

template <class Product, int Vectors, int Rows>
void multiply_tile(const Operands& o, int first_row, int first_word, Prefetch& prefetch) {
  const char* rows[Rows];
  using Sums = typename Product::Sums;
  Sums sums[Rows][Vectors] = {};
  LATEOPS_UNROLL
  for (int r = 0; r < Rows; ++r) rows[r] = o.rows[first_row + r];
  const int64_t row_step = o.row_step, panel_stride = o.panel_stride;
  const int64_t end = min(first_word + kDepthBlock, o.depth) * row_step;
  const Vec* panel = o.panel + first_word * panel_stride;
  Prefetch ahead = prefetch;
  int64_t at = first_word * row_step;
  do {
    Vec columns[Vectors];
    LATEOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) columns[v] = panel[v];
    ahead.advance();
    LATEOPS_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec word = Vec(load<uint32_t>(rows[r] + at) + Bits{});
      LATEOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = Product::add(sums[r][v], word, columns[v]);
    }
    panel += panel_stride;
  } while ((at += row_step) != end);
  prefetch = ahead;

  const bool accumulate = o.accumulate || first_word > 0;
  const int64_t out_stride = o.out_stride;
  Sums* out = reinterpret_cast<Sums*>(o.out) + first_row * out_stride;
  LATEOPS_UNROLL
  for (int r = 0; r < Rows; ++r, out += out_stride) {
    LATEOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) out[v] = accumulate ? out[v] + sums[r][v] : sums[r][v];
  }
}

template <class Product, int Vectors, size_t... Row>
void multiply_tiles(const Operands& o, int rows, Prefetch& prefetch, std::index_sequence<Row...>) {
  static constexpr decltype(&multiply_tile<Product, 1, 1>) kTiles[] = {
      multiply_tile<Product, Vectors, Row + 1>...};
  // Tiles of even height: a last tile of one or two rows would wait on the adder's latency.
  const int tiles = ceil_div<int>(rows, sizeof...(Row));
  const int height = rows / tiles, taller = rows % tiles;
  for (int word = 0; word < o.depth; word += kDepthBlock)
    for (int tile = 0; tile < tiles; ++tile)
      kTiles[height - (tile >= taller)](o, tile * height + min(tile, taller), word, prefetch);
}

// For at least one row, one vector and one word, and at most kPanelVectors vectors.
template <class Product, int Vectors = kPanelVectors>
void multiply(const Operands& o, int rows, int vectors, Prefetch& prefetch) {
  if constexpr (Vectors > 1)
    if (vectors < Vectors) return multiply<Product, Vectors - 1>(o, rows, vectors, prefetch);
  multiply_tiles<Product, Vectors>(
      o, rows, prefetch, std::make_index_sequence<tile_rows(Vectors, Product::kTemporaries)>{});
}

// Calls body(first, count) for panels of even width that cover `vectors`.
template <class Body>
LATEOPS_INLINE void for_each_panel(int vectors, Body body) {
  for (int first = 0, left = ceil_div(vectors, kPanelVectors); left > 0; --left) {
    const int count = left == 1 ? vectors - first : ceil_div(vectors - first, left);
    body(first, count);
    first += count;
  }
}

}  // namespace lateops::LATEOPS_ISA
