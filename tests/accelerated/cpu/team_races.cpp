// Under ThreadSanitizer, this shows that the team orders plain reads and writes by the rules of
// C++, which hold on any CPU. An x86, or an emulator on one, would hide a missing barrier.
#define VK_TIER racing
#define VK_LANES 4
#define VK_ISA_HEADER "isa/portable.h"
#include <sched.h>

#include "core/threads.h"

extern "C" void vk_use_own_team(int64_t);

int main() {
  constexpr int kCount = 24, kJobs = 2000;
  int64_t values[2][kCount] = {}, helped = 0;
  vk_use_own_team(true);
  for (int job = 0; job < kJobs; ++job) {
    const int64_t* from = values[job % 2];
    int64_t *to = values[1 - job % 2], by_helper[kCount];
    vk::racing::parallel_for(kCount, 1 << 20, 2 + job / 500, [&](int64_t i, int thread) {
      to[i] = from[(i + 7) % kCount] + 1;
      by_helper[i] = thread > 0;
      if (i % 8 == 0) sched_yield();
    });
    for (const int64_t one : by_helper) helped += one;
  }
  for (const int64_t value : values[kJobs % 2])
    if (value != kJobs) return 1;
  return !helped;
}
