// The softmax of one row over one segment, and the merging of segments.
#pragma once

#include "ops/attention_pages.h"

namespace vk::VK_TIER {

constexpr int kQueryRows = 6;
constexpr int64_t kScoreStride = kSegment + 4 * kLanes;  // room for the last tile to overhang

// A row's softmax over some positions, as floats: the values weighted by exp(score - peak), then
// peak, then the total of the weights.
struct Partial {
  float* sums;
  int64_t dim;  // padded

  static int64_t size(int64_t dim) { return dim + kStrip; }
  float& peak() const { return sums[dim]; }
  float& total() const { return sums[dim + 1]; }

  void clear() const {
    std::memset(sums, 0, size(dim) * sizeof(float));
    peak() = -kInfinity;
  }

  // Takes in the next segment. Merging into a cleared partial copies it exactly.
  void merge(const Partial& next) const {
    if (next.total() == 0) return;
    const float top = peak() > next.peak() ? peak() : next.peak();
    const f32v both =
        exp_nonpositive((lane_indices() == 0 ? splat(peak()) : splat(next.peak())) - top);
    const float mine = both[0], theirs = both[1];
    for (int64_t i = 0; i < dim; i += kLanes)
      store(sums + i, load(sums + i) * mine + load(next.sums + i) * theirs);
    total() = total() * mine + next.total() * theirs;
    peak() = top;
  }
};

// Records the peak of one row's scores in `span`, and the total of their weights. Calls
// take(t, weights) for each vector of them, whose lanes outside the span are zero.
template <class Take>
VK_INLINE void weigh_scores(float* scores, Span span, const Partial& partial, Take take) {
  constexpr int kAtOnce = 4, kRun = kAtOnce * kLanes;
  const int64_t begin = span.begin / kRun * kRun, end = round_up(span.end, kRun);
  for (int64_t t = begin; t < span.begin; ++t) scores[t] = -kInfinity;
  for (int64_t t = span.end; t < end; ++t) scores[t] = -kInfinity;
  f32v peaks = splat(-__FLT_MAX__), totals = {};  // finite, so that scores of -inf weigh nothing
  for (int64_t t = begin; t < end; t += 2 * kLanes)
    peaks = max(max(load(scores + t), load(scores + t + kLanes)), peaks);
  const float peak = max_lanes(peaks);
  for (int64_t t = begin; t < end; t += kRun) {
    f32v weights[kAtOnce];
    VK_UNROLL
    for (int i = 0; i < kAtOnce; ++i) weights[i] = load(scores + t + i * kLanes) - peak;
    exponentiate(weights);
    VK_UNROLL
    for (int i = 0; i < kAtOnce; ++i) take(t + i * kLanes, weights[i]), totals += weights[i];
  }
  partial.peak() = peak;
  partial.total() = sum_lanes(totals);
}

// What is stored for the positions from t on, with zeros outside `span`, where it may be NaN.
VK_INLINE f32v within(Span span, int64_t t, f32v stored) {
  if (__builtin_expect(t >= span.begin && t + kLanes <= span.end, 1)) return stored;
  const i32v at = lane_indices() + int32_t(t);
  return (f32v)((i32v)stored & (at >= int32_t(span.begin)) & (at < int32_t(span.end)));
}

}  // namespace vk::VK_TIER
