// Stands in for csrc/cuda/platform/ptx.cuh, following the PTX ISA's fragment layouts. It is
// stricter than hardware: a misaligned access or a bank conflict in ldmatrix aborts, and an
// asynchronous copy poisons its target until it is waited for.
#pragma once

#include <bit>
#include <cmath>

#include "fibers.h"

#define LATEOPS_DEVICE inline
#define LATEOPS_KERNEL(threads, resident) void
#define LATEOPS_UNROLL
#define LATEOPS_UNROLL_BY(passes)
#define LATEOPS_KEEP_LOOP

namespace lateops::cuda {

using emulation::across_warp, emulation::Block, emulation::require;

struct Float16 {};
struct BFloat16 {};

inline int thread_index() { return Block::current->thread; }
inline int64_t block_index() { return Block::current->index; }
inline char* shared_memory() { return Block::current->shared; }
inline void sync_block() { Block::current->wait(emulation::Thread::kAtBlock); }

inline void run_ballot(uint32_t* const* lanes) {
  uint32_t votes = 0;
  for (int n = 0; n < 32; ++n) votes |= *lanes[n] << n;
  for (int n = 0; n < 32; ++n) *lanes[n] = votes;
}
inline uint32_t ballot(bool vote) {
  uint32_t operand = vote;
  across_warp<uint32_t, run_ballot>(operand);
  return operand;
}

template <class T>
struct Shuffle {
  T given, received;
  int from;
  static void run(Shuffle* const* lanes) {
    for (int n = 0; n < 32; ++n) lanes[n]->received = lanes[lanes[n]->from % 32]->given;
  }
};
template <class T>
T shuffle(T value, int from_lane) {
  Shuffle<T> operand{value, value, from_lane};
  across_warp<Shuffle<T>, Shuffle<T>::run>(operand);
  return operand.received;
}

inline int lowest_bit(uint64_t bits) { return bits ? std::countr_zero(bits) : -1; }
inline float as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t as_bits(float x) { return std::bit_cast<uint32_t>(x); }
inline float max_keeping_nan(float a, float b) { return a != a || b != b ? NAN : std::fmax(a, b); }
inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_rsqrt(float x) { return 1 / std::sqrt(x); }

inline float decode(Float16, uint16_t bits) { return std::bit_cast<_Float16>(bits); }
inline float decode(BFloat16, uint16_t bits) { return as_float(uint32_t(bits) << 16); }
inline uint16_t encode(Float16, float x) { return std::bit_cast<uint16_t>(_Float16(x)); }
inline uint16_t encode(BFloat16, float x) {
  return x != x ? 0x7fff : (as_bits(x) + 0x7fff + (as_bits(x) >> 16 & 1)) >> 16;
}

inline void require_aligned(const void* address, size_t bytes) {
  require(uintptr_t(address) % bytes == 0, "a misaligned access");
}
inline void require_shared_piece(const char* address) {
  require_aligned(address, 16);
  require(size_t(address - shared_memory()) < Block::current->shared_bytes,
          "outside shared memory");
}
template <class T>
T& aligned(void* address) {
  require_aligned(address, sizeof(T));
  return *static_cast<T*>(address);
}
template <class T>
T aligned(const void* address) {
  return aligned<T>(const_cast<void*>(address));
}

inline void copy_async(char* to, const char* from, bool reads) {
  require_shared_piece(to);
  require_aligned(from, 16);
  std::memset(to, 0xff, 16);
  Block::current->self().uncommitted.push_back({to, reads ? from : nullptr});
}
inline void commit_copies() {
  emulation::Thread& self = Block::current->self();
  self.groups.emplace_back().swap(self.uncommitted);
}
template <int Pending>
void wait_for_copies() {
  for (auto& groups = Block::current->self().groups; groups.size() > Pending; groups.pop_front())
    for (const emulation::Copy& copy : groups.front())
      copy.from ? std::memcpy(copy.to, copy.from, 16) : std::memset(copy.to, 0, 16);
}

template <bool Transposed>
struct MatrixLoad {
  uint32_t* out;
  const char* row;
  static void run(MatrixLoad* const* lanes) {
    for (int m = 0; m < 4; ++m) {
      uint16_t matrix[8][8];
      int banks = 0;
      for (int r = 0; r < 8; ++r) {
        const char* row = lanes[8 * m + r]->row;
        require_shared_piece(row);
        banks |= 1 << (row - shared_memory()) / 16 % 8;
        std::memcpy(matrix[r], row, 16);
      }
      require(banks == 0xff, "a bank conflict in ldmatrix");
      for (int n = 0; n < 32; ++n) {
        auto at = [&](int k) -> uint32_t {
          return Transposed ? matrix[k][n / 4] : matrix[n / 4][k];
        };
        lanes[n]->out[m] = at(n % 4 * 2) | at(n % 4 * 2 + 1) << 16;
      }
    }
  }
};
template <bool Transposed>
void load_matrices(uint32_t (&m)[4], const char* row) {
  MatrixLoad<Transposed> operand{m, row};
  across_warp<MatrixLoad<Transposed>, MatrixLoad<Transposed>::run>(operand);
}

// Where element i of lane 4g + t's fragment lies in its matrix.
struct Cell {
  int row, column;
};
constexpr Cell cell_of_a(int g, int t, int i) {
  return {g + i / 2 % 2 * 8, 2 * t + i % 2 + i / 4 * 8};
}
constexpr Cell cell_of_b(int g, int t, int i) { return {2 * t + i % 2 + i / 2 * 8, g}; }
constexpr Cell cell_of_c(int g, int t, int i) { return {g + i / 2 * 8, 2 * t + i % 2}; }

template <class Element>
struct Mma {
  float* c;
  const uint32_t* a;
  uint32_t b[2];
  static void run(Mma* const* lanes) {
    float a[16][16], b[16][8], c[16][8] = {};
    for (int n = 0; n < 32; ++n) {
      auto element = [](const uint32_t* words, int i) {
        return decode(Element{}, words[i / 2] >> i % 2 * 16);
      };
      for (int i = 0; i < 8; ++i) {
        const Cell in_a = cell_of_a(n / 4, n % 4, i), in_b = cell_of_b(n / 4, n % 4, i);
        a[in_a.row][in_a.column] = element(lanes[n]->a, i);
        if (i < 4) b[in_b.row][in_b.column] = element(lanes[n]->b, i);
      }
    }
    for (int row = 0; row < 16; ++row)
      for (int k = 0; k < 16; ++k)
        for (int column = 0; column < 8; ++column) c[row][column] += a[row][k] * b[k][column];
    for (int n = 0; n < 32 * 4; ++n) {
      const Cell in_c = cell_of_c(n / 16, n / 4 % 4, n % 4);
      lanes[n / 4]->c[n % 4] += c[in_c.row][in_c.column];
    }
  }
};
template <class Element>
void mma(Element, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Mma<Element> operand{c, a, {b0, b1}};
  across_warp<Mma<Element>, Mma<Element>::run>(operand);
}

}  // namespace lateops::cuda
