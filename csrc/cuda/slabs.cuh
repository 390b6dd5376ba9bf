// Token rows in shared memory, and the pipeline that brings them there.
//
// A slab holds 64 elements of each of its rows: 128 bytes, or eight 16-byte pieces. Piece p of row
// r lies at p ^ (r % 8), so the eight rows that ldmatrix reads at once cover all 32 banks.
#pragma once

#include "warp.cuh"

namespace lateops::cuda {

constexpr int kSlabDepth = 64, kSlabRowBytes = 2 * kSlabDepth;
constexpr int kTileRows = 64, kStages = 3;
constexpr int kStageBytes = kTileRows * kSlabRowBytes, kPipelineBytes = kStages * kStageBytes;

LATEOPS_INLINE constexpr int slab_count(int64_t dim) { return ceil_div<int>(dim, kSlabDepth); }
LATEOPS_DEVICE int piece_offset(int row, int piece) {
  return row * kSlabRowBytes + (piece ^ row % 8) * 16;
}

// Sixteen of a slab's rows at depths [k, k + 16), as the left operand of mma.
LATEOPS_DEVICE void load_rows(uint32_t (&a)[4], const char* slab, int first_row, int k) {
  load_matrices<false>(a, slab + piece_offset(first_row + lane() % 16, k / 8 + lane() / 16));
}

struct RowFormat {
  int dim;
  bool aligned;  // every row starts at, and is, a multiple of 16 bytes
};

// Each thread fills one piece in every kRowsAtOnce rows of a slab.
constexpr int kPieces = kSlabRowBytes / 16, kRowsAtOnce = kThreads / kPieces;
static_assert(kPieces == 8, "the swizzle spreads eight pieces over the banks");
static_assert(kRowsAtOnce % 8 == 0, "all of a thread's rows have the same swizzle");
static_assert(kTileRows == 64, "a tile's real rows are the bits of one uint64_t");
static_assert(kStages >= 2, "one stage is read while another is filled");

LATEOPS_DEVICE int first_own_row() { return thread_index() / kPieces; }

// A row to copy. One that is not real becomes zeros, and its address is never read.
struct Source {
  const char* row;
  bool real;
};

// Starts filling a slab with the nth 64 elements of each row. source(turn) gives the row
// first_own_row() + turn * kRowsAtOnce.
template <int Rows, class SourceOf>
LATEOPS_DEVICE void fill_slab(char* slab, int n, RowFormat format, SourceOf source) {
  static_assert(Rows % kRowsAtOnce == 0);
  constexpr int kTurns = Rows / kRowsAtOnce, kTurnBytes = kRowsAtOnce * kSlabRowBytes;
  const int piece = thread_index() % kPieces, first = n * kSlabDepth + piece * 8;
  char* to = slab + piece_offset(first_own_row(), piece);
  if (format.aligned) {
    LATEOPS_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const Source from = source(turn);
      copy_async(to + turn * kTurnBytes, from.row + 2 * first, from.real && first < format.dim);
    }
    return;
  }
  LATEOPS_KEEP_LOOP
  for (int turn = 0; turn < kTurns; ++turn) {
    const Source from = source(turn);
    const int count = from.real ? format.dim - first : 0;
    LATEOPS_UNROLL
    for (int k = 0; k < 8; ++k)
      aligned<uint16_t>(to + turn * kTurnBytes + 2 * k) =
          k < count ? aligned<uint16_t>(from.row + 2 * (first + k)) : 0;
  }
}

// Rows [begin, end) of an item, taken kTileRows at a time.
struct Stretch {
  Item item;
  int begin, end;

  // Bit r says whether row at + r is real. Whole warps call it.
  LATEOPS_DEVICE uint64_t real_rows(const Side& side, int at) const {
    const int rows = end - at;
    if (!side.mask) return rows >= kTileRows ? ~0ull : (1ull << rows) - 1;
    const uint8_t* mask = side.mask + item.first_token + at;
    const bool low = lane() < rows && mask[lane()], high = lane() + 32 < rows && mask[lane() + 32];
    const uint64_t bits = ballot(low);
    return bits | uint64_t(ballot(high)) << 32;
  }
};

// Streams the slabs of every tile that has a real row, over all of a block's visits, kStages - 1
// ahead of their use and with no gap between items. Masked rows become zeros and are never read.
// After a tile's slabs come `again` more, from slab `again_from` on, for the backward pass.
template <class Visits>
class Pipeline {
 public:
  LATEOPS_DEVICE Pipeline(const Side& side, const Visits& visits, RowFormat format, char* stages,
                          int again_from = 0, int again = 0)
      : side_(side), visits_(visits), format_(format), stages_(stages),
        slabs_(slab_count(format.dim)), again_from_(again_from), steps_(slabs_ + again),
        step_(steps_) {
    LATEOPS_KEEP_LOOP
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage);
  }

  // The next slab, valid until the following call. The whole block calls it.
  LATEOPS_DEVICE const char* next() {
    wait_for_copies<kStages - 2>();
    sync_block();  // the slab has arrived for all threads, and all are done with the one before
    const int ready = stage_;
    fetch(ready == 0 ? kStages - 1 : ready - 1);
    stage_ = ready == kStages - 1 ? 0 : ready + 1;
    return stages_ + ready * kStageBytes;
  }

 private:
  LATEOPS_DEVICE void find_tile() {
    for (bits_ = 0, step_ = 0; !bits_;) {
      at_ += kTileRows;
      while (at_ >= stretch_.end) {
        if (visit_ == visits_.count) return;
        stretch_ = visits_.stretch(visit_++);
        at_ = stretch_.begin;
      }
      bits_ = stretch_.real_rows(side_, at_);
    }
    own_row_ = side_.row(stretch_.item, at_ + first_own_row());
  }

  LATEOPS_DEVICE void fetch(int stage) {
    if (step_ == steps_) find_tile();
    if (bits_) {
      const int slab = step_ < slabs_ ? step_ : again_from_ + step_ - slabs_;
      const uint64_t own_bits = bits_ >> first_own_row();
      fill_slab<kTileRows>(stages_ + stage * kStageBytes, slab, format_, [&](int turn) {
        const int rows_on = turn * kRowsAtOnce;
        return Source{own_row_ + rows_on * side_.row_stride, bool(own_bits >> rows_on & 1)};
      });
      ++step_;
    }
    commit_copies();  // even if empty, so that the count in `next` holds to the end
  }

  const Side& side_;
  const Visits& visits_;
  const RowFormat format_;
  char* const stages_;
  const int slabs_, again_from_, steps_;
  int step_, stage_ = 0, at_ = 0;
  int64_t visit_ = 0;
  Stretch stretch_{};
  uint64_t bits_ = 0;
  const char* own_row_ = nullptr;  // the first of the tile's rows that this thread copies
};

}  // namespace lateops::cuda
