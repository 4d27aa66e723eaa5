// out = (x W^T + bias) * scale, with one matrix or with one for each head.
#pragma once

#include "core/products.h"

namespace vk::VK_TIER {

// Rows are counted through all the tokens of one head, and then of the next.
template <class Out>
void finish_linear(const LinearArgs& a, const RowBlock& block, int64_t panel, const float* sums) {
  const int64_t first = panel * kPanelWidth, width = min(kPanelWidth, a.out_features - first);
  const int64_t token = block.first - block.matrix * a.tokens;
  const float scale = a.scale;
  Out* out = static_cast<Out*>(a.out) + block.matrix * a.out_features + first;
  for (int64_t r = 0; r < block.rows; ++r) {
    for (int64_t c = 0; c < width; c += kLanes) {
      f32v y = load(sums + r * kPanelWidth + c);
      if (a.bias) y += load(a.bias + first + c);
      store(out + (token + r) * a.out_stride + c, y * scale, width - c);
    }
  }
}

inline int64_t linear(const LinearArgs& a, int threads) {
  const Product* product = product_for(*a.matrices, a.dtype);
  if (!product) return kBadIndex;
  Scratch scratch;
  Matmul matmul(*a.matrices, *product, a.dtype, a.heads * a.tokens, a.heads, scratch, threads);
  if (!scratch.ok()) return kNoMemory;

  const auto finish = a.out_dtype == kFp32   ? finish_linear<float>
                      : a.out_dtype == kBf16 ? finish_linear<Bf16>
                                             : finish_linear<Fp16>;
  const auto input = [&](int64_t row) {
    const int64_t head = row < a.tokens ? 0 : row / a.tokens, token = row - head * a.tokens;
    return static_cast<const uint16_t*>(a.x) + token * a.x_stride + head * a.matrices->in_features;
  };
  for (int64_t head = 0; head < a.heads; ++head) matmul.add(head, head * a.tokens, a.tokens);
  matmul.run(input, [&](const RowBlock& block, int64_t p, const float* sums) {
    finish(a, block, p, sums);
  });
  return kOk;
}

}  // namespace vk::VK_TIER
