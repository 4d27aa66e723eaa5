// Blocking and threading for products of row blocks with packed matrices. A linear layer has one
// matrix; an MoE layer has one for each expert.
//
// Every output is one running fp32 sum over the depth in ascending order. Blocking only parks that
// sum in memory, so it changes no bit.
#pragma once

#include "core/threads.h"
#include "core/tile.h"

namespace vk::VK_TIER {

// A block's staged rows, kSlabDepth deep, stay in L2 while panels stream past them. Of a panel,
// one piece stays in L1 while the block's tiles pass it.
constexpr int64_t kBlockRows = 48;
constexpr int64_t kSlabDepth = 1024;
constexpr int64_t kPieceDepth = 256;
constexpr int64_t kStreamDepth = 64;  // the piece of a lone tile, which is bound by memory
constexpr int64_t kPanelsPerSlab = 4;

struct Matrices {
  const char* data;
  int64_t panels;  // in each matrix
  int64_t depth;

  Matrices(const void* packed, int64_t out_features, int64_t in_features)
      : data(static_cast<const char*>(packed)),
        panels(ceil_div(out_features, kPanelWidth)),
        depth(round_up(in_features, kChunk)) {}

  const char* at(int64_t matrix, int64_t panel, int64_t k) const {
    return data + ((matrix * panels + panel) * depth + k) / kStepDepth * kStepBytes;
  }
};

// Consecutive rows that multiply the same matrix.
struct RowBlock {
  int64_t matrix, first, rows;
};

// Cuts `rows` rows into blocks of whole tiles and near-equal size. Returns how many.
inline int64_t cut_rows(RowBlock* blocks, int64_t matrix, int64_t first, int64_t rows) {
  const int64_t count = ceil_div(rows, kBlockRows), tiles = ceil_div(rows, kTileRows);
  for (int64_t b = 0; b < count; ++b) {
    const int64_t start = tiles * b / count * kTileRows;
    const int64_t end = min(rows, tiles * (b + 1) / count * kTileRows);
    blocks[b] = {matrix, first + start, end - start};
  }
  return count;
}

template <class W>
class Matmul {
 public:
  using Staged = typename W::Staged;

  Matmul(const Matrices& matrices, Scratch& scratch, int threads)
      : w_(matrices), queue_(scratch, threads) {}

  // Call before going parallel.
  void plan(const RowBlock* blocks, int64_t count) {
    constexpr int64_t kRowsWorthAStream = 4;  // fewer rows than this wait for memory anyway
    blocks_ = blocks;
    count_ = count;
    int64_t tallest = 0;
    for (int64_t b = 0; b < count; ++b) tallest = max(tallest, blocks[b].rows);
    group_ = tallest > kTileRows && w_.depth > kSlabDepth ? kPanelsPerSlab : 1;
    parts_ = ceil_div(w_.panels, group_);
    queue_.fill(count, parts_, [&](int64_t b) { return max(blocks[b].rows, kRowsWorthAStream); });
  }

  // stage(block) returns the block's staged rows. finish(block, panel, sums) receives the block's
  // finished sums[rows][kPanelWidth] for one panel.
  template <class Stage, class Finish>
  void run(int thread, Stage stage, Finish finish) {
    alignas(kCacheLine) float sums[kPanelsPerSlab][kBlockRows * kPanelWidth];
    const RowBlock* staged = nullptr;
    const Staged* x = nullptr;
    queue_.drain(thread, [&](int64_t task) {
      const RowBlock& block = blocks_[task / parts_];
      if (staged != &block) x = stage(*(staged = &block));
      const int64_t first = task % parts_ * group_, panels = min(group_, w_.panels - first);
      const int64_t slab = group_ > 1 ? kSlabDepth : w_.depth;
      for (int64_t k = 0; k < w_.depth; k += slab) {
        const int64_t end = min(w_.depth, k + slab);
        for (int64_t p = 0; p < panels; ++p) {
          const char* after = p + 1 < panels   ? w_.at(block.matrix, first + p + 1, k)
                              : end < w_.depth ? w_.at(block.matrix, first, end)
                                               : start_of(task + 1);
          multiply_slab(block.rows, x, w_.at(block.matrix, first + p, 0), k, end, sums[p], after);
        }
      }
      for (int64_t p = 0; p < panels; ++p) finish(block, first + p, sums[p]);
    });
  }

 private:
  const char* start_of(int64_t task) const {
    task = min(task, count_ * parts_ - 1);
    return w_.at(blocks_[task / parts_].matrix, task % parts_ * group_, 0);
  }

  // Depths begin..end of one panel. `after` is what this thread will probably read next.
  void multiply_slab(int64_t rows, const Staged* x, const char* panel, int64_t begin, int64_t end,
                     float* sums, const char* after) const {
    const int64_t tiles = ceil_div(rows, kTileRows);
    const int64_t piece = tiles > 1 ? kPieceDepth : kStreamDepth;
    const int64_t pace = ceil_div(kCacheLine, tiles);
    for (int64_t k = begin; k < end; k += piece) {
      const int64_t depth = min(piece, end - k);
      const char* w = panel + k / kStepDepth * kStepBytes;
      Lookahead ahead{k + depth < end ? w + depth / kStepDepth * kStepBytes : after, pace};
      for (int64_t row = 0; row < rows; row += kTileRows)
        with_constant<kTileRows>(rows - row, [&](auto r) {
          multiply_tile<W, decltype(r)::value>(x + row * w_.depth + k * kTileRows, w, depth,
                                               sums + row * kPanelWidth, k > 0, ahead);
        });
    }
  }

  Matrices w_;
  TaskQueue queue_;
  const RowBlock* blocks_ = nullptr;
  int64_t count_ = 0, group_ = 1, parts_ = 0;
};

}  // namespace vk::VK_TIER
