// What the matrix microkernels share: the shape of a panel, and the walk of row tiles over it.
#pragma once

#include "core/vec.h"
#include "runtime.h"

namespace vk::VK_TIER {

constexpr int kTileRows = kAccumulators / 2;
constexpr int kPanelVectors = kPanelWidth / kLanes;

// A step of a microkernel reads one 32-bit lane for each output feature.
constexpr int64_t kStepBytes = kPanelWidth * 4;

// Of a panel, one piece stays in L1 while a block's tiles pass it.
constexpr int64_t kPieceDepth = 256;
constexpr int64_t kStreamBytes = 4096;  // the piece of a lone tile, which is bound by memory

// The layout of every panel of a matrix, as abi.h describes it.
struct PanelShape {
  int64_t depth, bytes, depth_bytes, header_bytes, scale_dtype;
  uint32_t group;  // 32 bits, where division is several times faster on older CPUs
  bool zero_points;

  PanelShape(const WeightArgs& a, int64_t in_features, int64_t panel_bytes)
      : depth(round_up(in_features, kChunk)),
        bytes(panel_bytes),
        depth_bytes(kPanelWidth * a.bits / 8),
        header_bytes(a.header_bytes),
        scale_dtype(a.scale_dtype),
        group(a.group ? a.group : round_up(depth, kPieceDepth)),
        zero_points(a.zero_points) {}

  // Where depth k starts; at a group's start, that is its header.
  int64_t offset(uint32_t k) const {
    return (k + group - 1) / group * header_bytes + k * depth_bytes;
  }
};

// Weights that will be needed next, fetched a little at each step so that memory stays busy while
// the arithmetic runs. `pace` is the bytes to move on for each cache line that a step consumes.
struct Lookahead {
  const char* at;
  int64_t pace;

  // For a header, which is a line or two.
  VK_INLINE void skip(int64_t bytes) {
    __builtin_prefetch(at, 0, 3);
    if (bytes > kCacheLine) __builtin_prefetch(at + kCacheLine, 0, 3);
    at += bytes;
  }

  // For a step over C vectors of output features.
  template <int C>
  VK_INLINE void step() {
    constexpr int kLines = ceil_div(kStepBytes * C / kPanelVectors, kCacheLine);
    VK_UNROLL
    for (int line = 0; line < kLines; ++line) {
      __builtin_prefetch(at, 0, 3);
      at += pace;
    }
  }
};

// Depths begin..end of one panel.
struct Piece {
  const PanelShape& shape;
  const char* panel;
  int64_t begin, end;
};

// A product in vector registers, for Matmul. Activations are staged as [tile][depth / kChunk] of
// Micro::Chunk, so that the microkernel reads one stream at constant offsets.
template <class Micro>
struct Tiled {
  using Chunk = typename Micro::Chunk;
  static constexpr int64_t kRowStep = kTileRows, kBlockRows = 48;

  static int64_t staged_bytes(int64_t depth) {
    return kBlockRows / kTileRows * depth / kChunk * sizeof(Chunk);
  }

  template <class T>
  static void stage(char* block, int64_t row, int64_t depth, const T* x, int64_t width) {
    Micro::stage(reinterpret_cast<Chunk*>(block) + row / kTileRows * (depth / kChunk),
                 row % kTileRows, depth, x, width);
  }

  // Adds a slab's products to sums[rows][kPanelWidth], which start from zero at depth 0. `after` is
  // what this thread will probably read next.
  static void multiply(const char* block, int64_t rows, const Piece& slab, float* sums,
                       const char* after) {
    const PanelShape& shape = slab.shape;
    const uint32_t tiles = ceil_div(rows, kTileRows), pace = uint32_t{kCacheLine - 1} / tiles + 1;
    constexpr int64_t kStreamDepth = kStreamBytes / kStepBytes * Micro::kStepDepth;
    const int64_t depth = tiles > 1 ? kPieceDepth : kStreamDepth;
    // What reads each weight once needs no pieces, but for a last one that looks ahead to `after`.
    const bool one_pass = rows <= kTileRows && columns_for(rows) == kPanelVectors;
    const int64_t last = (slab.end - 1) / kStreamDepth * kStreamDepth;
    for (int64_t k = slab.begin, end; k < slab.end; k = end) {
      end = one_pass && k < last ? last : min(slab.end, k + depth);
      const Piece piece{shape, slab.panel, k, end};
      Lookahead ahead{end < slab.end ? slab.panel + shape.offset(k + depth) : after, pace};
      const Chunk* x = reinterpret_cast<const Chunk*>(block) + k / kChunk;
      for (int64_t row = 0; row < rows; row += kTileRows, x += shape.depth / kChunk)
        with_constant<kTileRows>(rows - row, [&](auto r) {
          multiply_tile<decltype(r)::value>(x, piece, sums + row * kPanelWidth, ahead);
        });
    }
  }

 private:
  // Few rows take more columns at once, to hide the latency of each sum.
  static constexpr int columns_for(int64_t rows) { return rows <= 2 ? min(4, kPanelVectors) : 2; }

  template <int R>
  static VK_OUTLINE void multiply_tile(const Chunk* x, const Piece& piece, float* sums,
                                       Lookahead& ahead) {
    constexpr int C = columns_for(R);
    Lookahead local = ahead;
#pragma GCC unroll 1
    for (int64_t column = 0; column < kPanelWidth; column += C * kLanes)
      Micro::template multiply<R, C>(x, piece, column, sums, local);
    ahead = local;
  }
};

// Or GCC folds a load into each of its uses, and a panel's vectors may straddle cache lines.
template <class V>
VK_INLINE V in_register(V v) {
#ifdef __AVX2__
  asm("" : "+v"(v));
#endif
  return v;
}

// Has `v` computed by here. GCC would otherwise bunch the prefetches ahead of all the arithmetic.
template <class V>
VK_INLINE void settle([[maybe_unused]] V& v) {
#ifdef __AVX2__
  asm volatile("" : "+v"(v)::"memory");
#endif
}

// Calls body(r, c) for each sum of a tile, unrolled.
template <int R, int C, class Body>
VK_INLINE void for_tile(Body body) {
  VK_UNROLL
  for (int r = 0; r < R; ++r) {
    VK_UNROLL
    for (int c = 0; c < C; ++c) body(r, c);
  }
}

}  // namespace vk::VK_TIER
