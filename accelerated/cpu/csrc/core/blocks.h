// Blocks of quantized weights and activations: where their scales lie, and how they are applied.
#pragma once

#include "core/tile.h"

namespace vk::VK_TIER {

// The depths that int8 and fp8 sum before they scale, unless they are block formats.
constexpr int kLongBlock = 128;

// The scales of C vectors of output features, from a group's header.
template <int C>
VK_INLINE void load_scales(f32v (&scales)[C], const char* header, int64_t dtype, int64_t column) {
  const auto each = [&](auto vector) __attribute__((always_inline)) {
    VK_UNROLL
    for (int c = 0; c < C; ++c) scales[c] = vector(column + c * kLanes);
  };
  if (dtype == kFp16) {
    each([&](int64_t at) { return load(reinterpret_cast<const Fp16*>(header) + at); });
  } else if (dtype == kBf16) {
    each([&](int64_t at) { return load(reinterpret_cast<const Bf16*>(header) + at); });
  } else if (dtype == kFp32) {
    each([&](int64_t at) { return load(reinterpret_cast<const float*>(header) + at); });
  } else {
    each([&](int64_t at) {
      return (f32v)(load_bytes(reinterpret_cast<const uint8_t*>(header) + at) << 23);
    });
  }
}

VK_INLINE f32v load_scales(const char* header, int64_t dtype, int64_t column) {
  f32v scales[1];
  load_scales(scales, header, dtype, column);
  return *scales;
}

// Adds a long block's exact sum of int8 codes, each plus 128, times integer activations to an
// output's running sum. `negated_sum` is of those activations, or 0 if a Dot took the 128 off.
// Every int8 kernel ends a block with this, so all that have fused multiply-adds give the same
// bits.
VK_INLINE f32v add_int8_block(f32v running, f32v dot, float negated_sum, f32v weight_scales,
                              float activation_scale) {
  const f32v exact = fma(splat(128), splat(negated_sum), dot);
  return fma(exact, weight_scales * activation_scale, running);
}

// A block of a row of activations, as integers from -127 to 127 and their scale.
// reference/formats/weight_formats.py defines the rounding.
template <int kDepth>
struct IntegerBlock {
  i32v codes[kDepth / kLanes];
  float scale;

  template <class T>
  VK_INLINE IntegerBlock(const T* x, int64_t width) {
    f32v values[kDepth / kLanes];
    i32v largest = {};  // as integers, magnitudes order as they do as floats, with NaN on top
    for (int v = 0; v < kDepth / kLanes; ++v) {
      values[v] = load(x + v * kLanes, width - v * kLanes);
      largest = max((i32v)values[v] & 0x7FFFFFFF, largest);
    }
    const float top = ((f32v)fold_lanes(largest, [](i32v a, i32v b) { return max(a, b); }))[0];
    const bool usable = top >= kNegligible && top < kInfinity;
    const float inverse = usable ? 127 / top : 0;
    scale = usable ? top / 127 : top - top;
    for (int v = 0; v < kDepth / kLanes; ++v) codes[v] = nearest_int(values[v] * inverse);
  }

  // Of one of kParts equal parts. It may wrap, as a NaN's code is arbitrary.
  template <int kParts = 1>
  VK_INLINE int32_t negated_sum(int part = 0) const {
    constexpr int kVectors = kDepth / kLanes / kParts;
    u32v sum = {};
    for (int v = 0; v < kVectors; ++v) sum -= (u32v)codes[part * kVectors + v];
    return fold_lanes(sum, [](u32v a, u32v b) { return a + b; })[0];
  }
};

// Walks a panel's blocks from a multiple of the block depth on.
struct BlockCursor {
  const char *header, *codes;
  int64_t left;  // the depths that `header` is still good for

  VK_INLINE BlockCursor(const Piece& piece) {
    const uint32_t into_group = static_cast<uint32_t>(piece.begin) % piece.shape.group;
    header = piece.panel + piece.shape.offset(piece.begin - into_group);
    codes = header + piece.shape.header_bytes + into_group * piece.shape.depth_bytes;
    left = piece.shape.group - into_group;
  }

  // The bytes between this block's codes and the next one's.
  VK_INLINE int64_t gap(const PanelShape& shape) const { return left ? 0 : shape.header_bytes; }

  // Call before each block, and move `codes` over it.
  VK_INLINE void enter(const PanelShape& shape, int64_t block_depth) {
    if (!left) {
      header = codes;
      codes += shape.header_bytes;
      left = shape.group;
    }
    left -= block_depth;
  }
};

}  // namespace vk::VK_TIER
