// The microkernel for unquantized weights. Every output is one running fp32 sum over the depth in
// ascending order. Blocking only parks that sum in memory, so it changes no bit.
#pragma once

#include "core/tile.h"

namespace vk::VK_TIER {

// Stages one row as it is, padded with zeros to `depth`.
template <class Chunk, class T>
void stage_values(Chunk* chunks, int64_t row, int64_t depth, const T* x, int64_t width) {
  for (int64_t k = 0; k < depth; k += kChunk, ++chunks) {
    VK_UNROLL
    for (int i = 0; i < kChunk; i += kLanes)
      store(chunks->values[row] + i, load(x + k + i, width - k - i));
  }
}

template <class Step>
struct PlainMicro {
  static constexpr int kStepDepth = Step::kStepDepth;
  static constexpr int64_t kDecodedDepth = 0;

  struct Chunk {
    typename Step::Staged values[kTileRows][kChunk];
  };

  template <class T>
  static void stage(Chunk* chunks, int64_t row, int64_t depth, const T* x, int64_t width) {
    stage_values(chunks, row, depth, x, width);
  }

  // Adds a piece's products to sums[R][kPanelWidth], for C vectors from `column` on.
  template <int R, int C>
  static VK_INLINE void multiply(const Chunk* x, const Piece& piece, int64_t column, float* sums,
                                 Lookahead& ahead) {
    const auto at = [&](int r, int c) { return sum_at(sums + column, r, c); };
    const char* w = piece.panel + piece.begin / kStepDepth * kStepBytes;
    f32v tile[R][C] = {};
    if (piece.begin) for_tile<R, C>([&](int r, int c) { tile[r][c] = load(at(r, c)); });
    // No piece is empty. Allowing for one can have GCC 12 spill sums on AVX2, which is slow.
    const Chunk* end = x + (piece.end - piece.begin) / kChunk;
    do {
#pragma GCC unroll 1
      for (int k = 0; k < kChunk; k += kStepDepth, w += kStepBytes) {
        ahead.step<C>();
        Step::step(tile, x->values[0] + k, w, column);
      }
    } while (++x < end);
    for_tile<R, C>([&](int r, int c) { store(at(r, c), tile[r][c]); });
  }

  // Adds whole panels' products to their sums.
  template <int R, int C>
  static VK_OUTLINE void stream(const Chunk* x, const PanelShape& shape, const Streams& streams) {
    const int64_t lead = streams.lead();
    for (uint64_t k = 0, depth = shape.depth; k < depth; k += kTurnSteps * kStepDepth) {
      const auto* values = x[k / kChunk].values[0] + k % kChunk;
      for (int s = 0; s < streams.count; ++s) {
#pragma GCC unroll 1
        for (int64_t column = 0; column < kPanelWidth; column += C * kLanes) {
          const char* w = streams.panels[s] + k / kStepDepth * kStepBytes;
          float* const sums = streams.sums[s] + column;
          f32v tile[R][C];
          for_tile<R, C>([&](int r, int c) { tile[r][c] = load(sum_at(sums, r, c)); });
#pragma GCC unroll 1
          for (int step = 0; step < kTurnSteps; ++step, w += kStepBytes) {
            prefetch_step<C>(w + column * 4 + lead);
            Step::step(tile, values + step * kStepDepth, w, column);
          }
          for_tile<R, C>([&](int r, int c) { store(sum_at(sums, r, c), tile[r][c]); });
        }
      }
    }
  }
};

}  // namespace vk::VK_TIER
