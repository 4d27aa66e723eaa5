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

VK_INLINE f32v logistic(f32v x) {
  const f32v e = exp_nonpositive(-magnitude(x));
  return (x < 0.0f ? e : splat(1.0f)) / (1.0f + e);
}

VK_INLINE f32v silu(f32v x) { return x * logistic(x); }

}  // namespace vk::VK_TIER
