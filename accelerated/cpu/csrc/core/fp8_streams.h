// fp8 weights on AVX2, where codes are widened fastest by way of fp16 in memory. With few rows a
// step would wait for its own stores, so each stream's codes are written out a turn early.
#pragma once

#include "core/scaled.h"

namespace vk::VK_TIER {

struct Fp8Micro : ScaledMicro<Fp8Step, false> {
  // Adds whole panels' products to their sums.
  template <int R, int C>
  static VK_OUTLINE void stream(const Chunk* x, const PanelShape& whole, const Streams& streams) {
    static_assert(C == kPanelVectors);
    const PanelShape shape = whole;
    const char* const first = streams.panels[0];
    const int64_t lead = streams.lead();
    BlockCursor next({shape, first, 0, shape.depth});
    next.enter(shape, kBlockDepth);
    Halves halves[kStreams];
    for (int s = 0; s < streams.count; ++s)
      for (int k = 0; k < kTurnDepth; k += 2)
        widen_pair(halves[s], streams.panels[s] + (next.codes - first), k);
    f32v parked[kStreams][R][C];
    for (uint64_t k = 0, depth = shape.depth; k < depth; k += kTurnDepth) {
      const bool more = k + kTurnDepth < depth, ends_block = (k + kTurnDepth) % kBlockDepth == 0;
      const int64_t header = next.header - first;
      if (more) next.codes += kTurnBytes;  // or the last turn is widened again, and not used
      if (more && ends_block) next.enter(shape, kBlockDepth);
      const float* values = x[k / kChunk].values[0] + k % kChunk;
      for (int s = 0; s < streams.count; ++s) {
        f32v tile[R][C] = {};
        if (k % kBlockDepth) copy(tile, parked[s]);
        multiply_and_refill(tile, opaque(values), *opaque(halves + s),
                            opaque(streams.panels[s] + (next.codes - first)), lead);
        if (more && !ends_block) {
          copy(parked[s], tile);
        } else {
          add_block(streams.sums[s], tile, *x, streams.panels[s] + header, shape, 0);
        }
      }
    }
  }

 private:
  // A turn of a panel of fp16.
  using Halves = i16w[kTurnDepth][kPanelVectors / 2];

  // Depths k and k + 1.
  static VK_INLINE void widen_pair(Halves& to, const char* codes, int k) {
    i16w pair[2][kPanelVectors / 2];
    for_tile<2, kPanelVectors / 2>(
        [&](int i, int c) { pair[i][c] = Fp8Step::as_fp16(codes, k + i, c * 2 * kLanes); });
    for_tile<2, kPanelVectors / 2>([&](int i, int c) { to[k + i][c] = pair[i][c]; });
  }

  // Multiplies by `halves`, and replaces them with the turn at `next`.
  template <int R, int C>
  static VK_INLINE void multiply_and_refill(f32v (&tile)[R][C], const float* x, Halves& halves,
                                            const char* next, int64_t lead) {
    const char* const ahead = opaque(next + lead);
    VK_UNROLL
    for (int k = 0; k < kTurnDepth; ++k) {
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
