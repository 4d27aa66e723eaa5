// Rotary embedding in place: element i of a head turns with element i + head_dim / 2.
#pragma once

#include "core/threads.h"

namespace vk::VK_TIER {

template <class T>
int64_t rope(const RopeArgs& a, int threads) {
  for (int64_t t = 0; t < a.tokens; ++t)
    if (a.positions[t] < 0 || a.positions[t] >= a.table_rows) return kBadIndex;
  const int64_t half = a.head_dim / 2;
  parallel_for(a.tokens, a.heads * a.head_dim, threads, [&](int64_t token, int) {
    const float* angles = a.table + a.positions[token] * a.head_dim;
    T* head = static_cast<T*>(a.x) + token * a.x_stride;
    for (int64_t h = 0; h < a.heads; ++h, head += a.head_dim) {
      for (int64_t i = 0; i < half; i += kLanes) {
        const int64_t left = half - i;
        const f32v cos = load(angles + i, left), sin = load(angles + half + i, left);
        const f32v low = load(head + i, left), high = load(head + half + i, left);
        const auto finish = [&](int64_t at, f32v y) {
          if (a.affine) {
            const float* shift = a.affine + h * a.head_dim + at;
            y = (y - load(shift, left)) * load(shift + a.heads * a.head_dim, left);
          }
          store(head + at, y, left);
        };
        finish(i, low * cos - high * sin);
        finish(half + i, high * cos + low * sin);
      }
    }
  });
  return kOk;
}

}  // namespace vk::VK_TIER
