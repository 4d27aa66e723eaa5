// Top-k routing: by softmax over all experts, or among the best groups of experts.
#pragma once

#include "core/threads.h"

namespace vk::VK_TIER {

// NaN ranks highest, as in torch.sort, so that it reaches the weights and is not hidden.
VK_INLINE bool outranks(float a, float b) { return a > b || (a != a && b == b); }

// A step of an insertion sort that keeps the best `kept` ids, after `seen` others were offered.
// Ties stay in the order of offer.
VK_INLINE void offer(int64_t id, int64_t seen, const float* keys, int32_t* best, int64_t kept) {
  int64_t rank = min(seen, kept);
  for (; rank > 0 && outranks(keys[id], keys[best[rank - 1]]); --rank)
    if (rank < kept) best[rank] = best[rank - 1];
  if (rank < kept) best[rank] = id;
}

VK_INLINE void rank_best(const float* keys, int64_t count, int32_t* best, int64_t kept) {
  for (int64_t i = 0; i < count; ++i) offer(i, i, keys, best, kept);
}

VK_INLINE float softmax_total(const float* logits, int64_t count, float best) {
  f32v all = {};
  for (int64_t e = 0; e < count; e += kLanes) {
    const f32v term = exp_nonpositive(load(logits + e, count - e) - best);
    all += lane_indices() < static_cast<int32_t>(count - e) ? term : f32v{};
  }
  return sum_lanes(all);
}

inline void route_token(const RouteArgs& a, int64_t token) {
  const float* logits = a.logits + token * a.experts;
  int32_t* ids = a.ids + token * a.top_k;
  float* weights = a.weights + token * a.top_k;

  rank_best(logits, a.experts, ids, a.top_k);
  const float best = logits[ids[0]];
  float total = 0;
  for (int64_t j = 0; j < a.top_k; ++j)
    total += weights[j] = exp_nonpositive(logits[ids[j]] - best);
  if (!a.renormalize) total = softmax_total(logits, a.experts, best);
  for (int64_t j = 0; j < a.top_k; ++j) weights[j] /= total;
}

inline void score_experts(const RouteArgs& a, const float* logits, float* scores) {
  if (a.sigmoid) {
    for (int64_t e = 0; e < a.experts; e += kLanes)
      store(scores + e, sigmoid(load(logits + e, a.experts - e)), a.experts - e);
    return;
  }
  int32_t first = 0;
  rank_best(logits, a.experts, &first, 1);
  const float best = logits[first], total = softmax_total(logits, a.experts, best);
  for (int64_t e = 0; e < a.experts; e += kLanes)
    store(scores + e, exp_nonpositive(load(logits + e, a.experts - e) - best) / total,
          a.experts - e);
}

// `scores` has room for 2 * experts + groups values, and `groups` for top_groups.
inline void route_in_groups(const RouteArgs& a, int64_t token, float* scores, int32_t* groups) {
  const int64_t size = a.experts / a.groups;
  float *keys = scores + a.experts, *group_keys = keys + a.experts;
  int32_t* ids = a.ids + token * a.top_k;
  float* weights = a.weights + token * a.top_k;

  score_experts(a, a.logits + token * a.experts, scores);
  for (int64_t e = 0; e < a.experts; ++e) keys[e] = a.bias ? scores[e] + a.bias[e] : scores[e];
  const int64_t summed = a.bias && size > 1 ? 2 : 1;
  for (int64_t g = 0; g < a.groups; ++g) {
    const float* members = keys + g * size;
    int32_t best[2] = {};
    rank_best(members, size, best, summed);
    group_keys[g] = summed == 2 ? members[best[0]] + members[best[1]] : members[best[0]];
  }
  rank_best(group_keys, a.groups, groups, a.top_groups);

  // In the order of the ids, for ties. The last group that was kept says which the others are.
  const int64_t last = groups[a.top_groups - 1];
  for (int64_t g = 0, seen = 0; g < a.groups; ++g) {
    const bool kept = g <= last ? !outranks(group_keys[last], group_keys[g])
                                : outranks(group_keys[g], group_keys[last]);
    if (kept)
      for (int64_t e = g * size; e < (g + 1) * size; ++e) offer(e, seen++, keys, ids, a.top_k);
  }

  float total = 0;
  for (int64_t j = 0; j < a.top_k; ++j) total += scores[ids[j]];
  total = a.renormalize ? total + static_cast<float>(a.least_total) : 1;
  for (int64_t j = 0; j < a.top_k; ++j)
    weights[j] = scores[ids[j]] / total * static_cast<float>(a.scale);
}

inline int64_t route(const RouteArgs& a, int threads) {
  const int64_t work = a.experts * a.top_k;
  if (!a.groups) {
    parallel_for(a.tokens, work, threads, [&](int64_t t, int) { route_token(a, t); });
    return kOk;
  }
  Scratch scratch;
  const auto scores = scratch.take_per_thread<float>(2 * a.experts + a.groups, threads);
  const auto groups = scratch.take_per_thread<int32_t>(a.top_groups, threads);
  if (!scratch.ok()) return kNoMemory;
  parallel_for(a.tokens, work, threads, [&](int64_t t, int thread) {
    route_in_groups(a, t, scores[thread], groups[thread]);
  });
  return kOk;
}

}  // namespace vk::VK_TIER
