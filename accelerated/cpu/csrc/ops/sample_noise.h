// The sampler's noise in fp32. reference/sampling/noise.py defines it, and says why it is made in
// blocks.
#pragma once

#include "core/vec.h"

namespace vk::VK_TIER {

// ln((1 + s) / (1 - s)) for |s| <= 0.172, where the first term left out is below 2^-28 of it.
VK_INLINE f32v twice_atanh(f32v s) {
  const f32v square = s * s;
  f32v series = splat(2.0f / 9);
  series = fma(series, square, splat(2.0f / 7));
  series = fma(series, square, splat(2.0f / 5));
  series = fma(series, square, splat(2.0f / 3));
  return s * fma(series, square, splat(2.0f));
}

// ln x for positive, normal x: x = 2^n m, with m between sqrt(1/2) and sqrt(2).
VK_INLINE f32v log_positive(f32v x) {
  constexpr int32_t kSqrtHalfBits = 0x3F3504F3;
  constexpr float kLn2 = 0.693147181f;
  const i32v n = ((i32v)x - kSqrtHalfBits) >> 23;
  const f32v m = (f32v)((u32v)x - ((u32v)n << 23));
  return fma(__builtin_convertvector(n, f32v), splat(kLn2), twice_atanh((m - 1.0f) / (m + 1.0f)));
}

class Noise {
 public:
  explicit Noise(uint64_t key) : low_(key), high_(key >> 32) {}

  // The shortest wait in each of these blocks.
  VK_INLINE f32v shortest_wait(i32v blocks) const {
    return exponential(bits(kShortestWait, blocks)) * (1.0f / kSampleBlock);
  }

  // The token of the block that has its shortest wait.
  VK_INLINE int32_t first_token(int32_t block) const {
    return block * kSampleBlock + bits(kFirstToken, block + i32v{})[0] % kSampleBlock;
  }

  // How much longer each of the other tokens waits.
  VK_INLINE f32v extra_wait(i32v tokens) const { return exponential(bits(kExtraWait, tokens)); }

 private:
  enum Use : uint32_t { kExtraWait, kShortestWait, kFirstToken };

  static VK_INLINE u32v scramble(u32v x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
  }

  VK_INLINE u32v bits(uint32_t use, i32v numbers) const {
    return scramble(scramble(((u32v)numbers * 4 + use) ^ low_) ^ high_);
  }

  static VK_INLINE f32v uniform(u32v bits) {
    return (__builtin_convertvector(bits, f32v) + 0.5f) * 0x1p-32f;
  }

  // -ln(1 - u). Subtracting from 1 would lose a small u, and could round a large one to ln 0.
  static VK_INLINE f32v exponential(u32v bits) {
    const f32v u = uniform(bits);
    return u < 0.25f ? twice_atanh(u / (2.0f - u)) : -log_positive(uniform(~bits));
  }

  uint32_t low_, high_;
};

}  // namespace vk::VK_TIER
