// What each instruction set's build of kernels.cpp exports.
#pragma once

#include "../problem.h"
#include "search/request.h"
#include "threads.h"

namespace lateops {

struct Kernels {
  void (*forward)(const Problem&, Threads);
  void (*backward)(const Problem&, const Gradients&, Threads);
  void (*shortlist)(const ShortlistRequest&, Threads);
};

}  // namespace lateops
