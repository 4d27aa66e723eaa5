// x *= sigmoid(gate), in place.
#pragma once

#include "core/threads.h"

namespace vk::VK_TIER {

template <class T>
int64_t gate(const GateArgs& a, int threads) {
  parallel_for(a.tokens, a.width, threads, [&](int64_t token) {
    T* x = static_cast<T*>(a.x) + token * a.x_stride;
    const T* gates = static_cast<const T*>(a.gate) + token * a.gate_stride;
    for (int64_t i = 0; i < a.width; i += kLanes) {
      const int64_t left = a.width - i;
      const f32v z = load(gates + i, left), e = exp_nonpositive(-magnitude(z));
      store(x + i, load(x + i, left) * ((z < 0.0f ? e : splat(1.0f)) / (e + 1.0f)), left);
    }
  });
  return kOk;
}

}  // namespace vk::VK_TIER
