// Lets Ctrl-C stop a long call. The thread that made the call asks now and then, and the threads
// that help it learn the answer from a flag.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace lateops {

struct Interrupted {};

// A call that can be interrupted.
class Interruption {
 public:
  using Ask = bool (*)(void* context);  // whether to stop; only the calling thread runs it

  // While it lives, this thread works for `interruption`, which may be null.
  class Joined {
   public:
    explicit Joined(Interruption* interruption);
    Joined(const Joined&) = delete;
    ~Joined();

   private:
    Interruption* const outer_;
  };

  Interruption(Ask ask, void* context) : ask_(ask), context_(context) {}

  // The call that this thread works for, or null.
  static Interruption* current();
  // Throws Interrupted if that call is to stop.
  static void check();

 private:
  const Ask ask_;
  void* const context_;
  const std::thread::id caller_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point next_question_{};
  std::atomic<bool> stopped_{false};
};

// Counts one thread's work, and checks for an interruption about once a millisecond.
class Pace {
 public:
  __attribute__((always_inline)) void spend(int64_t vector_operations) {
    if ((left_ -= vector_operations) < 0) left_ = kBetweenChecks, Interruption::check();
  }

 private:
  static constexpr int64_t kBetweenChecks = 1 << 21;
  int64_t left_ = kBetweenChecks;
};

}  // namespace lateops
