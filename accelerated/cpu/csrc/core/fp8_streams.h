// fp8 weights, where codes are widened fastest by way of fp16 in memory. With few rows a
// step would wait for its own stores, so each stream's codes are written out a turn early.
#pragma once

#include "core/scaled.h"

namespace vk::VK_TIER {

struct Fp8Micro : ScaledMicro<Fp8Step, false> {
  // Adds whole panels' products to their sums.
  template <int R, int C>
  static VK_OUTLINE void stream(const Chunk* x, const PanelShape& shape, const Streams& streams) {
    static_assert(C == kPanelVectors);
    const int64_t lead = streams.lead();
    Halves<R> halves[kStreams];
    for (int s = 0; s < streams.count; ++s)
      for (int k = 0; k < kTurnDepth<R>; k += 2)
        widen_pair(halves[s], streams.panels[s] + shape.header_bytes, k);
    for_turns<1, R, C>(
        x, shape, streams, [&](auto& tiles, const Turn& turn) __attribute__((always_inline)) {
          multiply_and_refill(*tiles, opaque(turn.x), *opaque(halves + turn.stream),
                              opaque(streams.panels[turn.stream] + turn.next_codes), lead);
        });
  }

 private:
  // A turn of a panel of fp16.
  template <int R>
  using Halves = i16w[kTurnDepth<R>][kPanelVectors / 2];

  // Depths k and k + 1.
  static VK_INLINE void widen_pair(i16w (*to)[kPanelVectors / 2], const char* codes, int k) {
    i16w pair[2][kPanelVectors / 2];
    for_tile<2, kPanelVectors / 2>(
        [&](int i, int c) { pair[i][c] = Fp8Step::as_fp16(codes, k + i, c * 2 * kLanes); });
    for_tile<2, kPanelVectors / 2>([&](int i, int c) { to[k + i][c] = pair[i][c]; });
  }

  // Multiplies by `halves`, and replaces them with the turn at `next`.
  template <int R, int C>
  static VK_INLINE void multiply_and_refill(f32v (&tile)[R][C], const float* x, Halves<R>& halves,
                                            const char* next, int64_t lead) {
    const char* const ahead = opaque(next + lead);
    VK_UNROLL
    for (int k = 0; k < kTurnDepth<R>; ++k) {
      f32v weights[C];
      load_fp16(weights, halves[k]);
      outer_product(tile, x + k, kChunk, weights);
      for_tile<R, C>([&](int r, int c) { settle(tile[r][c]); });
      if (k % 2 == 0) continue;
      __builtin_prefetch(ahead + k / 2 * kCacheLine, 0, 3);
      widen_pair(halves, next, k - 1);
    }
  }
};

}  // namespace vk::VK_TIER
