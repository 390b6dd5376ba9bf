// Runs one CUDA block on the host, each thread as a fiber (x86-64 only).
//
// A warp runs as far as it can before the next one starts, so a missing barrier shows as stale
// data. Blocks alternate the order of warps, and of lanes within a warp.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

namespace emulation {

inline void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "CUDA emulation: %s\n", what);
  std::abort();
}

// Saves the callee-saved registers on this stack, and resumes the other.
__attribute__((naked, noinline)) static void switch_stack(void** /*from*/, void* /*to*/) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

struct Copy {
  char* to;
  const char* from;  // null for zeros
};

struct Thread {
  enum State { kReady, kAtWarp, kAtBlock, kDone } state;
  void* stack_pointer;
  void* operand;                            // of the warp instruction that it waits at
  void (*instruction)(void* const* lanes);  // which runs once, for all 32
  std::vector<Copy> uncommitted;
  std::deque<std::vector<Copy>> groups;
};

class Block {
 public:
  static inline thread_local Block* current;
  int64_t index;
  int thread = 0;
  char* shared;
  size_t shared_bytes;

  Block(int threads, size_t shared_bytes, std::function<void()> body)
      : shared(static_cast<char*>(::operator new(shared_bytes, std::align_val_t(128)))),
        shared_bytes(shared_bytes), threads_(threads), body_(body) {
    if (stacks_.size() < threads * kStackBytes) stacks_.resize(threads * kStackBytes);
  }
  ~Block() { ::operator delete(shared, std::align_val_t(128)); }

  Thread& self() { return threads_[thread]; }
  void wait(Thread::State state) {
    self().state = state;
    switch_stack(&self().stack_pointer, scheduler_);
  }

  void run(int64_t block, int order) {
    current = this, index = block;
    std::memset(shared, 0xff, shared_bytes);  // NaN in every float type
    for (size_t n = 0; n < threads_.size(); ++n) {
      // Six registers and a return address, leaving the alignment that follows a call.
      void** stack = reinterpret_cast<void**>(&stacks_[0] + (n + 1) * kStackBytes) - 8;
      stack[6] = reinterpret_cast<void*>(enter);
      threads_[n] = {Thread::kReady, stack};
    }
    const int warps = threads_.size() / 32;
    for (;;) {
      for (int n = 0; n < warps; ++n) run_warp(order & 1 ? warps - 1 - n : n, order & 2);
      size_t done = 0;
      for (Thread& t : threads_) done += t.state == Thread::kDone;
      if (done == threads_.size()) return;
      require(done == 0, "some threads left while others wait at __syncthreads");
      for (Thread& t : threads_) t.state = Thread::kReady;
    }
  }

 private:
  static constexpr size_t kStackBytes = 64 << 10;

  static void enter() {
    current->body_();
    current->wait(Thread::kDone);
  }

  void run_warp(int warp, bool reversed) {
    Thread* lanes = &threads_[32 * warp];
    for (;;) {
      for (int n = 0; n < 32; ++n) {
        thread = 32 * warp + (reversed ? 31 - n : n);
        switch_stack(&scheduler_, self().stack_pointer);
      }
      void* operands[32];
      for (int n = 0; n < 32; ++n) {
        require(lanes[n].state == lanes[0].state && lanes[n].instruction == lanes[0].instruction,
                "a warp diverged at an instruction that needs all its lanes");
        operands[n] = lanes[n].operand;
      }
      if (lanes[0].state != Thread::kAtWarp) return;
      lanes[0].instruction(operands);
    }
  }

  static inline thread_local std::vector<char> stacks_;
  std::vector<Thread> threads_;
  std::function<void()> body_;
  void* scheduler_;
};

// Waits for the warp's other lanes; then Run sees and may change every lane's operand.
template <class Operand, void (*Run)(Operand* const*)>
void across_warp(Operand& operand) {
  Thread& self = Block::current->self();
  self.operand = &operand;
  self.instruction = [](void* const* lanes) { Run(reinterpret_cast<Operand* const*>(lanes)); };
  Block::current->wait(Thread::kAtWarp);
}

}  // namespace emulation
