// Softmax top-k routing.
#pragma once

#include "core/threads.h"

namespace vk::VK_TIER {

// NaN ranks highest, as in torch.sort, so that it reaches the weights and is not hidden.
VK_INLINE bool outranks(float a, float b) { return a > b || (a != a && b == b); }

inline void route_token(const RouteArgs& a, int64_t token) {
  const float* logits = a.logits + token * a.experts;
  int32_t* ids = a.ids + token * a.top_k;
  float* weights = a.weights + token * a.top_k;

  // An insertion sort that keeps the best top_k. Ties stay in id order.
  for (int64_t e = 0; e < a.experts; ++e) {
    int64_t rank = min(e, a.top_k);
    for (; rank > 0 && outranks(logits[e], logits[ids[rank - 1]]); --rank)
      if (rank < a.top_k) ids[rank] = ids[rank - 1];
    if (rank < a.top_k) ids[rank] = e;
  }

  const float best = logits[ids[0]];
  float total = 0;
  for (int64_t j = 0; j < a.top_k; ++j)
    total += weights[j] = exp_nonpositive(logits[ids[j]] - best);
  if (!a.renormalize) {
    f32v all = {};
    for (int64_t e = 0; e < a.experts; e += kLanes) {
      const f32v term = exp_nonpositive(load(logits + e, a.experts - e) - best);
      all += lane_indices() < static_cast<int32_t>(a.experts - e) ? term : f32v{};
    }
    total = sum_lanes(all);
  }
  for (int64_t j = 0; j < a.top_k; ++j) weights[j] /= total;
}

inline int64_t route(const RouteArgs& a, int threads) {
  parallel_for(a.tokens, a.experts * a.top_k, threads, [&](int64_t t) { route_token(a, t); });
  return kOk;
}

}  // namespace vk::VK_TIER
