// The main loop: rows held in shared memory, times the tiles that the pipeline streams past them.
#pragma once

#include "slabs.cuh"

namespace lateops::cuda {

// Each warp has 32 held rows. `WarpsDown` warps lie down the rows; the rest share the columns.
template <int WarpsDown>
struct Shape {
  static constexpr int kWarpsAcross = kWarps / WarpsDown;
  static constexpr int kRows = 32 * WarpsDown, kWarpColumns = kTileRows / kWarpsAcross;
  static constexpr int kColumns = kWarpColumns / 4;  // per thread, which also has four rows
  static constexpr int kResidentBlocks = WarpsDown == 1 ? 4 : 2;  // which bounds the registers
  static constexpr int kSlabBytes = kRows * kSlabRowBytes;

  static_assert(kWarps % WarpsDown == 0 && kRows <= kThreads, "one thread finishes each row");
  static_assert(kWarpColumns % 16 == 0, "ldmatrix brings the columns of two fragments");

  static LATEOPS_DEVICE int first_row() { return warp() % WarpsDown * 32; }
  static LATEOPS_DEVICE int first_column() { return warp() / WarpsDown * kWarpColumns; }
  static LATEOPS_DEVICE int row(int r) { return first_row() + 8 * r + quad(); }
  static LATEOPS_DEVICE int column(int c) {
    return first_column() + c / 2 * 8 + 2 * place_in_quad() + c % 2;
  }
};
using Narrow = Shape<1>;
using Wide = Shape<kWarps>;

// One thread's similarities, with -inf in the columns that are not real.
template <class S>
struct Similarities {
  float s[4][S::kColumns];
  float column_scales[S::kColumns];
  int at;  // the position of the tile's first column
  uint64_t real_columns;
};

template <class Element>
LATEOPS_DEVICE void add_squares(float& sum, uint32_t word) {
  const float low = decode(Element{}, word), high = decode(Element{}, word >> 16);
  sum = fmaf(high, high, fmaf(low, low, sum));
}

template <class Element, class S, bool Normalize>
class HeldRows {
 public:
  // source(r) gives row r. The whole block calls it.
  template <class SourceOf>
  LATEOPS_DEVICE HeldRows(char* memory, RowFormat format, SourceOf source)
      : memory_(memory), dim_(format.dim) {
    LATEOPS_KEEP_LOOP
    for (int n = 0; n < slab_count(dim_); ++n)
      fill_slab<S::kRows>(memory + n * S::kSlabBytes, n, format,
                          [&](int turn) { return source(first_own_row() + turn * kRowsAtOnce); });
    commit_copies();
  }

  // Call it once the pipeline has started, so that both wait for memory together.
  LATEOPS_DEVICE void await() {
    wait_for_copies<kStages - 1>();
    sync_block();
    float sums[4] = {};
    LATEOPS_KEEP_LOOP
    for (int k = 0; Normalize && k < dim_; k += 16) {
      uint32_t a[2][4];
      load(a, memory_ + k / kSlabDepth * S::kSlabBytes, k % kSlabDepth);
      LATEOPS_UNROLL
      for (int w = 0; w < 8; ++w) add_squares<Element>(sums[w / 4 * 2 + w % 2], a[w / 4][w % 4]);
    }
    LATEOPS_UNROLL
    for (int r = 0; r < 4; ++r) scales_[r] = Normalize ? inverse_norm(sum_across<4>(sums[r])) : 1;
  }

  // Calls use(Similarities) for each tile of the stretch that has a real row.
  template <class Visits, class Use>
  LATEOPS_DEVICE void for_each_tile(Pipeline<Visits>& pipeline, const Side& side,
                                    const Stretch& stretch, Use use) const {
    for (int at = stretch.begin; at < stretch.end; at += kTileRows) {
      Similarities<S> tile;
      tile.at = at, tile.real_columns = stretch.real_rows(side, at);
      if (!tile.real_columns) continue;
      multiply(pipeline, tile);
      use(tile);
    }
  }

 private:
  static constexpr int kFragments = S::kWarpColumns / 8;
  // With 64 columns' norms to keep, all four steps together would spill registers.
  static constexpr int kStepsAtOnce = Normalize && kFragments == 8 ? 1 : kSlabDepth / 16;

  // The warp's 32 rows at a slab's depths [k, k + 16), as two fragments.
  static LATEOPS_DEVICE void load(uint32_t (&a)[2][4], const char* slab, int k) {
    LATEOPS_UNROLL
    for (int m = 0; m < 2; ++m) load_rows(a[m], slab, S::first_row() + 16 * m, k);
  }

  template <class Visits>
  LATEOPS_DEVICE void multiply(Pipeline<Visits>& pipeline, Similarities<S>& tile) const {
    float sums[2][kFragments][4] = {}, column_squares[kFragments] = {};
    // Slabs end in zeros, so each is multiplied whole and no branch parts the steps.
    const char* const end = memory_ + slab_count(dim_) * S::kSlabBytes;
    LATEOPS_KEEP_LOOP
    for (const char* held = memory_; held != end; held += S::kSlabBytes) {
      const char* slab = pipeline.next();
      LATEOPS_UNROLL_BY(kStepsAtOnce)
      for (int k = 0; k < kSlabDepth; k += 16) {
        uint32_t a[2][4], b[kFragments / 2][4];
        load(a, held, k);
        LATEOPS_UNROLL
        for (int n = 0; n < kFragments / 2; ++n) {
          const int row = S::first_column() + 16 * n + lane() % 8 + lane() / 16 * 8;
          load_matrices<false>(b[n], slab + piece_offset(row, k / 8 + lane() / 8 % 2));
        }
        LATEOPS_UNROLL
        for (int n = 0; n < kFragments; ++n) {
          const uint32_t b0 = b[n / 2][n % 2 * 2], b1 = b[n / 2][n % 2 * 2 + 1];
          mma(Element{}, sums[0][n], a[0], b0, b1);
          mma(Element{}, sums[1][n], a[1], b0, b1);
        }
        LATEOPS_UNROLL
        for (int w = 0; Normalize && w < 2 * kFragments; ++w)
          add_squares<Element>(column_squares[w / 2], b[w / 4][w % 4]);
      }
    }
    LATEOPS_UNROLL
    for (int c = 0; c < S::kColumns; ++c) {
      tile.column_scales[c] = 1;
      LATEOPS_UNROLL
      for (int r = 0; r < 4; ++r) tile.s[r][c] = sums[r / 2][c / 2][r % 2 * 2 + c % 2];
    }
    if constexpr (Normalize) scale(tile, column_squares);
    if (~tile.real_columns) hide_masked_columns(tile);
  }

  // A cosine has the same bits whichever side is held, which a low temperature relies on.
  LATEOPS_DEVICE void scale(Similarities<S>& tile,
                            const float (&column_squares)[kFragments]) const {
    LATEOPS_UNROLL
    for (int n = 0; n < kFragments; ++n) {
      // Quad g summed the squares of the fragment's column g.
      const float own = inverse_norm(sum_across<4>(column_squares[n]));
      LATEOPS_UNROLL
      for (int c = 2 * n; c < 2 * n + 2; ++c) {
        tile.column_scales[c] = shuffle(own, 4 * (2 * place_in_quad() + c % 2));
        LATEOPS_UNROLL
        for (int r = 0; r < 4; ++r) tile.s[r][c] *= scales_[r] * tile.column_scales[c];
      }
    }
  }

  static LATEOPS_DEVICE void hide_masked_columns(Similarities<S>& tile) {
    LATEOPS_UNROLL
    for (int c = 0; c < S::kColumns; ++c) {
      if (tile.real_columns >> S::column(c) & 1) continue;
      LATEOPS_UNROLL
      for (int r = 0; r < 4; ++r) tile.s[r][c] = minus_infinity();
    }
  }

  const char* const memory_;
  const int dim_;
  float scales_[4];
};

}  // namespace lateops::cuda
