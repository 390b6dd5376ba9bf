// What each instruction set's build of kernels.cpp exports.
#pragma once

#include "../problem.h"
#include "search/request.h"
#include "threads.h"

namespace lateops {

struct Kernels {
  // Both give false, and write nothing, when an id, an offset or a sigma is out of range.
  bool (*forward)(const Problem&, Threads);
  bool (*backward)(const Problem&, const Gradients&, Threads);
  void (*shortlist)(const ShortlistRequest&, Threads);
};

}  // namespace lateops
