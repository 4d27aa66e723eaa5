// The two loops that measure what a machine can do at best: read memory, and multiply-add.
#pragma once

#include "core/steps.h"
#include "core/threads.h"

namespace vk::VK_TIER {

// In turns, as the matrix kernels read. Less than a turn of each stream may be left over.
inline uint32_t read_streams(const char* data, int64_t bytes) {
  const int64_t length = bytes / kStreams / kTurnBytes * kTurnBytes;
  u32v seen = {};
  for (int64_t at = 0; at < length; at += kTurnBytes) {
    for (int s = 0; s < kStreams; ++s) {
      const char* w = data + s * length + at;
      for (int step = 0; step < kTurnSteps; ++step, w += kStepBytes) {
        prefetch_step<kPanelVectors>(w + kLeadBytes / kStreams);
        VK_UNROLL
        for (int c = 0; c < kPanelVectors; ++c) seen ^= load_lanes(w, c * kLanes);
      }
    }
  }
  uint32_t checksum = 0;
  for (int i = 0; i < kLanes; ++i) checksum ^= seen[i];
  return checksum;
}

// Runs sum = add(sum, x) on independent sums, and returns something that depends on them all.
template <class Sum, class Add>
VK_INLINE uint32_t multiply_adds(int64_t rounds, float seed, Add add) {
  u32v x = (u32v)splat(seed);
  Sum sums[kAccumulators];
  for (int i = 0; i < kAccumulators; ++i) sums[i] = (Sum)splat(seed + i);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 32
    for (int i = 0; i < kAccumulators; ++i) sums[i] = add(sums[i], x);
  }
  for (int i = 0; i < kAccumulators; ++i) x ^= (u32v)sums[i];
  return fold_lanes(x, [](u32v a, u32v b) { return a ^ b; })[0];
}

struct Work {
  int products_per_lane;
  uint32_t checksum;
};

// The innermost operation of an integer product. A portable tier does those in fp32.
template <class D>
Work integer_work(int64_t rounds, float seed) {
  using Sum = typename D::Sum;
#ifdef VK_BYTE_MATRICES
  return {8,
          multiply_adds<Sum>(rounds, seed, [](Sum s, u32v x) { return multiply_bytes(x, x, s); })};
#else
  const auto add = [](Sum sum, u32v x) { return D::add(x, (u32v)sum, sum); };
  return {4 / D::kOperands, multiply_adds<Sum>(rounds, seed, add)};
#endif
}

inline Work work_of([[maybe_unused]] int64_t highest, int64_t rounds, float seed) {
#if defined(VK_X86) || defined(VK_NEON)
  if (highest)
    return highest < 128 ? integer_work<Dot<15>>(rounds, seed)
                         : integer_work<Dot<255>>(rounds, seed);
#endif
#ifdef VK_BF16_DOT
  return {2, multiply_adds<f32v>(rounds, seed, [](f32v s, u32v x) { return dot_bf16(x, x, s); })};
#else
  const auto add = [](f32v sum, u32v x) { return fma(sum, (f32v)x, (f32v)x); };
  return {1, multiply_adds<f32v>(rounds, seed, add)};
#endif
}

inline int64_t ceiling(const CeilingArgs& a, int threads) {
  uint32_t checksum = 0;
  TaskQueue(threads, 1, threads, same_cost).for_each([&](int64_t t, int) {
    const int64_t part = a.bytes / threads / kCacheLine * kCacheLine;
    const uint32_t seen = read_streams(static_cast<const char*>(a.data) + t * part, part);
    const Work work = work_of(a.highest, a.rounds, 1.0f / (t + 2));
    __atomic_fetch_add(&checksum, seen + work.checksum, __ATOMIC_RELAXED);
    if (!t)
      a.result[0] = 2.0 * a.rounds * kAccumulators * kLanes * work.products_per_lane * threads;
  });
  a.result[1] = checksum;
  return kOk;
}

}  // namespace vk::VK_TIER
