// The microkernel for int8 and fp8 weights. It sums a long block of depths at a time, then scales
// that sum and adds it to the output's running fp32 sum.
#pragma once

#include "core/blocks.h"
#include "core/plain.h"
#include "core/steps.h"

namespace vk::VK_TIER {

template <class Step, bool kInteger>
struct ScaledMicro {
  static constexpr int kStepDepth = Step::kStepDepth, kBlockDepth = kLongBlock;

  // Widening codes is much of the work of a tile with few rows, so several such tiles share it.
  using Decoded = DecodedStep<Step>;
  static constexpr int64_t kDecodedDepth =
      kTileRows <= 6 && Step::kPasses > 2 ? kDecodedBytes / Decoded::kBytes * kStepDepth : 0;
  static_assert(kDecodedDepth % kBlockDepth == 0);

  // An integer block's factors are in its first chunk.
  struct alignas(kCacheLine) Chunk {
    typename Step::Staged values[kTileRows][kChunk];
    float scale[kTileRows], negated_sum[kTileRows];
  };

  template <class T>
  static void stage(Chunk* chunks, int64_t row, int64_t depth, const T* x, int64_t width) {
    if constexpr (!kInteger) {
      stage_values(chunks, row, depth, x, width);
    } else {
      for (int64_t k = 0; k < depth; k += kBlockDepth) {
        const IntegerBlock<kBlockDepth> block(x + k, width - k);
        chunks->scale[row] = block.scale;
        chunks->negated_sum[row] = Step::D::kBias ? 0 : block.negated_sum();
        for (int64_t done = 0; done < min(kBlockDepth, depth - k); done += kChunk, ++chunks)
          stage_integers<8>(chunks->values[row], block.codes + done / kLanes);
      }
    }
  }

  // Writes at most kDecodedBytes.
  static VK_OUTLINE void decode(char* to, const Piece& piece) {
    const PanelShape shape = piece.shape;
    BlockCursor w(piece);
    for (int64_t left = piece.end - piece.begin; left > 0; left -= kBlockDepth) {
      w.enter(shape, kBlockDepth);
      const char* end = w.codes + min(left, kBlockDepth) / kStepDepth * kStepBytes;
      for (; w.codes < end; w.codes += kStepBytes, to += Decoded::kBytes)
        Decoded::fill(to, w.codes);
    }
  }

  // Adds a piece's products to sums[R][kPanelWidth], for C vectors from `column` on.
  template <int R, int C, bool kDecoded = false>
  static VK_INLINE void multiply(const Chunk* x, const Piece& piece, int64_t column, float* sums,
                                 Lookahead& ahead) {
    const PanelShape shape = piece.shape;
    sums += column;
    if (!piece.begin) for_tile<R, C>([&](int r, int c) { store(sum_at(sums, r, c), f32v{}); });
    BlockCursor w(piece);
    const char* decoded = piece.decoded;
    for (int64_t left = (piece.end - piece.begin) / kChunk; left > 0;
         left -= kBlockChunks, x += kBlockChunks) {
      w.enter(shape, kBlockDepth);
      Sum tile[R][C] = {};
      const Chunk *chunk = x, *end = x + min(left, kBlockChunks);
      do {
#pragma GCC unroll 1
        for (int step = 0; step < kChunk / kStepDepth; ++step) {
          ahead.step<C>();
          const auto* values = chunk->values[0] + step * kStepDepth;
          if constexpr (Step::kPairsRows) {
            Step::D::add_two(tile, values, kChunk, [&](int i, int c) {
              return Step::decode(w.codes + i * kStepBytes, 0, column, c);
            });
            ahead.step<C>();
            ++step, w.codes += kStepBytes;
          } else if constexpr (kDecoded) {
            Decoded::step(tile, values, decoded, column);
            decoded += Decoded::kBytes;
          } else {
            Step::step(tile, values, w.codes, column);
          }
          w.codes += kStepBytes;
        }
      } while (++chunk < end);
      if constexpr (Step::kPairsRows) Step::D::unpair(tile);
      add_block(sums, tile, *x, w.header, shape, column);
    }
  }

  // Adds whole panels' products to their sums.
  template <int R, int C>
  static VK_OUTLINE void stream(const Chunk* x, const PanelShape& whole, const Streams& streams) {
    // Two lone sums would wait on each float addition, so two streams take their turns together.
    constexpr int S = !kInteger && R * C == 2 ? 2 : 1;
    const int64_t lead = streams.lead();
    for_turns<S, R, C>(
        x, whole, streams, [&](auto& tiles, const Turn& turn) __attribute__((always_inline)) {
          take_turn(tiles, turn.x, streams.panels + turn.stream, turn.codes, turn.column, lead);
        });
  }

 protected:
  using Sum = typename Step::Sum;
  static constexpr int kBlockChunks = kBlockDepth / kChunk;

  // The steps in a turn of R rows.
  template <int R>
#ifdef VK_HALF_TURNS
  static constexpr int kSteps = R == 1 ? kTurnSteps / 2 : kTurnSteps;
#else
  static constexpr int kSteps = kTurnSteps;
#endif
  template <int R>
  static constexpr int kTurnDepth = kSteps<R> * kStepDepth;

  struct Turn {
    const typename Step::Staged* x;
    int stream;
    int64_t column;
    int64_t codes, next_codes;  // offsets in a panel; the last turn is its own next
  };

  // Has take(tiles[S], turn) add each turn of S streams at once. Their sums wait in memory for the
  // next turn, or are scaled and added if the block ends.
  template <int S, int R, int C, class Take>
  static VK_INLINE void for_turns(const Chunk* x, const PanelShape& whole, const Streams& streams,
                                  Take take) {
    constexpr int kParts = kPanelVectors / C;
    constexpr int64_t kHop = kSteps<R> * kStepBytes;
    const PanelShape shape = whole;
    const char* const first = streams.panels[0];
    BlockCursor cursor({shape, first, 0, shape.depth});
    for (int64_t left = shape.depth; left > 0; left -= kBlockDepth, x += kBlockChunks) {
      cursor.enter(shape, kBlockDepth);
      const uint64_t depth = min(left, kBlockDepth);
      const int64_t last_hop = left > kBlockDepth ? kHop + cursor.gap(shape) : 0;
      Sum parked[kStreams][kParts][R][C];
      for (uint64_t k = 0; k < depth; k += kTurnDepth<R>, cursor.codes += kHop) {
        const auto* values = x[k / kChunk].values[0] + k % kChunk;
        const bool ends_block = depth <= k + kTurnDepth<R>;
        const int64_t codes = cursor.codes - first;
        const int64_t next_codes = codes + (ends_block ? last_hop : kHop);
        for (int s = 0; s < streams.count; s += S) {
#pragma GCC unroll 1
          for (int part = 0; part < kParts; ++part) {
            const int64_t column = part * C * kLanes;
            Sum tiles[S][R][C] = {};
            VK_UNROLL
            for (int i = 0; i < S; ++i)
              if (k) copy(tiles[i], parked[s + i][part]);
            take(tiles, Turn{values, s, column, codes, next_codes});
            VK_UNROLL
            for (int i = 0; i < S; ++i) {
              if (ends_block) {
                add_block(streams.sums[s + i] + column, tiles[i], *x,
                          streams.panels[s + i] + (cursor.header - first), shape, column);
              } else {
                copy(parked[s + i][part], tiles[i]);
              }
            }
          }
        }
      }
    }
  }

 private:
  // Adds the turn at `offset` in each of S panels to its tile.
  template <int S, int R, int C>
  static VK_INLINE void take_turn(Sum (&tiles)[S][R][C], const typename Step::Staged* x,
                                  const char* const* panels, int64_t offset, int64_t column,
                                  int64_t lead) {
    const char* codes[S];
    VK_UNROLL
    for (int i = 0; i < S; ++i) codes[i] = panels[i] + offset;
#pragma GCC unroll 1
    for (int step = 0; step < kSteps<R>; ++step) {
      VK_UNROLL
      for (int i = 0; i < S; ++i) {
        const char* w = codes[i] + step * kStepBytes;
        prefetch_step<C>(w + column * 4 + lead);
        Step::step(tiles[i], x + step * kStepDepth, w, column);
        if constexpr (S > 1) for_tile<R, C>([&](int r, int c) { settle(tiles[i][r][c]); });
      }
    }
  }

  template <int R, int C>
  static VK_INLINE void copy(Sum (&to)[R][C], const Sum (&from)[R][C]) {
    for_tile<R, C>([&](int r, int c) { to[r][c] = from[r][c]; });
  }

  template <int R, int C>
  static VK_INLINE void add_block(float* sums, const Sum (&tile)[R][C], const Chunk& x,
                                  const char* header, const PanelShape& shape, int64_t column) {
    if (R > 2) asm("" ::: "memory");  // or GCC keeps a second copy of the running sums
    f32v scales[C];
    load_scales(scales, header, shape.scale_dtype, column);
    for (f32v& scale : scales) scale *= Step::kGain;
    for_tile<R, C>([&](int r, int c) {
      const f32v running = load(sum_at(sums, r, c)), dot = Step::total(tile[r][c]);
      store(sum_at(sums, r, c),
            kInteger ? add_int8_block(running, dot, x.negated_sum[r], scales[c], x.scale[r])
                     : fma(dot, scales[c], running));
    });
  }
};

}  // namespace vk::VK_TIER
