// The matrix microkernel, and the layout of the activations it reads.
#pragma once

#include "core/weights.h"
#include "runtime.h"

namespace vk::VK_TIER {

constexpr int kTileRows = kAccumulators / 2;
constexpr int kPanelVectors = kPanelWidth / kLanes;

// Activations are staged as [tile][depth / kChunk][kTileRows][kChunk], so that the microkernel
// reads one stream at constant offsets.
constexpr int64_t staged_offset(int64_t row, int64_t k, int64_t depth) {
  return (row / kTileRows * depth + k / kChunk * kChunk) * kTileRows + row % kTileRows * kChunk +
         k % kChunk;
}

// Stages one row, padded with zeros to `depth`.
template <class Staged, class T>
void stage_row(Staged* tiles, int64_t row, int64_t depth, const T* x, int64_t width) {
  Staged* to = tiles + staged_offset(row, 0, depth);
  for (int64_t k = 0; k < depth; k += kChunk, to += kTileRows * kChunk) {
    VK_UNROLL
    for (int i = 0; i < kChunk; i += kLanes) store(to + i, load(x + k + i, width - k - i));
  }
}

// Weights that will be needed next, fetched a little at each step so that memory stays busy while
// the arithmetic runs. `pace` is the bytes to move on for each cache line that a step consumes.
struct Lookahead {
  const char* at;
  int64_t pace;
};

// Adds `depth` more products to sums[R][kPanelWidth], for C vectors from `column` on.
template <class W, int R, int C>
VK_INLINE void multiply_columns(const typename W::Staged* x, const char* w, int64_t depth,
                                int64_t column, float* sums, bool resume, Lookahead& ahead) {
  constexpr int kLines = ceil_div(kStepBytes * C / kPanelVectors, kCacheLine);
  f32v tile[R][C];
  VK_UNROLL
  for (int r = 0; r < R; ++r) {
    VK_UNROLL
    for (int c = 0; c < C; ++c)
      tile[r][c] = resume ? load(sums + r * kPanelWidth + column + c * kLanes) : f32v{};
  }
  const char* next = ahead.at;
  const int64_t pace = ahead.pace;
  for (int64_t done = 0; done < depth; done += kChunk, x += kTileRows * kChunk) {
#pragma GCC unroll 1
    for (int k = 0; k < kChunk; k += kStepDepth, w += kStepBytes) {
      VK_UNROLL
      for (int line = 0; line < kLines; ++line, next += pace) __builtin_prefetch(next, 0, 3);
      W::step(tile, x + k, w, column);
    }
  }
  ahead.at = next;
  VK_UNROLL
  for (int r = 0; r < R; ++r) {
    VK_UNROLL
    for (int c = 0; c < C; ++c) store(sums + r * kPanelWidth + column + c * kLanes, tile[r][c]);
  }
}

// One tile of R rows times one panel. Few rows take more columns at once, to hide FMA latency.
template <class W, int R>
VK_OUTLINE void multiply_tile(const typename W::Staged* x, const char* w, int64_t depth,
                              float* sums, bool resume, Lookahead& ahead) {
  constexpr int C = R <= 2 ? min(4, kPanelVectors) : 2;
#pragma GCC unroll 1
  for (int64_t column = 0; column < kPanelWidth; column += C * kLanes)
    multiply_columns<W, R, C>(x, w, depth, column, sums, resume, ahead);
}

}  // namespace vk::VK_TIER
