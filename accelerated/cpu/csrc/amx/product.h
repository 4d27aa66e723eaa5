// A product in tiles, for Matmul. A row's result depends on no other row of its tile, and blocks of
// depths start at fixed places, so it is the same in any batch. Tiles are always whole: the rows
// that a batch lacks hold leftovers, and their sums are never read.
#pragma once

#include "amx/weights.h"
#include "core/matmul.h"

namespace vk::VK_TIER {

// Fetches `bytes` into L2 over `steps` calls, so that memory stays busy while the tiles work.
class Prefetcher {
 public:
  Prefetcher(const char* from, uint32_t bytes, uint32_t steps)
      : at_(from), left_(bytes), pace_(round_up((bytes + steps - 1) / steps, kCacheLine)) {}

  VK_INLINE void step() {
    for (int64_t i = 0; i < min(pace_, left_); i += kCacheLine) __builtin_prefetch(at_ + i, 0, 2);
    at_ += pace_;
    left_ -= pace_;
  }

 private:
  const char* at_;
  int64_t left_, pace_;
};

template <class Input, class Weights>
class TileProduct {
  using Step = typename Input::Step;
  static constexpr int kStepDepth = Input::kStepDepth, kRowBytes = sizeof(Step::values[0][0]);
  static constexpr int kPieceSteps = kDecodedDepth / kStepDepth;
  static constexpr int kBlockSteps = Weights::kBlockDepth / kStepDepth;
  static_assert(kSlabDepth % kDecodedDepth == 0 && kDecodedDepth % Weights::kBlockDepth == 0);

 public:
  static constexpr int64_t kRowStep = 2 * kTileHeight, kBlockRows = 4 * kRowStep, kStreamRows = 0;

  // Activations are staged as [row / kTileHeight][depth / kStepDepth] of Step.
  static int64_t staged_bytes(int64_t depth) {
    return kBlockRows / kTileHeight * ceil_div(depth, kStepDepth) * sizeof(Step);
  }

  template <class T>
  static void stage(char* block, StagedRow row, const PanelShape& shape, const T* x,
                    int64_t width) {
    const int64_t first = row.index / kTileHeight * ceil_div(shape.depth, kStepDepth);
    Input::stage(reinterpret_cast<Step*>(block) + first, row.index % kTileHeight, shape, x, width);
  }

  // As Tiled::multiply. A tile load cannot take its data from a store that is still under way, so a
  // whole piece is decoded before its first step is loaded.
  VK_OUTLINE void multiply(const char* block, int64_t rows, const Piece& slab, float* sums,
                           const char* after) {
    const PanelShape& shape = slab.shape;
    const int64_t row_steps = ceil_div(shape.depth, kStepDepth);
    const int64_t passes = ceil_div(rows, kRowStep) + Weights::kDecoded;
    if (!slab.begin) std::memset(sums, 0, rows * kPanelWidth * sizeof(float));
    BlockCursor cursor(slab);
    Stored waiting{};
    for (int64_t k = slab.begin; k < slab.end; k += kDecodedDepth) {
      const int64_t end = min(slab.end, k + kDecodedDepth), steps = ceil_div(end - k, kStepDepth);
      const int64_t next = shape.offset(end);
      Prefetcher ahead(end < slab.end ? slab.panel + next : after, next - shape.offset(k),
                       steps * passes);
      for (int64_t s = 0; s < steps; ++s) {
        if (Weights::kDecoded) ahead.step();
        cursor.enter(shape, kStepDepth);
        const PackedStep packed{shape, cursor.header, cursor.codes, end - k - s * kStepDepth};
        piece_[s] = {cursor.header, cursor.codes, Weights::tiles(packed, decoded_[s])};
        cursor.codes += kStepDepth * shape.depth_bytes;
      }
      const Step* x = reinterpret_cast<const Step*>(block) + k / kStepDepth;
      for (int64_t row = 0; row < rows; row += kRowStep, x += 2 * row_steps) {
        for (int64_t s = 0; s < steps; s += kBlockSteps) {
          const Stored stored{dots_[waiting.dots == dots_[0]],
                              {x + s, x + row_steps + s},
                              piece_[s],
                              sums + row * kPanelWidth,
                              min(kRowStep, rows - row)};
          with_constant<2>(ceil_div(stored.rows, kTileHeight), [&](auto halves) {
            sum_block<decltype(halves)::value>(stored, piece_ + s, min(kBlockSteps, steps - s),
                                               ahead);
          });
          add_to_sums(waiting, shape);
          waiting = stored;
        }
      }
    }
    add_to_sums(waiting, shape);
  }

 private:
  struct WeightStep {
    const char *header, *codes, *tiles;
  };

  // One block's sums for up to kRowStep rows. They are added to the running sums one block late,
  // when their stores are done and the tiles have the next block to work on.
  struct Stored {
    char* dots;
    const Step* x[2];  // of the upper and the lower rows
    WeightStep w;
    float* sums;
    int64_t rows;
  };

  // With both halves, four loads feed four multiplications, and further planes need fewer.
  template <int kHalves>
  static VK_INLINE void sum_block(const Stored& to, const WeightStep* w, int64_t steps,
                                  Prefetcher& ahead) {
    // A lone row is loaded into every row of its tile, which reads one cache line and not 16.
    const int64_t stride = to.rows > 1 ? kRowBytes : 0;
    for_halves<kHalves>([](auto half) {
      zero_tile<left_sums(half.value)>();
      zero_tile<left_sums(half.value) + 1>();
    });
    for (int64_t s = 0; s < steps; ++s) {
      ahead.step();
      for_tile<Weights::kPlanes, Input::kPlanes>([&](int w_plane, int x_plane) {
        if (!x_plane) {
          const char* tiles = w[s].tiles + w_plane * kPlaneBytes;
          load_tile<kLeftWeights>(tiles, kStepBytes);
          load_tile<kRightWeights>(tiles + kTileRowBytes, kStepBytes);
        }
        for_halves<kHalves>([&](auto half) {
          constexpr int kRows = kUpperRows + half.value, kSums = left_sums(half.value);
          stream_tile<kRows>(to.x[half.value][s].values[x_plane], stride);
          Input::template multiply<kSums, kRows, kLeftWeights>();
          Input::template multiply<kSums + 1, kRows, kRightWeights>();
        });
      });
    }
    for_halves<kHalves>([&](auto half) {
      char* dots = to.dots + half.value * kPlaneBytes;
      store_tile<left_sums(half.value)>(dots, kStepBytes);
      store_tile<left_sums(half.value) + 1>(dots + kTileRowBytes, kStepBytes);
    });
  }

  template <int kHalves, class Body>
  static VK_INLINE void for_halves(Body body) {
    body(Constant<0>{});
    if constexpr (kHalves > 1) body(Constant<1>{});
  }

  static VK_INLINE void add_to_sums(const Stored& from, const PanelShape& shape) {
    if (!from.rows) return;
    const PackedStep packed{shape, from.w.header, from.w.codes, 0};
    const typename Weights::Scaling scalings[] = {{packed, 0}, {packed, kLanes}};
    const char* dots = from.dots;
    float* sums = from.sums;
    for (int64_t first = 0; first < from.rows; first += kTileHeight) {
      const Step& x = *from.x[first / kTileHeight];
      for (int64_t row = 0, rows = min(kTileHeight, from.rows - first); row < rows; ++row) {
        VK_UNROLL
        for (int c = 0; c < kPanelVectors; ++c, dots += sizeof(u32v), sums += kLanes)
          store(sums, scalings[c].add(load(sums), read<u32v>(dots), x, row));
      }
    }
  }

  ConfiguredTiles<kRowBytes> configured_;
  WeightStep piece_[kPieceSteps];
  alignas(kCacheLine) char decoded_[kPieceSteps][Weights::kPlanes * kRowBytes / 4 * kStepBytes];
  alignas(kCacheLine) char dots_[2][kRowStep * kStepBytes];
};

}  // namespace vk::VK_TIER
