// What the ops with a recurrent state share.
#pragma once

#include "core/threads.h"

namespace vk::VK_TIER {

template <class Args>
bool slots_are_valid(const Args& a) {
  const auto is_slot = [&](int64_t slot) { return slot >= -1 && slot < a.slots; };
  int64_t tokens = 0;
  for (int64_t s = 0; s < a.seqs; tokens += a.query_lens[s++])
    if (a.query_lens[s] < 0 || !is_slot(a.loads[s * a.load_stride])) return false;
  for (int64_t t = 0; t < a.tokens; ++t)
    if (!is_slot(a.saves[t])) return false;
  return tokens == a.tokens;
}

// Calls run(head, floats, slot, first token, end) for each head of each sequence that has tokens.
// `floats` are the thread's own `count` of them.
template <class Args, class Run>
int64_t for_each_head(const Args& a, int64_t heads, Scratch& scratch, int64_t count, int threads,
                      const Run& run) {
  if (!slots_are_valid(a)) return kBadIndex;
  int64_t* starts = scratch.take<int64_t>(a.seqs + 1);
  const auto floats = scratch.take_per_thread<float>(count, threads);
  if (!scratch.ok()) return kNoMemory;

  starts[0] = 0;
  for (int64_t s = 0; s < a.seqs; ++s) starts[s + 1] = starts[s] + a.query_lens[s];
  // Fetching a state costs about as much as a token.
  TaskQueue queue(threads, a.seqs, heads, [&](int64_t s) { return a.query_lens[s] + int64_t{1}; });
  queue.for_each([&](int64_t task, int thread) {
    const int64_t s = task / heads;
    if (a.query_lens[s])
      run(task % heads, floats[thread], a.loads[s * a.load_stride], starts[s], starts[s + 1]);
  });
  return kOk;
}

// Into the L2 cache. The address need not be valid.
VK_INLINE void fetch(const void* from, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(from) + bytes), 0, 2);
}

VK_INLINE f32v silu(f32v x) { return x * sigmoid(x); }

// log(1 + e) would lose a small e. It is 2 atanh(s), with s = e / (2 + e) at most a third.
VK_INLINE f32v softplus(f32v x) {
  constexpr int kTerms = 8;
  const f32v e = exp_nonpositive(-magnitude(x)), s = e / (2.0f + e);
  f32v series = {};
  VK_UNROLL
  for (int term = kTerms - 1; term >= 0; --term)
    series = fma(series, s * s, splat(2.0f / (2 * term + 1)));
  return fma(s, series, x < 0.0f ? f32v{} : x);
}

// exp(-exponent), or zero if that is negligible: subnormal products are slow.
VK_INLINE f32v decay_by(f32v exponent) {
  const f32v decay = exp_nonpositive(-exponent);
  return decay < kNegligible ? f32v{} : decay;
}

}  // namespace vk::VK_TIER
