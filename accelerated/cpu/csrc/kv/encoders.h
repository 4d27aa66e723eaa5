// How one vector is quantized for the KV cache. reference/formats/kv_codecs.py defines the results.
#pragma once

#include "kv/codecs.h"

namespace vk::VK_TIER {

// One thread's state. Each array has `dim` elements, rounded up to whole vectors.
struct Encoding {
  const CacheArgs& cache;
  int64_t dim;
  float scale;
  float* x;  // the input, padded with zeros
  float* spare;
  uint32_t* codes;
  Bf16* parameters;

  VK_INLINE i32v inside(int64_t first) const { return lane_indices() < int32_t(dim - first); }

  float set_parameter(int index, float value) const {
    store(parameters + index, splat(value), 1);
    return load(parameters + index, 1)[0];
  }
};

template <class Fp8>
void encode_fp8(const Encoding& e) {
  constexpr int kDropped = 23 - Fp8::kMantissa;
  constexpr uint32_t kRebias = (127 - Fp8::kBias) << 23, kNan = 0x7F;
  constexpr float kLeastNormal = 2.0f / (1 << Fp8::kBias);
  // Floats this large are one fp8 subnormal apart, so adding it rounds for us.
  constexpr float kRounder = kLeastNormal * (1 << kDropped);
  for (int64_t d = 0; d < e.dim; d += kLanes) {
    const f32v x = load(e.x + d) / e.scale;
    f32v magnitude = (f32v)((u32v)x & 0x7FFFFFFF);
    magnitude = magnitude < Fp8::kLargest ? magnitude : splat(Fp8::kLargest);
    const u32v bits = (u32v)magnitude;
    const u32v normal = bits - kRebias + ((1 << (kDropped - 1)) - 1) + (bits >> kDropped & 1);
    const u32v subnormal = (u32v)(magnitude + kRounder) - (u32v)splat(kRounder);
    const u32v code = magnitude < kLeastNormal ? subnormal : normal >> kDropped;
    write(e.codes + d, (x != x ? splat_bits(kNan) : code) | ((u32v)x >> 24 & 0x80));
  }
}

inline void encode(E4M3, const Encoding& e) { encode_fp8<E4M3>(e); }
inline void encode(E5M2, const Encoding& e) { encode_fp8<E5M2>(e); }

template <int kBits>
void encode(Uniform<kBits>, const Encoding& e) {
  constexpr float kTop = (1 << kBits) - 1;
  const bool finite = peak_of(e.x, e.dim) < kInfinity;
  f32v highs = splat(-kInfinity), negated_lows = highs;
  for (int64_t d = 0; d < e.dim; d += kLanes) {
    const f32v x = finite ? load(e.x + d) : f32v{};
    highs = e.inside(d) ? max(x, highs) : highs;
    negated_lows = e.inside(d) ? max(-x, negated_lows) : negated_lows;
  }
  // Halved, because the difference of two finite values can overflow.
  const float half_low = e.set_parameter(1, -max_lanes(negated_lows)) / 2;
  const float half_range = max_lanes(highs) / 2 - half_low;
  const float exact_step = half_range > 0 ? half_range / (kTop / 2) : 0;
  const float step = e.set_parameter(0, finite ? exact_step : __builtin_nanf(""));
  for (int64_t d = 0; d < e.dim; d += kLanes) {
    f32v code = step > 0 ? (load(e.x + d) / 2 - half_low) / step * 2 + 0.5f : f32v{};
    code = max(code < kTop ? code : splat(kTop), f32v{});
    write(e.codes + d, __builtin_convertvector(code, i32v));
  }
}

template <int kBits>
void encode_rotated(const Encoding& e) {
  constexpr float kLargestBf16 = 0x1.FEp127f;
  const float* levels = e.cache.centroids;
  const float peak = peak_of(e.x, e.dim);  // dividing by it keeps the squares in range
  f32v squares = {}, coded_squares = {};
  for (int64_t d = 0; d < e.dim; d += kLanes) {
    const f32v x = peak > 0 ? load(e.x + d) / peak : f32v{};
    store(e.x + d, x);
    squares = fma(x, x, squares);
  }
  const float rms = __builtin_sqrtf(sum_lanes(squares) / e.dim);
  rotate(e.spare, e.x, e.cache.rotation, e.dim);
  for (int64_t d = 0; d < e.dim; d += kLanes) {
    const f32v unit = peak > 0 ? load(e.spare + d) / rms : f32v{};
    i32v code = {};
    VK_UNROLL
    for (int i = 1; i < 1 << kBits; ++i) code -= unit >= (levels[i - 1] + levels[i]) / 2;
    write(e.codes + d, code);
    const f32v level = e.inside(d) ? look_up<kBits>(levels, (u32v)code) : f32v{};
    coded_squares = fma(level, level, coded_squares);
  }
  const float factor = peak * (rms / __builtin_sqrtf(sum_lanes(coded_squares) / e.dim));
  e.set_parameter(0, factor > kLargestBf16 ? kLargestBf16 : factor);
}

inline void encode(Rotated3, const Encoding& e) { encode_rotated<3>(e); }
inline void encode(Rotated4, const Encoding& e) { encode_rotated<4>(e); }

// Packs codes little-endian.
template <int kBits>
void pack_codes(uint8_t* to, const uint32_t* codes, int64_t count) {
  uint32_t pending = 0;
  int bits = 0;
  for (int64_t i = 0; i < count; ++i) {
    pending |= codes[i] << bits;
    if ((bits += kBits) < 8) continue;
    *to++ = pending;
    pending >>= 8;
    bits -= 8;
  }
  if (bits) *to = pending;
}

}  // namespace vk::VK_TIER
