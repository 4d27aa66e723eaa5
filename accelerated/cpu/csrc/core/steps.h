// Weight decoders: how one step of a matrix product reads a panel (abi.h has the layouts).
//
// A step adds two consecutive depths to the sums of R rows by C vectors of output features. The
// operations on one sum are the same for every R and C, which is what makes results independent of
// the batch. `x` points into a staged tile, whose rows are kChunk apart.
#pragma once

#include "core/vec.h"

namespace vk::VK_TIER {

constexpr int64_t kStepDepth = 2;
constexpr int64_t kStepBytes = kStepDepth * kPanelWidth * 2;

// Widens weights to fp32 in registers and multiplies them by fp32 activations.
template <class Decoder>
struct WidenedWeights {
  using Staged = float;

  template <int R, int C>
  static VK_INLINE void step(f32v (&sums)[R][C], const float* x, const char* w, int64_t column) {
    VK_UNROLL
    for (int k = 0; k < kStepDepth; ++k) {
      f32v weights[C];
      VK_UNROLL
      for (int c = 0; c < C; ++c) weights[c] = Decoder::decode(w, k, column + c * kLanes);
      VK_UNROLL
      for (int r = 0; r < R; ++r) {
        const f32v activation = splat(x[r * kChunk + k]);
        VK_UNROLL
        for (int c = 0; c < C; ++c) sums[r][c] = fma(activation, weights[c], sums[r][c]);
      }
    }
  }
};

template <class T>
struct Weights;

template <>
struct Weights<Fp16> : WidenedWeights<Weights<Fp16>> {
  static VK_INLINE f32v decode(const char* w, int k, int64_t column) {
    return load(reinterpret_cast<const Fp16*>(w) + k * kPanelWidth + column);
  }
};

VK_INLINE u32v load_pairs(const char* w, int64_t column) { return read<u32v>(w + column * 4); }

#ifdef VK_BF16_DOT
template <>
struct Weights<Bf16> {
  using Staged = Bf16;

  template <int R, int C>
  static VK_INLINE void step(f32v (&sums)[R][C], const Bf16* x, const char* w, int64_t column) {
    u32v weights[C];
    VK_UNROLL
    for (int c = 0; c < C; ++c) weights[c] = load_pairs(w, column + c * kLanes);
    VK_UNROLL
    for (int r = 0; r < R; ++r) {
      const u32v activations = splat_bits(read<uint32_t>(x + r * kChunk));
      VK_UNROLL
      for (int c = 0; c < C; ++c) sums[r][c] = dot_bf16(weights[c], activations, sums[r][c]);
    }
  }
};
#else
template <>
struct Weights<Bf16> : WidenedWeights<Weights<Bf16>> {
  static VK_INLINE f32v decode(const char* w, int k, int64_t column) {
    const u32v pairs = load_pairs(w, column);
    return (f32v)(k == 0 ? pairs << 16 : pairs & 0xFFFF0000);
  }
};
#endif

}  // namespace vk::VK_TIER
