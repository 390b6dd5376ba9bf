// Chooses kernels and grids.
#include <algorithm>
#include <climits>
#include <runtime.cuh>

#include "dense_backward.cuh"
#include "forward.cuh"
#include "launch.h"
#include "sparse_backward.cuh"

namespace lateops::cuda {
namespace {

constexpr int kSharedLimit = 99 << 10;  // what the smallest chips from sm_80 on give a block
// Blocks to aim for on each multiprocessor. Many even out ragged work; few keep partial sums small.
constexpr int kForwardBlocks = 16, kBackwardBlocks = 4;
constexpr int kShortestPart = 4 * kTileRows;
constexpr int kSparseSumBytes = 32 << 10;

template <class T>
struct Tag {
  using Type = T;
};

template <class Body>
void with_element(const Problem& p, Body body) {
  if (p.dim > kMaxDim || (p.product != Codec::kFloat16 && p.product != Codec::kBFloat16))
    throw std::invalid_argument("lateops: the CUDA kernels do not take this D or dtype");
  if (p.product == Codec::kFloat16) body(Float16{});
  else body(BFloat16{});
}

template <class Body>
void with_dense_fold(const Problem& p, Body body) {
  if (p.fold == Fold::kLogSumExp) body(Tag<LogSumExp>{});
  else body(Tag<Counts>{});
}

template <class Body>
void with_fold(const Problem& p, Body body) {
  if (p.fold != Fold::kMax) with_dense_fold(p, body);
  else if (p.winners || p.d.weight) body(Tag<Max<true>>{});
  else body(Tag<Max<false>>{});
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
void launch(const Queue& queue, void (*kernel)(Arguments), int64_t blocks, int shared_bytes,
            const Arguments& arguments) {
  if (blocks > INT_MAX) throw std::invalid_argument("lateops: too many items for one CUDA grid");
  queue.launch(kernel, int(blocks), kThreads, shared_bytes, kSharedLimit, arguments);
}

template <class Element, class S, class Fold>
void launch_forward(const Problem& p, const Place& place, const Queue& queue) {
  ForwardArguments a{p, format_of(p)};
  const int length = std::max<int>(p.q.length, 1);
  a.span = std::min(length, S::kRows);
  a.queries_per_tile = p.listed ? 1 : S::kRows / a.span;
  a.turns = ceil_div(length, S::kRows);
  const int64_t groups = ceil_div<int64_t>(p.q.count, a.queries_per_tile),
                chips = queue.multiprocessors();
  a.groups = int(groups);
  a.slots_per_block = ceil_div(p.slots, ceil_div(kForwardBlocks * chips, groups));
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
  launch(queue, forward_kernel<Element, S, Fold>, blocks * a.parts,
         ForwardMemory<S, Fold>::bytes(p), a);
  if (a.parts > 1)
    launch(queue, merge_kernel<S, Fold>, groups * p.slots, p.width * S::kRows * sizeof(float), a);
}

template <class Element>
void launch_sparse(const Problem& p, const Gradients& g, const Queue& queue) {
  const int row_bytes = padded_dim(p.dim) * sizeof(float);
  const SparseArguments a{p, g, format_of(p),
                          std::min<int>(kSparseSumBytes / row_bytes, p.d.length)};
  if (g.q_values || g.q_weight)
    launch(queue, sparse_query_kernel<Element>, p.q.count * p.q.length, kWarps * row_bytes, a);
  if (g.d_values || g.d_weight)
    launch(queue, sparse_document_kernel<Element>,
           p.d.count * ceil_div<int>(p.d.length, a.block_rows), a.block_rows * row_bytes, a);
}

template <class Element, class Fold, bool OwnsQuery>
void launch_dense(const Problem& p, const Gradients& g, const Place& place, const Queue& queue) {
  const Side& side = OwnsQuery ? p.q : p.d;
  const bool wants_rows = (OwnsQuery ? g.q() : g.d()).values,
             wants_parameters = OwnsQuery && g.kernels;
  if (!wants_rows && !wants_parameters) return;
  DenseArguments a{p, g, format_of(p)};
  a.row_blocks = ceil_div<int>(side.length, Narrow::kRows);
  a.depth_blocks = wants_rows ? ceil_div<int>(p.dim, kGradientDepth) : 1;
  const int64_t per_slice = side.count * a.row_blocks * a.depth_blocks;
  const int64_t wanted =
      OwnsQuery ? ceil_div<int64_t>(kBackwardBlocks * queue.multiprocessors(), per_slice) : 1;
  a.slots_per_block = ceil_div(p.slots, wanted);
  a.slices = ceil_div(p.slots, a.slots_per_block);
  const int64_t blocks = per_slice * a.slices;
  const int parameters = Fold::kParameters * p.width;
  if (wants_rows) a.sums = allocate<float>(place, a.slices * side.tokens * padded_dim(p.dim));
  if (wants_parameters) a.parameters = allocate<float>(place, blocks * parameters);

  launch(queue, dense_kernel<Element, Fold, OwnsQuery>, blocks, dense_shared_bytes(p), a);
  if (wants_rows)
    launch(queue, dense_finish_kernel<Element, OwnsQuery>,
           side.count * ceil_div<int>(side.length, kWarps), 0, a);
  if (wants_parameters)
    launch(queue, parameter_kernel, ceil_div(parameters, kWarps), 0,
           ParameterArguments{a.parameters, int(blocks), parameters, g.kernels});
}

}  // namespace

void require_device(int device) { Queue(device, 0).require(parameter_kernel); }

void forward(const Problem& p, const Place& place) {
  const Queue queue(place.device, place.stream);
  const bool has_many_rows = p.q.length * (p.listed ? 1 : p.q.count) > Narrow::kRows;
  with_element(p, [&](auto element) {
    with_fold(p, [&](auto tag) {
      using Element = decltype(element);
      using Policy = typename decltype(tag)::Type;
      if (has_many_rows && ForwardMemory<Wide, Policy>::bytes(p) <= kSharedLimit)
        launch_forward<Element, Wide, Policy>(p, place, queue);
      else launch_forward<Element, Narrow, Policy>(p, place, queue);
    });
  });
}

void backward(const Problem& p, const Gradients& g, const Place& place) {
  const Queue queue(place.device, place.stream);
  with_element(p, [&](auto element) {
    using Element = decltype(element);
    if (p.fold == Fold::kMax) return launch_sparse<Element>(p, g, queue);
    with_dense_fold(p, [&](auto tag) {
      using Policy = typename decltype(tag)::Type;
      launch_dense<Element, Policy, true>(p, g, place, queue);
      launch_dense<Element, Policy, false>(p, g, place, queue);
    });
  });
}

}  // namespace lateops::cuda
