// How a product that may be bound by memory reads its weights. A core reads several streams faster
// than one, so it takes panels side by side, a short turn of each.
#pragma once

#include "core/vec.h"
#include "runtime.h"

namespace vk::VK_TIER {

// A step of a microkernel reads one 32-bit lane for each output feature.
constexpr int64_t kStepBytes = kPanelWidth * 4;

constexpr int kStreams = 4, kTurnSteps = 4;
constexpr int64_t kTurnBytes = kTurnSteps * kStepBytes;

// How far the streams prefetch ahead, all together. Twice this is slower on Zen 3.
constexpr int kLeadBytes = 3 * kTurnBytes;

struct Streams {
  const char* panels[kStreams];  // those past `count` repeat the last
  float* sums[kStreams];
  int count;

  int64_t lead() const { return kLeadBytes / count; }
};

// Or GCC computes every offset from `p` ahead of a loop, and keeps them on the stack.
template <class T>
VK_INLINE T* opaque(T* p) {
  asm volatile("" : "+r"(p)::"memory");
  return p;
}

// Prefetches what a step over C vectors reads.
template <int C>
VK_INLINE void prefetch_step(const char* at) {
  VK_UNROLL
  for (int byte = 0; byte < C * kLanes * 4; byte += kCacheLine) __builtin_prefetch(at + byte, 0, 3);
}

}  // namespace vk::VK_TIER
