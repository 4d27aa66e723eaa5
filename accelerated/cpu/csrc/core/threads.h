// Threads, their scratch memory, and the division of work between them. No result depends on which
// thread does a task.
#pragma once

#include <omp.h>

#include "core/vec.h"
#include "runtime.h"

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

template <class Body>
void parallel(int threads, Body body) {
#pragma omp parallel num_threads(threads)
  body(omp_get_thread_num());
}

inline void barrier() {
#pragma omp barrier
}

// Inside parallel(): shares 0..count evenly, with no barrier at the end.
template <class Body>
void share(int64_t count, Body body) {
#pragma omp for schedule(static) nowait
  for (int64_t i = 0; i < count; ++i) body(i);
}

// Runs body(0..count), each touching about `elements` values; alone if waking threads costs more.
template <class Body>
void parallel_for(int64_t count, int64_t elements, int threads, Body body) {
  constexpr int64_t kWorthWaking = 16384;
  if (count > 1 && count * elements >= kWorthWaking) {
    parallel(threads, [&](int) { share(count, body); });
  } else {
    for (int64_t i = 0; i < count; ++i) body(i);
  }
}

// Hands out the tasks of a grid, items x parts, numbered item * parts + part. Each thread starts on
// a consecutive range of equal cost, so that it reads memory as one stream; when that is done it
// takes from the others' ranges.
class TaskQueue {
 public:
  TaskQueue(Scratch& scratch, int threads)
      : ranges_(scratch.take<Range>(threads)), threads_(threads) {}

  template <class Cost>
  void fill(int64_t items, int64_t parts, Cost cost_of_item) {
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

  template <class Body>
  void drain(int thread, Body body) {
    for (int offset = 0; offset < threads_; ++offset) {
      Range& range = ranges_[(thread + offset) % threads_];
      while (__atomic_load_n(&range.next, __ATOMIC_RELAXED) < range.end) {
        const int64_t task = __atomic_fetch_add(&range.next, 1, __ATOMIC_RELAXED);
        if (task < range.end) body(task);
      }
    }
  }

 private:
  struct alignas(kCacheLine) Range {
    int64_t next, end;
  };
  Range* ranges_;
  int threads_;
};

}  // namespace vk::VK_TIER
