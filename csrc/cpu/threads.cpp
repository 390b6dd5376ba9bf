#include "threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <stdexcept>
#include <vector>

namespace lateops {

void Threads::run(int64_t tasks, void (*task)(int, int64_t, void*), void* context) const {
  if (count == 1 || tasks <= 1) {
    for (int64_t n = 0; n < tasks; ++n) task(0, n, context);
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
  auto work = [&](int thread) {
    try {
      for (int64_t other = 0; other < workers; ++other) {
        Share& share = shares[(thread + other) % workers];
        for (int64_t n; !failed && (n = share.next++) < share.end;) task(thread, n, context);
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  auto body = [](int64_t thread, int64_t, void* f) {
    (*static_cast<decltype(work)*>(f))(int(thread));
  };
  if (parallel_for(0, workers, 1, body, &work) != 0)
    throw std::runtime_error("lateops: torch's thread pool reported a failure");
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lateops
