// Activations as tiles. An input stages a row into a run of Steps, each of which holds kStepDepth
// depths of kTileHeight rows, and names the instruction that multiplies them. A value is the sum of
// its kPlanes parts.
#pragma once

#include "amx/tiles.h"
#include "core/block_formats.h"

namespace vk::VK_TIER {

// An fp16 value as the exact sum of two bf16 ones, each in the top half of a lane. Both have the
// value's sign, and neither is zero unless the value is: otherwise their products with an infinity
// would add up to NaN.
struct Halves {
  u32v high, low;

  VK_INLINE Halves(f32v x)
      : high(x == 0.0f ? (u32v)x : ((u32v)x - 1) & 0xFFFF0000), low((u32v)(x - (f32v)high)) {}
};

// bf16, or fp16 on a CPU with AMX-FP16.
template <int64_t kDtype>
struct VerbatimInput {
  static constexpr int kStepDepth = kChunk, kPlanes = 1;

  struct Step {
    uint16_t values[kPlanes][kTileHeight][kStepDepth];
  };

  template <class T>
  static void stage(Step* steps, int64_t row, const PanelShape&, const T* x, int64_t width) {
    for (; width >= kStepDepth; width -= kStepDepth, x += kStepDepth, ++steps)
      write(steps->values[0][row], read<u32v>(x));
    if (!width) return;
    write(steps->values[0][row], u32v{});
    std::memcpy(steps->values[0][row], x, width * sizeof(T));
  }

  template <int kSums, int kA, int kB>
  static VK_INLINE void multiply() {
    if constexpr (kDtype == kFp16) {
      multiply_fp16_tiles<kSums, kA, kB>();
    } else {
      multiply_bf16_tiles<kSums, kA, kB>();
    }
  }
};

// fp16, for the bf16 instruction.
struct SplitInput : VerbatimInput<kBf16> {
  static constexpr int kPlanes = 2;

  struct Step {
    uint16_t values[kPlanes][kTileHeight][kStepDepth];
  };

  template <class T>
  static void stage(Step* steps, int64_t row, const PanelShape& shape, const T* x, int64_t width) {
    for (int64_t k = 0; k < shape.depth; k += kStepDepth, ++steps) {
      VK_UNROLL
      for (int i = 0; i < kStepDepth; i += kLanes) {
        const Halves halves(load(x + k + i, width - k - i));
        write(steps->values[0][row] + i, narrow(halves.high >> 16));
        write(steps->values[1][row] + i, narrow(halves.low >> 16));
      }
    }
  }
};

struct ByteInput {
  static constexpr int kPlanes = 1;

  template <int kSums, int kA, int kB>
  static VK_INLINE void multiply() {
    multiply_byte_tiles<kSums, kA, kB>();
  }
};

struct Int8Input : ByteInput {
  static constexpr int kStepDepth = kTileRowBytes;

  // A long block's factors are in its first step.
  struct Step {
    int8_t values[kPlanes][kTileHeight][kStepDepth];
    float scale[kTileHeight], negated_sum[kTileHeight];
  };

  template <class T>
  static void stage(Step* steps, int64_t row, const PanelShape& shape, const T* x, int64_t width) {
    for (int64_t k = 0; k < shape.depth; k += kLongBlock) {
      const IntegerBlock<kLongBlock> block(x + k, width - k);
      steps->scale[row] = block.scale;
      steps->negated_sum[row] = block.negated_sum();
      for (int64_t done = 0; done < min(kLongBlock, shape.depth - k); done += kStepDepth, ++steps) {
        VK_UNROLL
        for (int i = 0; i < kStepDepth; i += kLanes)
          store_int(steps->values[0][row] + i, block.codes[(done + i) / kLanes]);
      }
    }
  }
};

// A step is a whole block, and fills only half the width of a tile.
template <class Format>
struct BlockInput : ByteInput {
  static constexpr int kStepDepth = kChunk;

  struct Step {
    int8_t values[kPlanes][kTileHeight][kStepDepth];
    typename Format::Factors factors[kTileHeight];
  };

  template <class T>
  static void stage(Step* steps, int64_t row, const PanelShape& shape, const T* x, int64_t width) {
    for (int64_t k = 0; k < shape.depth; k += kChunk, ++steps) {
      const IntegerBlock<kChunk> block(x + k, width - k);
      stage_integers<Format::Codes::kBits>(steps->values[0][row], block.codes);
      steps->factors[row].set(block, shape);
    }
  }
};

}  // namespace vk::VK_TIER
