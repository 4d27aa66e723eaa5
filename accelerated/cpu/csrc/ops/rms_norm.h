// RMSNorm, optionally of an fp32 residual stream that first takes in scale * x.
#pragma once

#include "core/threads.h"

namespace vk::VK_TIER {

template <class In, class T>
void normalize(const In* x, const float* weight, T* out, int64_t width, float eps) {
  f32v squares = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    const f32v v = load(x + i, width - i);
    squares = fma(v, v, squares);
  }
  const float factor = 1.0f / __builtin_sqrtf(sum_lanes(squares) / width + eps);
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t left = width - i;
    store(out + i, load(x + i, left) * factor * load(weight + i, left), left);
  }
}

template <class T>
int64_t rms_norm(const RmsNormArgs& a, int threads) {
  const f32v scale = splat(a.scale);
  parallel_for(a.tokens * a.groups, a.width, threads, [&](int64_t row, int) {
    const int64_t token = row / a.groups, offset = row % a.groups * a.width;
    const T* x = static_cast<const T*>(a.x) + token * a.x_stride + offset;
    T* out = static_cast<T*>(a.out) + token * a.out_stride + offset;
    if (!a.residual) return normalize(x, a.weight, out, a.width, a.eps);
    float* residual = a.residual + row * a.width;
    for (int64_t i = 0; i < a.width; i += kLanes) {
      const int64_t left = a.width - i;
      store(residual + i, fma(load(x + i, left), scale, load(residual + i, left)), left);
    }
    normalize(residual, a.weight, out, a.width, a.eps);
  });
  return kOk;
}

}  // namespace vk::VK_TIER
