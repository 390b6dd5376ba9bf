#include "threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <stdexcept>
#include <thread>
#include <vector>

#include "interruption.h"

namespace lateops {

namespace {

// Reading the clock takes as long as the shortest tasks do. Long ones keep their own Pace.
constexpr int kTasksBetweenChecks = 16;

void check_after(int64_t task) {
  if ((task + 1) % kTasksBetweenChecks == 0) Interruption::check();
}

// The pool's own wait for the last task could not be interrupted.
void wait_for_helpers(const std::atomic<int>& working) {
  using namespace std::chrono;
  const auto patience = steady_clock::now() + 5ms;
  while (working) {
    Interruption::check();
    if (steady_clock::now() > patience) std::this_thread::sleep_for(100us);
  }
}

}  // namespace

void Threads::run(int64_t tasks, void (*task)(int, int64_t, void*), void* context) const {
  if (count == 1 || tasks <= 1 || !parallel_for) {
    for (int64_t n = 0; n < tasks; ++n) task(0, n, context), check_after(n);
    return;
  }
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  const int64_t workers = std::min<int64_t>(count, tasks);
  std::vector<Share> shares(workers);
  for (int64_t n = 0; n < workers; ++n)
    shares[n].next = tasks * n / workers, shares[n].end = tasks * (n + 1) / workers;
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  std::atomic<int> helpers{0};
  Interruption* const interruption = Interruption::current();
  const std::thread::id caller = std::this_thread::get_id();
  auto work = [&](int thread) {
    const Interruption::Joined joined(interruption);
    const bool is_caller = std::this_thread::get_id() == caller;
    helpers += !is_caller;
    try {
      int64_t done = 0;
      for (int64_t other = 0; other < workers; ++other) {
        Share& share = shares[(thread + other) % workers];
        for (int64_t n; !failed && (n = share.next++) < share.end;)
          task(thread, n, context), check_after(done++);
      }
      if (is_caller && interruption) wait_for_helpers(helpers);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
    helpers -= !is_caller;
  };
  auto body = [](int64_t thread, int64_t, void* f) {
    (*static_cast<decltype(work)*>(f))(int(thread));
  };
  if (parallel_for(0, workers, 1, body, &work) != 0)
    throw std::runtime_error("lateops: torch's thread pool reported a failure");
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lateops
