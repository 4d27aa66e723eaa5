// The ops that change each element on its own, in place.
#pragma once

#include "core/threads.h"

namespace vk::VK_TIER {

template <class T>
int64_t gate(const GateArgs& a, int threads) {
  constexpr float kGeluSlope = 1.59576912f, kGeluCubic = 0.044715f;
  parallel_for(a.tokens, a.width, threads, [&](int64_t token, int) {
    T* x = static_cast<T*>(a.x) + token * a.x_stride;
    const T* gates = static_cast<const T*>(a.gate) + token * a.gate_stride;
    for (int64_t i = 0; i < a.width; i += kLanes) {
      const int64_t left = a.width - i;
      const f32v g = load(gates + i, left);
      const f32v factor =
          a.gelu ? g * sigmoid(g * kGeluSlope * (g * kGeluCubic * g + 1.0f)) : sigmoid(g);
      store(x + i, load(x + i, left) * factor, left);
    }
  });
  return kOk;
}

template <class T, class Total>
int64_t add(const AddArgs& a, int threads) {
  const f32v scale = splat(a.scale), gain = splat(a.gain);
  parallel_for(a.tokens, a.width, threads, [&](int64_t token, int) {
    const T* x = static_cast<const T*>(a.x) + token * a.x_stride;
    Total* total = static_cast<Total*>(a.total) + token * a.total_stride;
    for (int64_t i = 0; i < a.width; i += kLanes) {
      const int64_t left = a.width - i;
      const f32v sum = fma(load(x + i, left), scale, load(total + i, left)) * gain;
      store(total + i, sum, left);
      if (a.out) store(static_cast<T*>(a.out) + token * a.out_stride + i, sum, left);
    }
  });
  return kOk;
}

// A row of logits is long enough for threads to share.
inline int64_t softcap(const SoftcapArgs& a, int threads) {
  constexpr int64_t kSpan = 4096;
  const int64_t spans = ceil_div(a.width, kSpan);
  const float cap = a.cap, slope = -2 / a.cap;
  parallel_for(a.rows * spans, kSpan, threads, [&](int64_t task, int) {
    const int64_t first = task % spans * kSpan, count = min(kSpan, a.width - first);
    float* x = a.x + task / spans * a.x_stride + first;
    for (int64_t i = 0; i < count; i += kLanes) {
      const f32v z = load(x + i, count - i), e = exp_nonpositive(magnitude(z) * slope);
      const f32v size = (1.0f - e) / (1.0f + e) * cap;
      store(x + i, z < 0.0f ? -size : size, count - i);
    }
  });
  return kOk;
}

inline int64_t reweight(const ReweightArgs& a, int threads) {
  for (int64_t i = 0; i < a.choices; ++i)
    if (a.ids[i] < -1 || a.ids[i] >= a.experts) return kBadIndex;
  parallel_for(a.choices, 1, threads, [&](int64_t i, int) {
    if (a.ids[i] >= 0) a.weights[i] *= a.gains[a.ids[i]];
  });
  return kOk;
}

}  // namespace vk::VK_TIER
