// out = (x W^T + bias) * scale
#pragma once

#include "core/matmul.h"

namespace vk::VK_TIER {

template <class Out>
void finish_linear(const LinearArgs& a, const RowBlock& block, int64_t panel, const float* sums) {
  const int64_t first = panel * kPanelWidth, width = min(kPanelWidth, a.out_features - first);
  const float scale = a.scale;
  for (int64_t r = 0; r < block.rows; ++r) {
    Out* out = static_cast<Out*>(a.out) + (block.first + r) * a.out_stride + first;
    for (int64_t c = 0; c < width; c += kLanes) {
      f32v y = load(sums + r * kPanelWidth + c);
      if (a.bias) y += load(a.bias + first + c);
      store(out + c, y * scale, width - c);
    }
  }
}

template <class T>
int64_t linear(const LinearArgs& a, int threads) {
  using Staged = typename Weights<T>::Staged;
  const Matrices weights(a.panels, a.out_features, a.in_features);
  Scratch scratch;
  Matmul<Weights<T>> matmul(weights, scratch, threads);
  RowBlock* blocks = scratch.take<RowBlock>(ceil_div(a.tokens, kBlockRows));
  // Each thread stages its own copy of a block: that needs no barrier, and lands in its own L2.
  const auto staged = scratch.take_per_thread<Staged>(kBlockRows * weights.depth, threads);
  if (!scratch.ok()) return kNoMemory;

  matmul.plan(blocks, cut_rows(blocks, 0, 0, a.tokens));
  parallel(threads, [&](int thread) {
    const auto stage = [&](const RowBlock& block) {
      for (int64_t r = 0; r < block.rows; ++r)
        stage_row(staged[thread], r, weights.depth,
                  static_cast<const T*>(a.x) + (block.first + r) * a.x_stride, a.in_features);
      return staged[thread];
    };
    matmul.run(thread, stage, [&](const RowBlock& block, int64_t panel, const float* sums) {
      (a.out_dtype == kFp32 ? finish_linear<float> : finish_linear<T>)(a, block, panel, sums);
    });
  });
  return kOk;
}

}  // namespace vk::VK_TIER
