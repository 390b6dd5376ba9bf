// The builds of kernels.cpp that kernels.cmake links in, best first.
#pragma once

#include <vector>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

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
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  if (has_vnni && __builtin_cpu_supports("avx512bf16"))
    sets.push_back({"avx512_bf16", avx512_bf16::kernels});
  if (has_vnni) sets.push_back({"avx512_vnni", avx512_vnni::kernels});
  if (has_avx512) sets.push_back({"avx512", avx512::kernels});
  unsigned features = 0, unused;  // Clang has no name for this one before version 19
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  if (has_avx2 && features & bit_AVXVNNI) sets.push_back({"avx2_vnni", avx2_vnni::kernels});
  if (has_avx2) sets.push_back({"avx2", avx2::kernels});
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back({"neon_dotprod", neon_dotprod::kernels});
#endif
#ifdef __aarch64__
  sets.push_back({"neon", baseline::kernels});
#else
  sets.push_back({"portable", baseline::kernels});
#endif
  return sets;
}

}  // namespace lateops
