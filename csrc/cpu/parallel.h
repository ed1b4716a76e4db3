// Spreads images over threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#ifdef _OPENMP
#include <omp.h>
#else
#include <system_error>
#include <thread>
#include <vector>
#endif

namespace tdmer::cpu {

// Calls work(item, thread) for every item. Threads claim small chunks, so a slow one delays little.
// One thread stays clear of OpenMP, whose pool can hang in a forked loader worker.
template <class Work>
void parallel_for(int64_t count, int threads, Work work) {
  const int64_t chunk = std::max<int64_t>(1, count / (threads * 32));
  std::atomic<int64_t> next{0};
  const auto drain = [&](int thread) {
    for (int64_t first; (first = next.fetch_add(chunk, std::memory_order_relaxed)) < count;) {
      const int64_t end = std::min(count, first + chunk);
      for (int64_t item = first; item < end; ++item) work(item, thread);
    }
  };
  if (threads == 1) return drain(0);
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  drain(omp_get_thread_num());
#else
  std::vector<std::thread> pool;
  try {
    for (int thread = 1; thread < threads; ++thread) pool.emplace_back(drain, thread);
  } catch (const std::system_error&) {
    // The threads that did start claim all the work.
  }
  drain(0);
  for (std::thread& thread : pool) thread.join();
#endif
}

}  // namespace tdmer::cpu
