// Threads for one loop at a time. The cores are shared with the gateway, so a loop never waits for
// a thread, only for tasks that were begun: whoever is running takes the rest.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels.h"

namespace sublet {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool() { stop(); }

  int threads() const { return int(ranges_.size()); }

  // Calls `task(index, thread)` for each index under `count`. The caller is thread 0.
  template <class Task> void run(Size count, const Task& task) {
    run(count, &task,
        [](const void* task, Size index, int thread) { (*static_cast<const Task*>(task))(index, thread); });
  }

  // Until the next loop over them, the helpers spend their waits on fetching their shares of these
  // bytes. That is only a hint to the cache, so the bytes need not be there any more.
  void expect(Bytes bytes);

  // Sends the helpers to sleep now, as another library's threads are about to want their cores.
  void rest() { resting_.store(true, std::memory_order_relaxed); }

 private:
  using Call = void (*)(const void*, Size, int);
  // A thread's share of the indices, begin << 32 | end. It works from the front, in the order of
  // memory, and others steal from the back.
  struct alignas(64) Range {
    std::atomic<uint64_t> bounds{0};
    std::atomic<const uint8_t*> expected{nullptr};
  };

  void run(Size count, const void* task, Call call);
  void stop();
  void clear_own_core();
  void work(int thread);
  void serve(int thread);

  std::vector<Range> ranges_;
  std::vector<std::thread> helpers_;
  int own_core_ = -1;
  const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<uint64_t> loops_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false}, resting_{false};
  alignas(64) std::atomic<Size> unfinished_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace sublet
