// Converts weights to a quantized format. It repeats reference/ops/quantize.py operation for
// operation, with no fused multiply-add, so every tier gives the reference's bits. A lane tries one
// scale.
#pragma once

#include "core/threads.h"

namespace vk::VK_TIER {

VK_INLINE f32v clamp(f32v y, float lowest, float highest) {
  return min(max(y, splat(lowest)), splat(highest));
}

template <int kWidth>
struct IntegerCode {
  static constexpr int kBits = kWidth, kGroup = kBits == 8 ? 128 : 32, kHalf = 1 << (kBits - 1),
                       kHighest = kHalf - 1;
  static constexpr bool kSignedScale = kBits == 4, kPowerOfTwo = false;

  static VK_INLINE f32v miss(f32v y) {
    return y - (clamp(y, -kHalf, kHighest) + kRounder - kRounder);
  }
  static VK_INLINE i32v encode(f32v y) {
    return nearest_int(clamp(y, -kHalf, kHighest)) + (kBits == 4 ? kHalf : 0);
  }
};

template <int kWidth, int kMantissa, int kLeastExponent, int kLargest>
struct FloatCode {
  static constexpr int kBits = kWidth, kGroup = kBits == 8 ? 128 : 32, kHighest = kLargest;
  static constexpr bool kSignedScale = false, kPowerOfTwo = kBits == 4;
  static constexpr int kLeast = (127 + kLeastExponent) << 23;

  static VK_INLINE i32v binade(f32v size) { return max((i32v)size & 0x7F800000, i32v{} + kLeast); }

  // Adding this to a size rounds it to the code's values, and counts them in the low bits.
  static VK_INLINE f32v rounder(f32v size) {
    return (f32v)(binade(size) + ((23 - kMantissa) << 23));
  }

  static VK_INLINE f32v miss(f32v y) {
    const f32v size = min(magnitude(y), splat(kHighest));
    return magnitude(y) - (size + rounder(size) - rounder(size));
  }

  static VK_INLINE i32v encode(f32v y) {
    const f32v size = min(magnitude(y), splat(kHighest));
    const i32v steps = (i32v)(size + rounder(size)) - (i32v)rounder(size);
    const i32v code = ((binade(size) - kLeast) >> (23 - kMantissa)) + steps;
    return code | ((y < 0.0f) & (code != 0) & 1 << (kBits - 1));
  }
};

// The best of the candidate scales for a group. `extreme` is its weight of largest magnitude.
template <class Code>
VK_INLINE float choose_scale(const QuantizeArgs& a, const float* group, float extreme) {
  float scales[kMostCandidates] = {}, errors[kMostCandidates];
  for (int64_t first = 0; first < a.candidate_count; first += kLanes) {
    const f32v tried = load(a.candidates + first) * extreme;
    store(scales + first,
          Code::kPowerOfTwo ? (f32v)((u32v)tried & 0x7F800000) : round_to<Bf16>(tried));
  }
  if (a.candidate_count == 1) return scales[0];
  const float plain_inverse = 1 / scales[0];
  alignas(kCacheLine) float importance[Code::kGroup];
  for (int i = 0; i < Code::kGroup; i += kLanes) {
    const f32v y = load(group + i) * plain_inverse;
    store(importance + i, y * y + Code::kHighest * Code::kHighest / 4.0f);
  }
  for (int64_t first = 0; first < a.candidate_count; first += kLanes) {
    const f32v inverses = 1.0f / load(scales + first);
    const f32v relative = load(scales + first) * plain_inverse;
    f32v error = {};
    for (int i = 0; i < Code::kGroup; ++i) {
      const f32v miss = Code::miss(inverses * group[i]);
      error += miss * miss * importance[i];
    }
    store(errors + first, error * (relative * relative));
  }
  int64_t best = 0;
  float least = errors[0];
  for (int64_t i = 1; i < a.candidate_count; ++i) {
    best += (errors[i] < least) * (i - best);  // a branch would be mispredicted
    least = errors[i] < least ? errors[i] : least;
  }
  return scales[best];
}

template <class Code, class T>
void quantize_row(const QuantizeArgs& a, int64_t row) {
  constexpr int kGroup = Code::kGroup, kPerByte = 8 / Code::kBits;
  const int64_t groups = ceil_div(a.in_features, kGroup), bytes = ceil_div(a.in_features, kPerByte);
  const T* weights = static_cast<const T*>(a.weight) + row * a.weight_stride;
  for (int64_t g = 0; g < groups; ++g, weights += kGroup) {
    const int64_t width = min(kGroup, a.in_features - g * kGroup);
    alignas(kCacheLine) float group[kGroup];
    f32v highs = splat(-kInfinity), lows = highs;
    for (int i = 0; i < kGroup; i += kLanes) {
      const f32v values = load(weights + i, width - i);
      store(group + i, values);
      highs = max(values, highs);
      lows = max(-values, lows);
    }
    const auto larger = [](f32v x, f32v y) { return max(x, y); };
    const float high = fold_lanes(highs, larger)[0], low = fold_lanes(lows, larger)[0];
    const float largest = high >= low ? high : low;
    const float extreme = Code::kSignedScale ? __builtin_copysignf(largest, high - low) : largest;
    const float scale = largest < kNegligible ? 0 : choose_scale<Code>(a, group, extreme);
    const float inverse = largest < kNegligible ? 0 : 1 / scale;

    int8_t codes[kGroup];
    for (int i = 0; i < kGroup; i += kLanes)
      store_int(codes + i, Code::encode(load(group + i) * inverse));
    uint8_t* to = a.codes + row * bytes + g * kGroup / kPerByte;
    if (kPerByte == 1) {
      std::memcpy(to, codes, width);
    } else {
      if (width % 2) codes[width] = 0;
      for (int64_t i = 0; 2 * i < width; ++i) to[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    }
    const uint32_t bits = read<uint32_t>(&scale);
    if (Code::kPowerOfTwo) {
      static_cast<uint8_t*>(a.scales)[row * groups + g] = bits >> 23;
    } else {
      static_cast<uint16_t*>(a.scales)[row * groups + g] = bits >> 16;
    }
  }
}

template <class Code>
int64_t quantize_to(const QuantizeArgs& a, int threads) {
  const auto convert = a.dtype == kBf16   ? quantize_row<Code, Bf16>
                       : a.dtype == kFp16 ? quantize_row<Code, Fp16>
                                          : quantize_row<Code, float>;
  parallel_for(a.rows, a.in_features, threads, [&](int64_t row, int) { convert(a, row); });
  return kOk;
}

inline int64_t quantize(const QuantizeArgs& a, int threads) {
  if (a.code == kInt8) return quantize_to<IntegerCode<8>>(a, threads);
  if (a.code == kInt4) return quantize_to<IntegerCode<4>>(a, threads);
  if (a.code == kE4M3) return quantize_to<FloatCode<8, 3, -6, 448>>(a, threads);
  return quantize_to<FloatCode<4, 1, 0, 6>>(a, threads);
}

}  // namespace vk::VK_TIER
