#include "system.h"

#include <cstdint>

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/mman.h>
#endif

namespace lateops {
namespace {

// __builtin_cpu_supports needs a runtime library that Windows toolchains do not link.
Features detect_features() {
  Features has;
#if defined(__x86_64__)
  struct Leaf {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    Leaf(int leaf, int part) { __get_cpuid_count(leaf, part, &eax, &ebx, &ecx, &edx); }
  };
  auto all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  const Leaf basic(1, 0), extended(7, 0), newer(7, 1);
  if (!all(basic.ecx, bit_OSXSAVE | bit_FMA | bit_F16C)) return has;
  // The registers that the system saves.
  constexpr unsigned kYmm = 0x06, kZmm = 0xe6;
  unsigned saved, upper;
  asm("xgetbv" : "=a"(saved), "=d"(upper) : "c"(0));
  has.avx2 = all(saved, kYmm) && all(extended.ebx, bit_AVX2);
  has.avx2_vnni = has.avx2 && all(newer.eax, bit_AVXVNNI);
  has.avx512 = has.avx2 && all(saved, kZmm) &&
               all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  has.avx512_vnni = has.avx512 && all(extended.ecx, bit_AVX512VNNI);
  has.avx512_bf16 = has.avx512_vnni && all(newer.eax, bit_AVX512BF16);
  has.avx512_popcount = has.avx512 && all(extended.ecx, bit_AVX512VPOPCNTDQ);
#elif defined(__aarch64__) && defined(__linux__)
  has.neon_dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  has.neon_dotprod = true;  // since the M1
#endif
  return has;
}

}  // namespace

const Features& chip_features() {
  static const Features features = detect_features();
  return features;
}

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t begin = (address + kHuge - 1) & -kHuge, end = (address + bytes) & -kHuge;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace lateops
