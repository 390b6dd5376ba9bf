// The backward pass of the smooth folds, on the main loop. A block holds 32 rows of one item, whose
// gradient it owns, and streams the other side past them. A second product multiplies the
// slopes by the streamed rows. Queries and documents swap roles.
#pragma once

#include <type_traits>

#include "folds.cuh"
#include "row_gradient.cuh"

namespace lateops::cuda {

constexpr int kGradientSlabs = 4, kGradientDepth = kGradientSlabs * kSlabDepth;
static_assert(Narrow::kColumns == 4, "slopes are computed in blocks of four by four");
static_assert(kSlabDepth == 16 * kWarps, "each warp sums 16 of a slab's columns");
static_assert(kTileRows == kSlabDepth, "a row of slopes fills one row of a slab");
static_assert(Counts::kParameters * kMostKernels <= kThreads, "a thread sums each parameter");

struct DenseArguments {
  Problem p;
  Gradients g;
  RowFormat format;
  int row_blocks, depth_blocks, slices;  // of an item, of D, and of a query's slots
  int64_t slots_per_block;
  float* sums;        // [slices, tokens, padded D], or null
  float* parameters;  // [blocks, 2, K], or null
};

template <bool OwnsQuery>
struct DenseVisits {
  const Problem& p;
  PairsOfDocument pairs;
  int64_t id, first_slot, count;

  LATEOPS_DEVICE DenseVisits(const DenseArguments& a, int64_t id, int slice)
      : p(a.p), id(id), first_slot(slice * a.slots_per_block) {
    if (!OwnsQuery) pairs = PairsOfDocument(p, a.g, id);
    count = OwnsQuery ? smaller(a.slots_per_block, p.slots - first_slot) : pairs.count;
  }
  LATEOPS_DEVICE int64_t pair(int64_t n) const {
    return OwnsQuery ? id * p.slots + first_slot + n : pairs[n];
  }
  LATEOPS_DEVICE Stretch stretch(int64_t n) const {
    const Item item =
        OwnsQuery ? p.d.item(p.document_id(id, first_slot + n)) : p.q.item(pairs.query(n));
    return {item, 0, item.length};
  }
};

// Two floats as two words of bfloat16, whose sum holds 16 bits of each, and all its range.
struct Split {
  uint32_t high, low;

  LATEOPS_DEVICE Split(float first, float second) {
    const uint32_t a = as_bits(first) & 0xffff0000, b = as_bits(second) & 0xffff0000;
    high = a >> 16 | b;
    low = encode(BFloat16{}, first - as_float(a)) |
          uint32_t(encode(BFloat16{}, second - as_float(b))) << 16;
  }
};

// sums += slopes @ streamed, for the warp's 16 of a slab's 64 columns. The slopes are two slabs, of
// their high and their low parts.
template <class Element>
LATEOPS_DEVICE void add_slope_product(float (&sums)[2][2][4], const char* slopes,
                                      const char* streamed) {
  LATEOPS_UNROLL
  for (int k = 0; k < kTileRows; k += 16) {
    uint32_t b[4], rest[4];
    load_matrices<true>(b, streamed + piece_offset(k + lane() % 16, 2 * warp() + lane() / 16));
    // Slopes would overflow or vanish in float16, so its rows become two bfloat16 parts too.
    constexpr bool kSplitsRows = std::is_same_v<Element, Float16>;
    LATEOPS_UNROLL
    for (int n = 0; kSplitsRows && n < 4; ++n) {
      const Split split(decode(Float16{}, b[n]), decode(Float16{}, b[n] >> 16));
      b[n] = split.high, rest[n] = split.low;
    }
    LATEOPS_UNROLL
    for (int m = 0; m < 2; ++m) {
      uint32_t high[4], low[4];
      load_rows(high, slopes, 16 * m, k);
      load_rows(low, slopes + Narrow::kSlabBytes, 16 * m, k);
      LATEOPS_UNROLL
      for (int n = 0; n < 2; ++n) {
        if (kSplitsRows) mma(BFloat16{}, sums[m][n], high, rest[2 * n], rest[2 * n + 1]);
        mma(BFloat16{}, sums[m][n], low, b[2 * n], b[2 * n + 1]);
        mma(BFloat16{}, sums[m][n], high, b[2 * n], b[2 * n + 1]);
      }
    }
  }
}

// Stores a tile's slopes, each times its streamed row's scale. Bit r of `real_rows` is for row r.
template <bool OwnsQuery, class Fold>
LATEOPS_DEVICE void store_slopes(const DenseArguments& a, const Fold& fold,
                                 const Similarities<Narrow>& tile, int64_t pair, int first_row,
                                 uint64_t real_rows, float* parameters, char* out) {
  // Folds want the query tokens along the first axis.
  Upstream upstream{a.g.upstream, a.p.token_values};
  float s[4][4];
  LATEOPS_UNROLL
  for (int n = 0; n < 4; ++n) {
    const int row = Narrow::row(n), column = Narrow::column(n);
    const bool real = (OwnsQuery ? real_rows >> row : tile.real_columns >> column) & 1;
    const int position = OwnsQuery ? first_row + row : tile.at + column;
    upstream.entries[n] = real ? pair * a.p.q.length + position : -1;
    LATEOPS_UNROLL
    for (int c = 0; c < 4; ++c)
      (OwnsQuery ? s[n][c] : s[c][n]) = real_rows >> row & 1 ? tile.s[n][c] : minus_infinity();
  }
  fold.slopes(s, upstream, parameters);
  LATEOPS_UNROLL
  for (int n = 0; n < 16; n += 2) {
    const int r = n / 4, c = n % 4, column = Narrow::column(c);
    auto slope = [&](int c) { return (OwnsQuery ? s[r][c] : s[c][r]) * tile.column_scales[c]; };
    const Split split(slope(c), slope(c + 1));
    char* cell = out + piece_offset(Narrow::row(r), column / 8) + column % 8 * 2;
    aligned<uint32_t>(cell) = split.high, aligned<uint32_t>(cell + Narrow::kSlabBytes) = split.low;
  }
}

// The pipeline's stages, two slabs of slopes, the held rows, and each warp's parameter sums.
LATEOPS_INLINE constexpr int dense_shared_bytes(int64_t dim, int64_t width) {
  return kPipelineBytes + (2 + slab_count(dim)) * Narrow::kSlabBytes +
         kWarps * 2 * width * sizeof(float);
}

template <class Element, class Fold, bool OwnsQuery, bool Normalize>
LATEOPS_KERNEL(kThreads, 2)
dense_kernel(const DenseArguments a) {
  const Problem& p = a.p;
  const Side &own = OwnsQuery ? p.q : p.d, &other = OwnsQuery ? p.d : p.q;
  int rest = block_index();
  auto take = [&](int count) {
    const int index = rest % count;
    rest /= count;
    return index;
  };
  const int first_slab = take(a.depth_blocks) * kGradientSlabs,
            first_row = take(a.row_blocks) * Narrow::kRows;
  const int slice = take(a.slices), id = rest;

  char *slopes = shared_memory() + kPipelineBytes, *held_memory = slopes + 2 * Narrow::kSlabBytes;
  float* parameters =
      reinterpret_cast<float*>(held_memory + slab_count(p.dim) * Narrow::kSlabBytes);
  const int parameter_count = OwnsQuery && a.parameters ? Fold::kParameters * p.width : 0;
  for (int n = thread_index(); n < kWarps * parameter_count; n += kThreads) parameters[n] = 0;
  float* own_parameters =
      parameter_count && first_slab == 0 ? parameters + warp() * parameter_count : nullptr;

  const Item item = own.item(id);
  const Stretch rows{item, first_row, smaller(first_row + Narrow::kRows, item.length)};
  const uint64_t real_rows = rows.end > first_row ? rows.real_rows(own, first_row) : 0;
  DenseVisits<OwnsQuery> visits(a, id, slice);
  if (!real_rows) visits.count = 0;
  const int slabs = a.sums ? smaller(kGradientSlabs, slab_count(p.dim) - first_slab) : 0;
  HeldRows<Element, Narrow, Normalize> held(held_memory, a.format, [&](int r) {
    return Source{own.row(item, first_row + r), bool(real_rows >> r & 1)};
  });
  Pipeline<DenseVisits<OwnsQuery>> pipeline(other, visits, a.format, shared_memory(), first_slab,
                                            slabs);
  held.await();

  const Fold fold(p);
  float sums[kGradientSlabs][2][2][4] = {};
  for (int64_t n = 0; n < visits.count; ++n) {
    const int64_t pair = visits.pair(n);
    held.for_each_tile(pipeline, other, visits.stretch(n), [&](const Similarities<Narrow>& tile) {
      // The pipeline's barriers lie between these stores and the loads before and after them.
      store_slopes<OwnsQuery>(a, fold, tile, pair, first_row, real_rows, own_parameters, slopes);
      LATEOPS_UNROLL
      for (int slab = 0; slab < kGradientSlabs; ++slab)
        if (slab < slabs) add_slope_product<Element>(sums[slab], slopes, pipeline.next());
    });
  }

  const int stride = padded_dim(p.dim);
  LATEOPS_UNROLL
  for (int r = 0; r < 4; ++r) {
    if (!a.sums || !(real_rows >> Narrow::row(r) & 1)) continue;
    float* row =
        a.sums + (slice * own.tokens + item.first_token + first_row + Narrow::row(r)) * stride;
    LATEOPS_UNROLL
    for (int n = 0; n < 4 * kGradientSlabs; ++n) {
      const int c = n % 4, column = (first_slab + n / 4) * kSlabDepth + Narrow::column(c);
      if (column < stride) row[column] = sums[n / 4][r / 2][c / 2][r % 2 * 2 + c % 2];
    }
  }
  sync_block();
  if (const int n = thread_index(); n < parameter_count) {
    float total = 0;
    for (int w = 0; w < kWarps; ++w) total += parameters[w * parameter_count + n];
    a.parameters[block_index() * parameter_count + n] = total;
  }
}

// Each warp adds up one token's slices, and writes its gradient.
template <class Element, bool OwnsQuery>
LATEOPS_KERNEL(kThreads, 4)
dense_finish_kernel(const DenseArguments a) {
  const Side& side = OwnsQuery ? a.p.q : a.p.d;
  const int blocks = ceil_div<int>(side.length, kWarps), stride = padded_dim(a.p.dim);
  const Item item = side.item(int(block_index()) / blocks);
  const int position = int(block_index()) % blocks * kWarps + warp();
  if (position >= item.length) return;
  // Any weights are already in the upstream gradient.
  finish_row<Element>(
      a.p, a.format, side, item, position, 1, OwnsQuery ? a.g.q() : a.g.d(), [&](int column) {
        Four total{};
        LATEOPS_KEEP_LOOP
        for (int slice = 0; slice < a.slices; ++slice) {
          const float* sums = a.sums + (slice * side.tokens + item.first_token + position) * stride;
          add_scaled(total, 1, aligned<Four>(sums + column));
        }
        return total;
      });
}

// Each warp adds up the blocks' sums for one of the fold's parameters.
struct ParameterArguments {
  const float* partial_sums;
  int blocks, count;
  float* out;
};

LATEOPS_KERNEL(kThreads, 4) parameter_kernel(const ParameterArguments a) {
  const int n = block_index() * kWarps + warp();
  if (n >= a.count) return;
  float sum = 0;
  for (int64_t block = lane(); block < a.blocks; block += 32)
    sum += a.partial_sums[block * a.count + n];
  sum = sum_across<32>(sum);
  if (lane() == 0) a.out[n] = sum;
}

}  // namespace lateops::cuda
