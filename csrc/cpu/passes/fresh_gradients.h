// Readies a side's uninitialised gradients for the passes, which write the rows of its items.
#pragma once

#include "../codecs/staging.h"
#include "../system.h"

namespace lateops::LATEOPS_ISA {

inline void prepare_gradients(const Side& side, int dim, SideGradient out) {
  const Stages& stages = stages_of(side.codec);
  if (out.values && !stages.write_gradient) refuse("a gradient for this codec");
  auto prepare = [&](void* gradient, int64_t token_bytes) {
    if (!gradient) return;
    prefer_huge_pages(gradient, side.tokens * token_bytes);
    if (!side.offsets) return;
    // Packed values may have rows before the first item and after the last.
    const int64_t begin = side.offsets[0], end = side.offsets[side.count];
    std::memset(gradient, 0, (side.count ? begin : side.tokens) * token_bytes);
    if (side.count)
      std::memset(static_cast<char*>(gradient) + end * token_bytes, 0,
                  (side.tokens - end) * token_bytes);
  };
  prepare(out.values, stages.row_bytes(dim));
  prepare(out.weight, sizeof(float));
}

}  // namespace lateops::LATEOPS_ISA
