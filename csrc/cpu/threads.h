// Shares tasks out over torch's own thread pool, reached through its stable C symbol.
#pragma once

#include <cstdint>

namespace lateops {

using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t, int64_t, void*), void* context);

struct Threads {
  ParallelFor parallel_for;
  int count;

  // Calls task(thread, n, context) for each n below `tasks`, with thread < count, and rethrows
  // the first exception. A thread takes consecutive tasks, so that its prefetches are of use to
  // it and it faults in its own pages. Then it helps the others, which evens out ragged work.
  void run(int64_t tasks, void (*task)(int, int64_t, void*), void* context) const;

  template <class Task>
  void run(int64_t tasks, Task task) const {
    run(tasks, [](int thread, int64_t n, void* f) { (*static_cast<Task*>(f))(thread, n); }, &task);
  }
};

}  // namespace lateops
