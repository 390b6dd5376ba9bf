// Chooses kernels and grids.
#include <algorithm>
#include <climits>
#include <runtime.cuh>
#include <string>
#include <type_traits>

#include "dense_backward.cuh"
#include "forward.cuh"
#include "launch.h"
#include "sparse_backward.cuh"

namespace lateops::cuda {
namespace {

constexpr int kSharedLimit = 99 << 10;  // what the smallest chips from sm_80 on give a block
constexpr int kShortestPart = 4 * kTileRows;
constexpr int kSparseSumBytes = 32 << 10;
static_assert(kSparseSumBytes >= kWarps * kMaxDim * sizeof(float), "each warp sums a row");
static_assert(ForwardMemory<Narrow, Counts>::bytes(kMaxDim, kMostKernels) <= kSharedLimit);
static_assert(dense_shared_bytes(kMaxDim, kMostKernels) <= kSharedLimit);

template <class T>
struct Tag {
  using Type = T;
};

[[noreturn]] void refuse(const char* what) {
  throw std::invalid_argument(std::string("lateops: the CUDA kernels do not take ") + what);
}

template <class Body>
void with_element(const Problem& p, Body body) {
  if (p.dim > kMaxDim) refuse("this D");
  for (const Side* side : {&p.q, &p.d})
    if (side->codec != p.product || side->addresses) refuse("these rows unconverted");
  if (p.product == Codec::kFloat16) return body(Float16{});
  if (p.product == Codec::kBFloat16) return body(BFloat16{});
  refuse("this dtype");
}

// Calls body(Tag<Policy>, whether it takes cosines).
template <class Policy, class Body>
void with_policy(const Problem& p, Body body) {
  if (p.normalize) return body(Tag<Policy>{}, std::true_type{});
  if constexpr (Policy::kOnlyCosines) refuse("this fold without cosines");
  else body(Tag<Policy>{}, std::false_type{});
}

template <class Body>
void with_dense_fold(const Problem& p, Body body) {
  if (p.fold == Fold::kLogSumExp) return with_policy<LogSumExp>(p, body);
  if (p.fold == Fold::kCounts) return with_policy<Counts>(p, body);
  refuse("this fold");
}

template <class Body>
void with_fold(const Problem& p, Body body) {
  if (p.fold == Fold::kMax && (p.winners || p.d.weight)) return with_policy<Max<true>>(p, body);
  if (p.fold == Fold::kMax) return with_policy<Max<false>>(p, body);
  if (p.fold == Fold::kAbove) return with_policy<Above>(p, body);
  with_dense_fold(p, body);
}

RowFormat format_of(const Problem& p) {
  uint64_t bits = 2 * p.dim;
  for (const Side* side : {&p.q, &p.d})
    bits |= uintptr_t(side->first) | side->group_stride | side->item_stride | side->row_stride;
  return {int(p.dim), bits % 16 == 0};
}

template <class T>
T* allocate(const Place& place, size_t count) {
  return reinterpret_cast<T*>(place.allocate(count * sizeof(T)));
}

template <class Arguments>
void launch(const Place& place, void (*kernel)(Arguments), int64_t blocks, int shared_bytes,
            const Arguments& arguments) {
  if (blocks > INT_MAX) throw std::invalid_argument("lateops: too many items for one CUDA grid");
  Queue(place.stream).launch(kernel, int(blocks), kThreads, shared_bytes, kSharedLimit, arguments);
}

template <class Element, class S, class Fold, bool Normalize>
void launch_forward(const Problem& p, Tile tile, const Place& place) {
  ForwardArguments a{p, format_of(p)};
  const int length = std::max<int>(p.q.length, 1);
  a.span = std::min(length, S::kRows);
  a.queries_per_tile = p.listed ? 1 : S::kRows / a.span;
  a.turns = ceil_div(length, S::kRows);
  const int64_t groups = ceil_div<int64_t>(p.q.count, a.queries_per_tile),
                chips = place.multiprocessors;
  a.groups = int(groups);
  a.slots_per_block = ceil_div(p.slots, ceil_div(tile.programs * chips, groups));
  const int64_t blocks = groups * ceil_div(p.slots, a.slots_per_block);

  const int useful_parts = blocks < chips ? int(ceil_div(4 * chips, blocks)) : 1;
  const int tiles = ceil_div(std::max<int>(p.d.length, 1), kTileRows);
  const int most_parts = std::max<int>(p.d.length / kShortestPart, 1);
  a.part_rows = ceil_div(tiles, std::min(useful_parts, most_parts)) * kTileRows;
  a.parts = ceil_div(tiles * kTileRows, a.part_rows);
  if (a.parts > 1) {
    const size_t parts = groups * p.slots * a.turns * a.parts;
    a.part_partials = allocate<typename Fold::Partial>(place, parts * p.width * S::kRows);
    a.part_first_reals = allocate<int>(place, parts);
  }
  launch(place, forward_kernel<Element, S, Fold, Normalize>, blocks * a.parts,
         ForwardMemory<S, Fold>::bytes(p.dim, p.width), a);
  if (a.parts > 1)
    launch(place, merge_kernel<S, Fold>, groups * p.slots, p.width * S::kRows * sizeof(float), a);
}

template <class Element>
void launch_sparse(const Problem& p, const Gradients& g, const Place& place) {
  const int row_bytes = padded_dim(p.dim) * sizeof(float);
  const SparseArguments a{p, g, format_of(p),
                          std::min<int>(kSparseSumBytes / row_bytes, p.d.length)};
  if (g.q_values || g.q_weight)
    launch(place, sparse_query_kernel<Element>, p.q.count * p.q.length, kWarps * row_bytes, a);
  if (g.d_values || g.d_weight)
    launch(place, sparse_document_kernel<Element>,
           p.d.count * ceil_div<int>(p.d.length, a.block_rows), a.block_rows * row_bytes, a);
}

template <class Element, class Fold, bool OwnsQuery, bool Normalize>
void launch_dense(const Problem& p, const Gradients& g, Tile tile, const Place& place) {
  const Side& side = OwnsQuery ? p.q : p.d;
  const bool wants_rows = (OwnsQuery ? g.q() : g.d()).values,
             wants_parameters = OwnsQuery && g.kernels;
  if (!wants_rows && !wants_parameters) return;
  DenseArguments a{p, g, format_of(p)};
  a.row_blocks = ceil_div<int>(side.length, Narrow::kRows);
  a.depth_blocks = wants_rows ? ceil_div<int>(p.dim, kGradientDepth) : 1;
  const int64_t per_slice = side.count * a.row_blocks * a.depth_blocks;
  const int64_t wanted =
      OwnsQuery ? ceil_div<int64_t>(tile.programs * place.multiprocessors, per_slice) : 1;
  a.slots_per_block = ceil_div(p.slots, wanted);
  a.slices = ceil_div(p.slots, a.slots_per_block);
  const int64_t blocks = per_slice * a.slices;
  const int parameters = Fold::kParameters * p.width;
  if (wants_rows) a.sums = allocate<float>(place, a.slices * side.tokens * padded_dim(p.dim));
  if (wants_parameters) a.parameters = allocate<float>(place, blocks * parameters);

  launch(place, dense_kernel<Element, Fold, OwnsQuery, Normalize>, blocks,
         dense_shared_bytes(p.dim, p.width), a);
  if (wants_rows)
    launch(place, dense_finish_kernel<Element, OwnsQuery>,
           side.count * ceil_div<int>(side.length, kWarps), 0, a);
  if (wants_parameters)
    launch(place, parameter_kernel, ceil_div(parameters, kWarps), 0,
           ParameterArguments{a.parameters, int(blocks), parameters, g.kernels});
}

}  // namespace

void require_device() { Queue(0).require(parameter_kernel); }

void forward(const Problem& p, Tile tile, const Place& place) {
  with_element(p, [&](auto element) {
    with_fold(p, [&](auto tag, auto cosines) {
      using Element = decltype(element);
      using Policy = typename decltype(tag)::Type;
      constexpr bool kNormalize = decltype(cosines)::value;
      const bool fits = ForwardMemory<Wide, Policy>::bytes(p.dim, p.width) <= kSharedLimit;
      if (tile.rows >= Wide::kRows && fits)
        launch_forward<Element, Wide, Policy, kNormalize>(p, tile, place);
      else launch_forward<Element, Narrow, Policy, kNormalize>(p, tile, place);
    });
  });
}

void backward(const Problem& p, const Gradients& g, Tile tile, const Place& place) {
  if (p.candidates && !p.listed) refuse("gradients through shared candidates");
  with_element(p, [&](auto element) {
    using Element = decltype(element);
    if (p.fold == Fold::kMax) return launch_sparse<Element>(p, g, place);
    with_dense_fold(p, [&](auto tag, auto cosines) {
      using Policy = typename decltype(tag)::Type;
      constexpr bool kNormalize = decltype(cosines)::value;
      launch_dense<Element, Policy, true, kNormalize>(p, g, tile, place);
      launch_dense<Element, Policy, false, kNormalize>(p, g, tile, place);
    });
  });
}

}  // namespace lateops::cuda
