// The two loops that measure what a machine can do at best: read memory, and multiply-add.
#pragma once

#include "core/threads.h"

namespace vk::VK_TIER {

inline uint32_t read_stream(const char* data, int64_t bytes) {
  constexpr int64_t kAhead = 4096;
  u32v seen = {};
  for (int64_t line = 0; line + kCacheLine <= bytes; line += kCacheLine) {
    __builtin_prefetch(data + line + kAhead);
    VK_UNROLL
    for (int64_t i = 0; i < kCacheLine; i += kLanes * 4) seen ^= read<u32v>(data + line + i);
  }
  uint32_t checksum = 0;
  for (int i = 0; i < kLanes; ++i) checksum ^= seen[i];
  return checksum;
}

#ifdef VK_BF16_DOT
constexpr int kFlopsPerLane = 4;
VK_INLINE f32v multiply_add(f32v x, f32v sum) { return dot_bf16((u32v)x, (u32v)x, sum); }
#else
constexpr int kFlopsPerLane = 2;
VK_INLINE f32v multiply_add(f32v x, f32v sum) { return fma(sum, x, x); }
#endif

inline float multiply_adds(int64_t rounds, float seed) {
  f32v sums[kAccumulators];
  for (int i = 0; i < kAccumulators; ++i) sums[i] = splat(seed + i);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 32
    for (int i = 0; i < kAccumulators; ++i) sums[i] = multiply_add(splat(seed), sums[i]);
  }
  f32v total = {};
  for (int i = 0; i < kAccumulators; ++i) total += sums[i];
  return sum_lanes(total);
}

inline int64_t ceiling(const CeilingArgs& a, int threads) {
  double flops = 0, checksum = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : flops, checksum)
  for (int t = 0; t < threads; ++t) {
    const int64_t part = a.bytes / threads / kCacheLine * kCacheLine;
    checksum += read_stream(static_cast<const char*>(a.data) + t * part, part);
    checksum += multiply_adds(a.rounds, 1.0f / (t + 2));
    flops += 1.0 * a.rounds * kAccumulators * kLanes * kFlopsPerLane;
  }
  a.result[0] = flops;
  a.result[1] = checksum;
  return kOk;
}

}  // namespace vk::VK_TIER
