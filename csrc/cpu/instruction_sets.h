// The builds of kernels.cpp that kernels.cmake links in, best first.
#pragma once

#include <vector>

#include "kernels.h"
#include "system.h"

namespace lateops {

// Only those for this architecture are defined.
#define LATEOPS_DECLARE(name)   \
  namespace name {              \
  extern const Kernels kernels; \
  }
LATEOPS_DECLARE(avx512_bf16)
LATEOPS_DECLARE(avx512_vnni)
LATEOPS_DECLARE(avx512)
LATEOPS_DECLARE(avx2_vnni)
LATEOPS_DECLARE(avx2)
LATEOPS_DECLARE(neon_dotprod)
LATEOPS_DECLARE(baseline)

struct InstructionSet {
  const char* name;
  Kernels kernels;
};

inline std::vector<InstructionSet> supported_instruction_sets() {
  std::vector<InstructionSet> sets;
  [[maybe_unused]] const Features& has = chip_features();
#if defined(__x86_64__)
  if (has.avx512_bf16) sets.push_back({"avx512_bf16", avx512_bf16::kernels});
  if (has.avx512_vnni) sets.push_back({"avx512_vnni", avx512_vnni::kernels});
  if (has.avx512) sets.push_back({"avx512", avx512::kernels});
  if (has.avx2_vnni) sets.push_back({"avx2_vnni", avx2_vnni::kernels});
  if (has.avx2) sets.push_back({"avx2", avx2::kernels});
#endif
#ifdef __aarch64__
  if (has.neon_dotprod) sets.push_back({"neon_dotprod", neon_dotprod::kernels});
  sets.push_back({"neon", baseline::kernels});
#else
  sets.push_back({"portable", baseline::kernels});
#endif
  return sets;
}

}  // namespace lateops
