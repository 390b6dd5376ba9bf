// The builds of kernels.cpp that CMakeLists.txt links in, best first.
#pragma once

#include "kernels.h"

namespace lateops {

#ifdef __x86_64__
namespace avx512_bf16 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
#endif
namespace baseline {
extern const Kernels kernels;
}

struct InstructionSet {
  const char* name;
  const Kernels& kernels;
  bool (*is_supported)();
};

#ifdef __x86_64__
inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
inline bool has_avx512() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}
inline bool has_avx512_bf16() {
  return has_avx512() && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_supports("avx512vnni");
}
#endif

inline const InstructionSet kInstructionSets[] = {
#ifdef __x86_64__
    {"avx512_bf16", avx512_bf16::kernels, has_avx512_bf16},
    {"avx512", avx512::kernels, has_avx512},
    {"avx2", avx2::kernels, has_avx2},
#endif
#ifdef __aarch64__
    {"neon", baseline::kernels, [] { return true; }},
#else
    {"portable", baseline::kernels, [] { return true; }},
#endif
};

}  // namespace lateops
