// The microkernel for quantized weights. It sums one block of depths at a time, 128 of 8-bit codes
// or 32 of 4-bit ones, then scales that sum and adds it to the output's running fp32 sum.
#pragma once

#include "core/plain.h"
#include "core/steps.h"

namespace vk::VK_TIER {

constexpr int block_depth(int bits) { return bits == 8 ? 128 : 32; }

// The scales of kLanes output features, from a group's header.
VK_INLINE f32v load_scales(const char* header, int64_t dtype, int64_t column) {
  if (dtype == kBf16) return load(reinterpret_cast<const Bf16*>(header) + column);
  if (dtype == kFp16) return load(reinterpret_cast<const Fp16*>(header) + column);
  if (dtype == kFp32) return load(reinterpret_cast<const float*>(header) + column);
  return (f32v)(load_bytes(reinterpret_cast<const uint8_t*>(header) + column) << 23);
}

// The codes that stand for zero.
template <int kBits>
VK_INLINE f32v load_zero_points(const char* header, const PanelShape& shape, int64_t column) {
  if (kBits == 8 || !shape.zero_points) return splat(1 << (kBits - 1));
  const char* zeros = header + shape.header_bytes - kPanelWidth;
  return to_float((i32v)load_bytes(reinterpret_cast<const uint8_t*>(zeros) + column));
}

// Adds a block's exact sum of unsigned codes times integer activations to an output's running sum.
// `negated_sum` is of the block's activations. Every integer kernel ends a block with this, so all
// that have fused multiply-adds give the same bits.
VK_INLINE f32v add_integer_block(f32v running, f32v dot, f32v zero_points, float negated_sum,
                                 f32v weight_scales, float activation_scale) {
  const f32v exact = fma(zero_points, splat(negated_sum), dot);
  return fma(exact, weight_scales * activation_scale, running);
}

// One block of a row of activations, as integers from -127 to 127 and their scale.
// reference/weight_formats.py defines the rounding.
template <int kDepth>
struct IntegerBlock {
  i32v codes[kDepth / kLanes];
  float scale, negated_sum;

  template <class T>
  VK_INLINE IntegerBlock(const T* x, int64_t width) {
    f32v values[kDepth / kLanes];
    i32v largest = {};  // as integers, magnitudes order as they do as floats, with NaN on top
    for (int v = 0; v < kDepth / kLanes; ++v) {
      values[v] = load(x + v * kLanes, width - v * kLanes);
      largest = max((i32v)values[v] & 0x7FFFFFFF, largest);
    }
    const i32v bits = fold_lanes(largest, [](i32v a, i32v b) { return max(a, b); });
    const float top = ((f32v)bits)[0];
    const bool usable = top >= kNegligible && top < kInfinity;
    const float inverse = usable ? 127 / top : 0;
    scale = usable ? top / 127 : top - top;
    u32v sum = {};  // may wrap, as a NaN's code is arbitrary
    for (int v = 0; v < kDepth / kLanes; ++v)
      sum += (u32v)(codes[v] = nearest_int(values[v] * inverse));
    negated_sum = static_cast<int32_t>(fold_lanes(-sum, [](u32v a, u32v b) { return a + b; })[0]);
  }
};

// Puts each run of kRun elements in a chunk's row in the order of a step with kByFields.
template <int kRun, class T>
VK_INLINE void put_by_fields(T* row) {
  typedef uint8_t Bytes __attribute__((vector_size(16)));
  constexpr int kFields = 4 / sizeof(T);
  Bytes order = {};
  VK_UNROLL
  for (unsigned byte = 0; byte < sizeof(Bytes); ++byte) {
    const int to = byte / sizeof(T), place = to % kRun;
    const int from = to - place + place % kFields * (kRun / kFields) + place / kFields;
    order[byte] = from * sizeof(T) + byte % sizeof(T);
  }
  VK_UNROLL
  for (T* at = row; at < row + kChunk; at += sizeof(Bytes) / sizeof(T))
    write(at, permuted(read<Bytes>(at), order));
}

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

template <class Step, bool kInteger>
struct ScaledMicro {
  static constexpr int kStepDepth = Step::kStepDepth, kBlockDepth = block_depth(Step::kBits);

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
      if constexpr (Step::kByFields)
        for (int64_t i = 0; i < depth / kChunk; ++i)
          put_by_fields<kStepDepth>(chunks[i].values[row]);
    } else {
      for (int64_t k = 0; k < depth; k += kBlockDepth) {
        const IntegerBlock<kBlockDepth> block(x + k, width - k);
        chunks->scale[row] = block.scale;
        chunks->negated_sum[row] = block.negated_sum;
        for (int64_t done = 0; done < min(kBlockDepth, depth - k); done += kChunk, ++chunks) {
          VK_UNROLL
          for (int i = 0; i < kChunk; i += kLanes)
            store_int(chunks->values[row] + i, block.codes[(done + i) / kLanes]);
          if constexpr (Step::kByFields) put_by_fields<kStepDepth>(chunks->values[row]);
        }
      }
    }
  }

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
  template <int R, int C, bool kDecoded>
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
        for_steps<kChunk / kStepDepth>([&](int step) __attribute__((always_inline)) {
          ahead.step<C>();
          const auto* values = chunk->values[0] + step * kStepDepth;
          if constexpr (kDecoded) {
            Decoded::step(tile, values, decoded, column);
            decoded += Decoded::kBytes;
          } else {
            Step::step(tile, values, w.codes, column);
          }
          w.codes += kStepBytes;
        });
      } while (kBlockChunks > 1 && ++chunk < end);
      add_block(sums, tile, *x, w.header, shape, column);
    }
  }

  // Adds whole panels' products to their sums.
  template <int R, int C>
  static VK_OUTLINE void stream(const Chunk* x, const PanelShape& whole, const Streams& streams) {
    // Two lone sums would wait on each float addition, so two streams take their turns together.
    constexpr int S = !kInteger && R * C == 2 ? 2 : 1;
    constexpr int kParts = kPanelVectors / C;
    const PanelShape shape = whole;
    const char* const first = streams.panels[0];
    const int64_t lead = streams.lead();
    BlockCursor cursor({shape, first, 0, shape.depth});
    for (int64_t left = shape.depth; left > 0; left -= kBlockDepth, x += kBlockChunks) {
      cursor.enter(shape, kBlockDepth);
      const uint64_t depth = kBlockChunks == 1 ? kChunk : min(left, kBlockDepth);
      Sum parked[kStreams][kParts][R][C];
      for (uint64_t k = 0; k < depth; k += kTurnDepth, cursor.codes += kTurnBytes) {
        const auto* values = x[k / kChunk].values[0] + k % kChunk;
        for (int s = 0; s < streams.count; s += S) {
#pragma GCC unroll 1
          for (int part = 0; part < kParts; ++part) {
            const int64_t column = part * C * kLanes;
            const char* panels[S];
            Sum tiles[S][R][C] = {};
            VK_UNROLL
            for (int i = 0; i < S; ++i) {
              panels[i] = streams.panels[s + i];
              if (k) copy(tiles[i], parked[s + i][part]);
              // With a header in every turn, the steps' own prefetches would leave lines out.
              if (kBlockChunks == 1)
                __builtin_prefetch(panels[i] + (cursor.codes - first) + lead - kCacheLine, 0, 3);
            }
            for_steps<kTurnSteps>([&](int step) __attribute__((always_inline)) {
              VK_UNROLL
              for (int i = 0; i < S; ++i) {
                const char* w = panels[i] + (cursor.codes - first) + step * kStepBytes;
                prefetch_step<C>(w + column * 4 + lead);
                Step::step(tiles[i], values + step * kStepDepth, w, column);
                if constexpr (S > 1) for_tile<R, C>([&](int r, int c) { settle(tiles[i][r][c]); });
              }
            });
            VK_UNROLL
            for (int i = 0; i < S; ++i) {
              if (k + kTurnDepth < depth) {
                copy(parked[s + i][part], tiles[i]);
              } else {
                add_block(streams.sums[s + i] + column, tiles[i], *x,
                          panels[i] + (cursor.header - first), shape, column);
              }
            }
          }
        }
      }
    }
  }

 private:
  using Sum = typename Step::Sum;
  static constexpr int kBlockChunks = kBlockDepth / kChunk, kTurnDepth = kTurnSteps * kStepDepth;

  // Only the short steps of int4 gain from unrolling.
  template <int kSteps, class Body>
  static VK_INLINE void for_steps(Body body) {
    if constexpr (kInteger && kBlockChunks == 1) {
      VK_UNROLL
      for (int step = 0; step < kSteps; ++step) body(step);
    } else {
#pragma GCC unroll 1
      for (int step = 0; step < kSteps; ++step) body(step);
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
    f32v scales[C], zeros[C];
    const int64_t dtype = !kInteger && Step::kBits == 4 ? kE8M0 : shape.scale_dtype;
    VK_UNROLL
    for (int c = 0; c < C; ++c) {
      scales[c] = load_scales(header, dtype, column + c * kLanes) * Step::kGain;
      zeros[c] = load_zero_points<Step::kBits>(header, shape, column + c * kLanes);
    }
    for_tile<R, C>([&](int r, int c) {
      const f32v running = load(sum_at(sums, r, c)), dot = Step::total(tile[r][c]);
      store(sum_at(sums, r, c),
            kInteger
                ? add_integer_block(running, dot, zeros[c], x.negated_sum[r], scales[c], x.scale[r])
                : fma(dot, scales[c], running));
    });
  }
};

}  // namespace vk::VK_TIER
