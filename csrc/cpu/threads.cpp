#include "threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <stdexcept>

namespace lateops {

void Threads::run(int64_t tasks, void (*task)(int, int64_t, void*), void* context) const {
  if (count == 1 || tasks <= 1) {
    for (int64_t n = 0; n < tasks; ++n) task(0, n, context);
    return;
  }
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  auto work = [&](int thread) {
    try {
      for (int64_t n; !failed && (n = next++) < tasks;) task(thread, n, context);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  auto body = [](int64_t thread, int64_t, void* f) {
    (*static_cast<decltype(work)*>(f))(int(thread));
  };
  if (parallel_for(0, std::min<int64_t>(count, tasks), 1, body, &work) != 0)
    throw std::runtime_error("lateops: torch's thread pool reported a failure");
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lateops
