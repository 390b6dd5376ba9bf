// All that differs between operating systems and between the chips of one architecture.
#pragma once

#include <cstddef>

namespace lateops {

// What the chip has and the operating system lets programs use.
struct Features {
  bool avx2 = false, avx2_vnni = false;
  bool avx512 = false, avx512_vnni = false, avx512_bf16 = false, avx512_popcount = false;
  bool neon_dotprod = false;
};

const Features& chip_features();

// For memory that is about to be written once: faulting in small pages takes longer than that.
void prefer_huge_pages(void* memory, size_t bytes);

}  // namespace lateops
