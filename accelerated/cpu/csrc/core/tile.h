// What the matrix microkernels share: the shape of a panel, and the walk of row tiles over it.
#pragma once

#include "core/streams.h"

namespace vk::VK_TIER {

constexpr int kTileRows = kAccumulators / 2;
constexpr int kPanelVectors = kPanelWidth / kLanes;

// Of a panel, one piece stays in L1 while a block's tiles pass it.
constexpr int64_t kPieceDepth = 256;
constexpr int64_t kDecodedBytes = 16384;  // a piece that is decoded once for all its tiles
constexpr int64_t kLoneBytes = 16384;     // the piece of a lone tile

// The layout of every panel of a matrix, as abi.h describes it.
struct PanelShape {
  const uint8_t* table;
  int64_t depth, bytes, depth_bytes, header_bytes, subheader_bytes, scale_dtype;
  uint32_t group;  // 32 bits, where division is several times faster on older CPUs
  uint32_t zero;
  float unit;

  explicit PanelShape(const WeightArgs& a)
      : table(a.table),
        depth(round_up(a.in_features, kChunk)),
        bytes(a.panel_bytes),
        depth_bytes(kPanelWidth * a.bits / 8 + a.subheader_bytes / kChunk),
        header_bytes(a.header_bytes),
        subheader_bytes(a.subheader_bytes),
        scale_dtype(a.scale_dtype),
        group(a.group ? a.group : round_up(depth, kPieceDepth)),
        zero(a.zero),
        unit(a.unit) {}

  // Where depth k starts; at a group's start, that is its header.
  int64_t offset(uint32_t k) const {
    return (k + group - 1) / group * header_bytes + k * depth_bytes;
  }
};

// Weights that will be needed next, fetched a little at each step so that memory stays busy while
// the arithmetic runs. Their four quarters are fetched side by side: a core's own prefetcher
// follows each page apart, and with one page at a time it keeps too few reads in flight.
class Lookahead {
 public:
  // Covers `bytes` in `steps` steps over whole panels.
  Lookahead(const char* first, uint32_t bytes, uint32_t steps)
      : at_(first), quarter_(bytes / 4), hop_(quarter_), pace_((bytes / 2 + steps - 1) / steps) {}

  // For a step over C vectors of output features. Such steps come in pairs.
  template <int C>
  VK_INLINE void step() {
    __builtin_prefetch(at_, 0, 3);
    __builtin_prefetch(at_ + 2 * quarter_, 0, 3);
    at_ += hop_;
    hop_ ^= quarter_ ^ (ceil_div(pace_ * C, kPanelVectors) - quarter_);  // the other of two hops
  }

 private:
  const char* at_;
  int64_t quarter_, hop_;
  int64_t pace_;  // how far each quarter moves on in two steps
};

// Depths begin..end of one panel.
struct Piece {
  const PanelShape& shape;
  const char* panel;
  int64_t begin, end;
  const char* decoded = nullptr;  // its weights, where tiles share their decoding
};

// One of the rows that a product takes at once.
struct StagedRow {
  int64_t index, count;
};

// Calls body(r, c) for each sum of a tile, unrolled.
template <int R, int C, class Body>
VK_INLINE void for_tile(Body body) {
  VK_UNROLL
  for (int r = 0; r < R; ++r) {
    VK_UNROLL
    for (int c = 0; c < C; ++c) body(r, c);
  }
}

VK_INLINE u32v load_lanes(const char* w, int64_t column) { return read<u32v>(w + column * 4); }

// Vector c of row r, in sums[rows][kPanelWidth].
VK_INLINE float* sum_at(float* sums, int r, int c) { return sums + r * kPanelWidth + c * kLanes; }

// A product in vector registers, for Matmul. Activations are staged as [tile][depth / kChunk] of
// Micro::Chunk, so that the microkernel reads one stream at constant offsets.
template <class Micro>
struct Tiled {
  using Chunk = typename Micro::Chunk;
  static constexpr int64_t kRowStep = kTileRows, kBlockRows = 48, kStreamRows = 2;

  static int64_t staged_bytes(int64_t depth) {
    return kBlockRows / kTileRows * depth / kChunk * sizeof(Chunk);
  }

  template <class T>
  static void stage(char* block, StagedRow row, const PanelShape& shape, const T* x,
                    int64_t width) {
    const int64_t depth = shape.depth;
    Micro::stage(reinterpret_cast<Chunk*>(block) + row.index / kTileRows * (depth / kChunk),
                 row.index % kTileRows, depth, x, width);
  }

  // Adds a slab's products to sums[rows][kPanelWidth], which start from zero at depth 0. `after` is
  // what this thread will probably read next.
  static void multiply(const char* block, int64_t rows, const Piece& slab, float* sums,
                       const char* after) {
    if constexpr (Micro::kDecodedDepth > 0)
      if (rows > 2 * kTileRows) return walk<true>(block, rows, slab, sums, after);
    walk<false>(block, rows, slab, sums, after);
  }

  // Sets each stream's sums to the products of its whole panel, with the bits of multiply().
  static void stream(const char* block, int64_t rows, const PanelShape& shape,
                     const Streams& streams) {
    with_constant<kStreamRows>(rows, [&](auto r) {
      constexpr int R = decltype(r)::value;
      for (float* sums : streams.sums)
        for_tile<R, kPanelVectors>([&](int r, int c) { store(sum_at(sums, r, c), f32v{}); });
      Micro::template stream<R, columns_for(R)>(reinterpret_cast<const Chunk*>(block), shape,
                                                streams);
    });
  }

 private:
  // Pieces are near equal, as each fetches as many bytes ahead as it has.
  static int64_t lone_depth(uint32_t depth) {
    constexpr int64_t kMost = kLoneBytes / kStepBytes * Micro::kStepDepth;
    const uint32_t pieces = ceil_div(depth, kMost);
    return round_up((depth + pieces - 1) / pieces, kPieceDepth / 2);
  }

  template <bool kDecoded>
  static void walk(const char* block, int64_t rows, const Piece& slab, float* sums,
                   const char* after) {
    alignas(kCacheLine) char decoded[kDecoded ? kDecodedBytes : 1];
    const PanelShape& shape = slab.shape;
    const uint32_t tiles = ceil_div(rows, kTileRows);
    const int64_t depth = kDecoded    ? Micro::kDecodedDepth
                          : tiles > 1 ? kPieceDepth
                                      : lone_depth(slab.end - slab.begin);
    for (int64_t k = slab.begin, at = shape.offset(k), end, next; k < slab.end;
         k = end, at = next) {
      end = min(slab.end, k + depth);
      next = shape.offset(end);
      const Piece piece{shape, slab.panel, k, end, decoded};
      if constexpr (kDecoded) Micro::decode(decoded, piece);
      Lookahead ahead(end < slab.end ? slab.panel + next : after, next - at,
                      (end - k) / Micro::kStepDepth * tiles);
      const Chunk* x = reinterpret_cast<const Chunk*>(block) + k / kChunk;
      for (int64_t row = 0; row < rows; row += kTileRows, x += shape.depth / kChunk)
        with_constant<kTileRows>(rows - row, [&](auto r) {
          multiply_tile<decltype(r)::value, kDecoded>(x, piece, sums + row * kPanelWidth, ahead);
        });
    }
  }

  // Few rows take more columns at once, to hide the latency of each sum.
  static constexpr int columns_for(int64_t rows) { return rows <= 2 ? min(4, kPanelVectors) : 2; }

  template <int R, bool kDecoded>
  static VK_OUTLINE void multiply_tile(const Chunk* x, const Piece& piece, float* sums,
                                       Lookahead& ahead) {
    constexpr int C = columns_for(R);
    Lookahead local = ahead;
#pragma GCC unroll 1
    for (int64_t column = 0; column < kPanelWidth; column += C * kLanes) {
      if constexpr (kDecoded) {
        Micro::template multiply<R, C, true>(x, piece, column, sums, local);
      } else {
        Micro::template multiply<R, C>(x, piece, column, sums, local);
      }
    }
    ahead = local;
  }
};

// Or GCC folds a load into each of its uses, and a panel's vectors may straddle cache lines.
template <class V>
VK_INLINE V in_register(V v) {
#ifdef VK_VECTOR_REGISTER
  asm("" : VK_VECTOR_REGISTER(v));
#endif
  return v;
}

// Keeps these values in the order in which they are written. GCC would otherwise move a sum's
// additions down to its first use, and spill the products.
template <class V>
VK_INLINE V in_turn(V v) {
#ifdef VK_VECTOR_REGISTER
  asm volatile("" : VK_VECTOR_REGISTER(v));
#endif
  return v;
}

// Has `v` computed by here. GCC would otherwise bunch the prefetches ahead of all the arithmetic.
template <class V>
VK_INLINE void settle([[maybe_unused]] V& v) {
#ifdef VK_VECTOR_REGISTER
  asm volatile("" : VK_VECTOR_REGISTER(v)::"memory");
#endif
}

}  // namespace vk::VK_TIER
