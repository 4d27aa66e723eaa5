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

template <class Product>
int64_t linear(const LinearArgs& a, int threads) {
  const Matrices weights(a, a.panels, a.panel_bytes, a.out_features, a.in_features);
  Scratch scratch;
  Matmul<Product> matmul(weights, a.dtype, scratch, threads);
  RowBlock* blocks = scratch.take<RowBlock>(ceil_div(a.tokens, Product::kBlockRows));
  if (!scratch.ok()) return kNoMemory;

  const auto finish = a.out_dtype == kFp32   ? finish_linear<float>
                      : a.out_dtype == kBf16 ? finish_linear<Bf16>
                                             : finish_linear<Fp16>;
  matmul.plan(blocks, cut_rows<Product>(blocks, 0, 0, a.tokens));
  parallel(threads, [&](int thread) {
    matmul.run(
        thread, [&](int64_t row) { return static_cast<const uint16_t*>(a.x) + row * a.x_stride; },
        [&](const RowBlock& block, int64_t p, const float* sums) { finish(a, block, p, sums); });
  });
  return kOk;
}

}  // namespace vk::VK_TIER
