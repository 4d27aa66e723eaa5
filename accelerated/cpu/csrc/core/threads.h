// Threads, their scratch memory, and the division of work between them. No result depends on which
// thread does a task.
#pragma once

#include "core/vec.h"
#include "runtime.h"
#include "team.h"

namespace vk::VK_TIER {

// One array for each thread, on separate cache lines.
template <class T>
struct PerThread {
  T* data;
  int64_t stride;
  T* operator[](int thread) const { return data + thread * stride; }
};

// The temporary arrays of one call. Take them all before going parallel, then check ok().
class Scratch {
 public:
  template <class T>
  T* take(int64_t count) {
    void* data = used_ < kScratchSlots ? scratch_slot(used_++, count * sizeof(T)) : nullptr;
    ok_ = ok_ && data;
    return static_cast<T*>(data);
  }

  template <class T>
  PerThread<T> take_per_thread(int64_t count, int threads) {
    const int64_t stride = round_up(count, kCacheLine);
    return {take<T>(stride * threads), stride};
  }

  bool ok() const { return ok_; }

 private:
  int used_ = 0;
  bool ok_ = true;
};

// Several, so that a slow or late thread is not left long with the last one.
constexpr int64_t kTasksPerThread = 4;

// Hands out the tasks of a grid, items x parts, numbered item * parts + part. Each thread starts on
// a consecutive range of equal cost, so that it reads memory as one stream; when that is done it
// takes from the others' ranges.
class TaskQueue {
 public:
  template <class Cost>
  TaskQueue(int threads, int64_t items, int64_t parts, Cost cost_of_item)
      : threads_(items * parts > 1 ? min(threads, kMostThreads) : 1),
        reach_(rehearsing() ? 1 : threads_) {
    int64_t total = 0;
    for (int64_t i = 0; i < items; ++i) total += cost_of_item(i) * parts;
    int64_t item = 0, before_item = 0, start = 0;
    for (int t = 0; t < threads_; ++t) {
      const int64_t target = total * (t + 1) / threads_;
      while (item < items && before_item + cost_of_item(item) * parts <= target)
        before_item += cost_of_item(item++) * parts;
      const int64_t part = item < items ? (target - before_item) / cost_of_item(item) : 0;
      ranges_[t] = {start, item * parts + part};
      start = ranges_[t].end;
    }
  }

  // Calls work(thread), which is to drain the queue, on each thread that comes in time.
  template <class Work>
  void run(const Work& work) {
    run_job([](const void* own, int thread) { (*static_cast<const Work*>(own))(thread); }, &work,
            threads_);
  }

  template <class Body>
  void drain(int thread, Body body) {
    for (int offset = 0; offset < reach_; ++offset) {
      Range& range = ranges_[(thread + offset) % threads_];
      while (__atomic_load_n(&range.next, __ATOMIC_RELAXED) < range.end) {
        const int64_t task = __atomic_fetch_add(&range.next, 1, __ATOMIC_RELAXED);
        if (task < range.end) body(task);
      }
    }
  }

  // Calls body(task, thread) for every task.
  template <class Body>
  void for_each(Body body) {
    run([&](int thread) { drain(thread, [&](int64_t task) { body(task, thread); }); });
  }

 private:
  static constexpr int kMostThreads = 512;
  struct alignas(kCacheLine) Range {
    int64_t next, end;
  };
  const int threads_, reach_;
  Range ranges_[kMostThreads];
};

inline int64_t same_cost(int64_t) { return 1; }

// Runs body(i, thread) for i in 0..count, each touching about `elements` values; alone if sharing
// them costs more.
template <class Body>
void parallel_for(int64_t count, int64_t elements, int threads, Body body) {
  constexpr int64_t kWorthSharing = 16384;
  const int64_t most = count * elements < kWorthSharing ? 1 : kTasksPerThread * threads;
  const int64_t tasks = min(count, most);
  TaskQueue(threads, 1, tasks, same_cost).for_each([&](int64_t task, int thread) {
    for (int64_t i = count * task / tasks, end = count * (task + 1) / tasks; i < end; ++i)
      body(i, thread);
  });
}

}  // namespace vk::VK_TIER
