// The microkernel for quantized weights. It sums one block of depths at a time, 128 of 8-bit codes
// or 32 of 4-bit ones, then scales that sum and adds it to the output's running fp32 sum.
#pragma once

#include "core/plain.h"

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

  // Adds a piece's products to sums[R][kPanelWidth], for C vectors from `column` on.
  template <int R, int C>
  static VK_INLINE void multiply(const Chunk* x, const Piece& piece, int64_t column, float* sums,
                                 Lookahead& ahead) {
    // A lone row of MXFP4 would wait on each addition, so it sums two blocks side by side.
    constexpr int kPair = Step::kBits == 4 && !kInteger && R * C == 2 ? 2 : 1;
    const PanelShape shape = piece.shape;
    sums += column;
    if (!piece.begin) for_tile<R, C>([&](int r, int c) { store(sum_at(sums, r, c), f32v{}); });
    BlockCursor w(piece);
    const auto blocks = [&](auto count, int64_t chunks) __attribute__((always_inline)) {
      constexpr int B = decltype(count)::value;
      const char *headers[B], *codes[B];
      VK_UNROLL
      for (int b = 0; b < B; ++b) {
        w.enter(shape, kBlockDepth);
        headers[b] = w.header;
        codes[b] = w.codes;
        w.codes += kBlockDepth / kStepDepth * kStepBytes;
      }
      typename Step::Sum tiles[B][R][C] = {};
      sum_blocks(tiles, x, codes, chunks, column, ahead);
      VK_UNROLL
      for (int b = 0; b < B; ++b, x += kBlockChunks)
        add_block(sums, tiles[b], *x, headers[b], shape, column);
    };
    int64_t left = (piece.end - piece.begin) / kChunk;
    if constexpr (kPair > 1)
      for (; left >= kPair * kBlockChunks; left -= kPair * kBlockChunks)
        blocks(Constant<kPair>{}, kBlockChunks);
    for (; left > 0; left -= kBlockChunks) blocks(Constant<1>{}, min(left, kBlockChunks));
  }

 private:
  static constexpr int kBlockChunks = kBlockDepth / kChunk;

  static VK_INLINE float* sum_at(float* sums, int r, int c) {
    return sums + r * kPanelWidth + c * kLanes;
  }

  // Sums `chunks` chunks of each of B consecutive blocks.
  template <class Sum, int B, int R, int C>
  static VK_INLINE void sum_blocks(Sum (&tiles)[B][R][C], const Chunk* x, const char* (&codes)[B],
                                   int64_t chunks, int64_t column, Lookahead& ahead) {
    const auto step = [&](int k) __attribute__((always_inline)) {
      VK_UNROLL
      for (int b = 0; b < B; ++b) {
        ahead.step<C>();
        Step::step(tiles[b], x[b * kBlockChunks].values[0] + k, codes[b], column);
        codes[b] += kStepBytes;
        if constexpr (B > 1) for_tile<R, C>([&](int r, int c) { settle(tiles[b][r][c]); });
      }
    };
    do {
      if constexpr (kInteger && kBlockChunks == 1) {
        VK_UNROLL
        for (int k = 0; k < kChunk; k += kStepDepth) step(k);
      } else {
#pragma GCC unroll 1
        for (int k = 0; k < kChunk; k += kStepDepth) step(k);
      }
      ++x;
    } while (kBlockChunks > 1 && --chunks);
  }

  template <class Sum, int R, int C>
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
