#include "pool.h"

#include <pthread.h>
#include <sched.h>

#include <chrono>

namespace sublet {
namespace {

// Longer than the gap between two kernels of a pass, shorter than the gap between two passes.
constexpr auto kSpin = std::chrono::microseconds(60);
constexpr Size kFetchedLines = 8;  // at each turn of a wait: about what memory gives meanwhile
constexpr Size kMostExpectedBytes = 384 << 10;  // what a core's own cache can spare

template <class Condition> bool spin_until(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int round = 0; round < 32; round++) {
      if (condition()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

Pool::Pool(int threads) : ranges_(threads) {
  try {
    for (int thread = 1; thread < threads; thread++) helpers_.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();  // a container may limit threads, and those already started must not outlive the pool
    throw;
  }
}

void Pool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    loops_++;
  }
  wake_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void Pool::run(Size count, const void* task, Call call) {
  if (count == 0) return;
  if (count == 1) return call(task, 0, 0);
  task_ = task, call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < threads(); thread++) {
    const uint64_t begin = count * thread / threads(), end = count * (thread + 1) / threads();
    ranges_[thread].bounds.store(begin << 32 | end, std::memory_order_release);
  }
  resting_.store(false, std::memory_order_relaxed);
  loops_++;
  clear_own_core();
  if (sleepers_ > 0) {
    { const std::lock_guard lock(mutex_); }  // a sleeper is now either waiting or will see the loop
    wake_.notify_all();
  }
  work(0);
  while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) std::this_thread::yield();
}

void Pool::expect(Bytes bytes) {
  for (int thread = 1; thread < threads(); thread++)
    ranges_[thread].expected.store(bytes.begin + (bytes.end - bytes.begin) * thread / threads(), std::memory_order_relaxed);
}

// Linux likes to wake a thread on its waker's core, where it can sit for many passes.
void Pool::clear_own_core() {
#if defined(__linux__)
  const int core = sched_getcpu();
  if (core == own_core_ || core < 0) return;
  own_core_ = core;
  cpu_set_t others;
  if (sched_getaffinity(0, sizeof others, &others) != 0 || CPU_COUNT(&others) < 2) return;
  CPU_CLR(core, &others);
  for (std::thread& helper : helpers_) pthread_setaffinity_np(helper.native_handle(), sizeof others, &others);
#endif
}

void Pool::work(int thread) {
  Size done = 0;
  for (int turn = 0; turn < threads(); turn++) {
    std::atomic<uint64_t>& range = ranges_[(thread + turn) % threads()].bounds;
    for (uint64_t bounds = range.load(); bounds >> 32 < uint32_t(bounds);) {
      const uint64_t rest = turn == 0 ? bounds + (1ull << 32) : bounds - 1;
      if (!range.compare_exchange_weak(bounds, rest)) continue;
      // A claimed index keeps its loop open, so only now are task_ and call_ safe to read.
      call_(task_, turn == 0 ? bounds >> 32 : uint32_t(rest), thread);
      done++;
      bounds = range.load();
    }
  }
  if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::serve(int thread) {
  const uint8_t* expected = nullptr;
  Size fetched_bytes = kMostExpectedBytes;
  const auto fetch = [&] {
    if (const uint8_t* now = ranges_[thread].expected.load(std::memory_order_relaxed); now != expected)
      expected = now, fetched_bytes = 0;
    if (!expected || fetched_bytes >= kMostExpectedBytes) return;
    for (Size line = 0; line < kFetchedLines; line++, fetched_bytes += kLineBytes)
      __builtin_prefetch(expected + fetched_bytes, 0, 2);
  };
  for (uint64_t seen = 0; !stopping_;) {
    const auto has_news = [&] { return loops_ != seen; };
    spin_until([&] { return fetch(), has_news() || resting_.load(std::memory_order_relaxed); });
    if (!has_news()) {
      std::unique_lock lock(mutex_);
      sleepers_++;
      wake_.wait(lock, has_news);
      sleepers_--;
    }
    seen = loops_;
    work(thread);
  }
}

}  // namespace sublet
