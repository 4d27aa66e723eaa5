// The formats whose integers are summed in blocks of kChunk: how codes become quads (dots.h), and
// how a block's exact sums are scaled. Every kernel of these formats uses both, so all that have
// fused multiply-adds give the same bits.
#pragma once

#include "core/blocks.h"
#include "core/dots.h"

namespace vk::VK_TIER {

constexpr int kQuads = kChunk / 4;

// With kTabled, a table gives each code's value, which is at most kMost.
template <int kWidth, bool kTabled = false, int kMost = (1 << kWidth) - 1>
struct BlockCodes {
  static constexpr int kBits = kWidth, kHighest = kMost;
  static constexpr bool kTable = kTabled;

  // Quad i of kLanes output features, whose codes start at `w`.
  static VK_INLINE u32v quad(const char* w, int i, u32v table) {
    if (kBits == 8) return load_lanes(w + i * kStepBytes, 0);
    const u32v low = load_lanes(w + i / 2 * kStepBytes, 0) >> i % 2 * 4 & 0x0F0F0F0F;
    if (kTable) return look_up_bytes(table, low);
    if (kBits == 4) return low;
    constexpr int kExtra = kBits % 4;
    const int shift = i * kExtra % 8;
    const u32v word = load_lanes(w + (4 + i * kExtra / 8) * kStepBytes, 0);
    const u32v high = shift <= 4 ? word << (4 - shift) : word >> (shift - 4);
    return low | (high & ((1 << kExtra) - 1) * 0x10101010);
  }

  static VK_INLINE u32v table(const PanelShape& shape) {
    return kTable ? read<u32v>(shape.table) : u32v{};
  }
};

// What makes unsigned values into weights of both signs.
enum Offset { kFixedZero, kZeroPoints, kMinimums };

// A block has kPartCount parts, each with its own subscale.
template <class BlockCodes, Offset kOffset, int kPartCount = 1>
struct BlockFormat {
  using Codes = BlockCodes;
  static constexpr int kParts = kPartCount;
  static constexpr int kBias = Dot<Codes::kHighest>::kBias;
  static_assert(kParts == 1 || kOffset == kFixedZero);
  static_assert(!kBias || kOffset != kMinimums);

  // Of a block of activations.
  struct Factors {
    float scale;
    union {
      uint32_t starts[kParts];  // with a fixed zero, which is taken off before the sum begins
      float sum;                // negated for zero points, and scaled for minimums
    };

    VK_INLINE void set(const IntegerBlock<kChunk>& block, const PanelShape& shape) {
      scale = block.scale;
      if (kOffset == kZeroPoints) sum = block.negated_sum();
      if (kOffset == kMinimums) sum = block.negated_sum() * -block.scale;
      if (kOffset == kFixedZero)
        for (int i = 0; i < kParts; ++i)
          starts[i] = block.negated_sum<kParts>(i) * (shape.zero - kBias);
    }

    VK_INLINE u32v start(int part) const {
      return kOffset == kFixedZero ? broadcast<u32v>(starts + part) : u32v{};
    }
  };

  // Of a block of kLanes output features.
  struct Scaling {
    f32v scales[kParts], offsets;

    // Of C vectors from `column` on. `block` is where its subheader starts.
    template <int C>
    static VK_INLINE void load(Scaling (&own)[C], const char* header, const char* block,
                               const PanelShape& shape, int64_t column) {
      const auto bytes = [&](const char* run, int c) __attribute__((always_inline)) {
        return (i32v)load_bytes(reinterpret_cast<const uint8_t*>(run) + column + c * kLanes);
      };
      f32v scales[C], offsets[C] = {};
      load_scales(scales, header, shape.scale_dtype, column);
      if (kOffset == kMinimums)
        load_scales(offsets, header + shape.header_bytes / 2, shape.scale_dtype, column);
      for_tile<C, kParts>([&](int c, int i) {
        if (kOffset == kZeroPoints)
          offsets[c] = to_float(bytes(header + shape.header_bytes - kPanelWidth, c));
        own[c].scales[i] = Codes::kTable ? scales[c] * shape.unit : scales[c];
        own[c].offsets = offsets[c];
      });
      if (kParts == 1 && (kOffset == kZeroPoints || !shape.subheader_bytes)) return;
      for_tile<C, kParts>([&](int c, int i) {
        own[c].scales[i] *= to_float(bytes(block + i * kPanelWidth, c) - 128);
        if (kOffset == kMinimums) own[c].offsets *= to_float(bytes(block + kPanelWidth, c) - 128);
      });
    }

    static VK_INLINE Scaling at(const char* header, const char* block, const PanelShape& shape,
                                int64_t column) {
      Scaling own[1];
      load(own, header, block, shape, column);
      return *own;
    }

    // Adds the parts' sums, which began at `x.start`, to an output's running sum.
    VK_INLINE f32v add(f32v running, const f32v (&dots)[kParts], const Factors& x) const {
      if constexpr (kParts == 2)
        return fma(fma(dots[1], scales[1], dots[0] * scales[0]), splat(x.scale), running);
      const f32v zeros = offsets - float{kBias};
      const f32v dot = kOffset == kZeroPoints ? fma(zeros, splat(x.sum), dots[0]) : dots[0];
      if (kOffset == kMinimums) running = fma(offsets, splat(x.sum), running);
      return fma(dot, scales[0] * x.scale, running);
    }

    // The weight that an unsigned value stands for, in one lane.
    VK_INLINE float weight(float value, int part, int lane, const PanelShape& shape) const {
      if (kOffset == kMinimums) return value * scales[part][lane] + offsets[lane];
      return (value - (kOffset == kZeroPoints ? offsets[lane] : shape.zero)) * scales[part][lane];
    }
  };
};

// Returns body(format). Only the combinations that some file has are compiled.
template <class Body>
auto with_block_format(const WeightArgs& a, Body body) {
  // Small values make no difference to a Dot that takes any.
  constexpr int kSmall = Dot<31>::kRun || Dot<255>::kBias ? 31 : 255;
  if (a.table)
    return a.highest <= kSmall ? body(BlockFormat<BlockCodes<4, true, kSmall>, kFixedZero>{})
                               : body(BlockFormat<BlockCodes<4, true, 255>, kFixedZero>{});
  if (a.bits == 8)
    return a.zero_points ? body(BlockFormat<BlockCodes<8>, kZeroPoints>{})
                         : body(BlockFormat<BlockCodes<8>, kFixedZero>{});
  if (a.bits == 6) return body(BlockFormat<BlockCodes<6>, kFixedZero, 2>{});
  if (a.bits == 5)
    return a.minimums ? body(BlockFormat<BlockCodes<5>, kMinimums>{})
                      : body(BlockFormat<BlockCodes<5>, kFixedZero>{});
  return a.minimums      ? body(BlockFormat<BlockCodes<4>, kMinimums>{})
         : a.zero_points ? body(BlockFormat<BlockCodes<4>, kZeroPoints>{})
                         : body(BlockFormat<BlockCodes<4>, kFixedZero>{});
}

}  // namespace vk::VK_TIER
