// Blocking and threading for products of row blocks with packed matrices. A linear layer has one
// matrix; an MoE layer has one for each expert. The arithmetic is the Product's (tile.h has one).
// Each thread makes its own Product, and keeps it while it works.
#pragma once

#include "core/threads.h"
#include "core/tile.h"

namespace vk::VK_TIER {

// In multiply(), a block's staged rows, kSlabDepth deep, stay in L2 while panels pass them.
constexpr int64_t kSlabDepth = 1024;
constexpr int64_t kPanelsPerTask = kStreams;  // at most

struct Matrices {
  const char* data;
  int64_t panels;  // in each matrix
  int64_t in_features;
  PanelShape shape;

  Matrices(const WeightArgs& a, const void* packed, int64_t panel_bytes, int64_t out_features,
           int64_t in)
      : data(static_cast<const char*>(packed)),
        panels(ceil_div(out_features, kPanelWidth)),
        in_features(in),
        shape(a, in, panel_bytes) {}

  const char* at(int64_t matrix, int64_t panel) const {
    return data + (matrix * panels + panel) * shape.bytes;
  }
};

// Consecutive rows that multiply the same matrix.
struct RowBlock {
  int64_t matrix, first, rows;
};

// Cuts `rows` rows into blocks of whole tiles and near-equal size. Returns how many.
template <class Product>
int64_t cut_rows(RowBlock* blocks, int64_t matrix, int64_t first, int64_t rows) {
  constexpr int64_t kStep = Product::kRowStep;
  const int64_t count = ceil_div(rows, Product::kBlockRows), tiles = ceil_div(rows, kStep);
  for (int64_t b = 0; b < count; ++b) {
    const int64_t start = tiles * b / count * kStep;
    const int64_t end = min(rows, tiles * (b + 1) / count * kStep);
    blocks[b] = {matrix, first + start, end - start};
  }
  return count;
}

// Two products that give the same bits: one for blocks of up to kFewRows rows, one for the rest.
template <int kFewRows, class Few, class Many>
struct ByRows {
  static constexpr int64_t kRowStep = Many::kRowStep, kBlockRows = Many::kBlockRows;
  static constexpr int64_t kStreamRows = min(kFewRows, Few::kStreamRows);

  static int64_t staged_bytes(int64_t depth) {
    return max(Few::staged_bytes(depth), Many::staged_bytes(depth));
  }

  Few few;
  Many many;
};

// Calls body with the product that takes a block of `rows` rows.
template <class Product, class Body>
VK_INLINE void for_rows(Product& product, int64_t, Body body) {
  body(product);
}

template <int kFewRows, class Few, class Many, class Body>
VK_INLINE void for_rows(ByRows<kFewRows, Few, Many>& product, int64_t rows, Body body) {
  rows <= kFewRows ? body(product.few) : body(product.many);
}

template <class Product>
class Matmul {
 public:
  // Each thread stages its own copy of a block: that needs no barrier, and lands in its own L2.
  Matmul(const Matrices& matrices, int64_t dtype, Scratch& scratch, int threads)
      : w_(matrices),
        dtype_(dtype),
        threads_(threads),
        queue_(scratch, threads),
        staged_(scratch.take_per_thread<char>(Product::staged_bytes(w_.shape.depth), threads)) {}

  // Call before going parallel.
  void plan(const RowBlock* blocks, int64_t count) {
    constexpr int64_t kLeastCost = 4;  // fewer rows than this wait for memory anyway
    blocks_ = blocks;
    count_ = count;
    int64_t tallest = 0;
    for (int64_t b = 0; b < count; ++b) tallest = max(tallest, blocks[b].rows);
    const bool streamed = tallest <= Product::kStreamRows, one_tile = tallest <= Product::kRowStep;
    slab_ = streamed || one_tile ? w_.shape.depth : kSlabDepth;
    // Each thread gets several tasks, so that none is left long with the last one.
    const int64_t tasks = (streamed && one_tile ? 4 : 16) * threads_;
    parts_ = ceil_div(w_.panels, kPanelsPerTask);
    if (slab_ >= w_.shape.depth)
      parts_ = max(parts_, min(w_.panels, ceil_div(tasks, max(count, 1))));
    queue_.fill(count, parts_, [&](int64_t b) { return max(blocks[b].rows, kLeastCost); });
  }

  // input(row) points at that row's 16-bit activations. finish(block, panel, sums) receives the
  // block's finished sums[rows][kPanelWidth] for one panel.
  template <class Input, class Finish>
  void run(int thread, Input input, Finish finish) {
    alignas(kCacheLine) Sums sums;
    Product product;
    const RowBlock* staged = nullptr;
    char* const x = staged_[thread];
    queue_.drain(thread, [&](int64_t task) {
      const RowBlock& block = blocks_[task / parts_];
      const bool ready = staged == &block || (staged && same_rows(*staged, block, input));
      staged = &block;
      for_rows(product, block.rows, [&](auto& own) {
        for (int64_t r = 0; !ready && r < block.rows; ++r)
          stage(own, x, {r, block.rows}, input(block.first + r));
        take_part(own, x, block, task % parts_, sums, finish);
      });
    });
  }

 private:
  using Sums = float[kPanelsPerTask][Product::kBlockRows * kPanelWidth];

  // True of one token's experts, whose shared input is then staged once.
  template <class Input>
  static bool same_rows(const RowBlock& a, const RowBlock& b, Input input) {
    bool same = a.rows == b.rows;
    for (int64_t r = 0; same && r < a.rows; ++r) same = input(a.first + r) == input(b.first + r);
    return same;
  }

  template <class Own, class Finish>
  void take_part(Own& own, const char* x, const RowBlock& block, int64_t part, Sums& sums,
                 Finish finish) const {
    if constexpr (Own::kStreamRows > 0)
      if (block.rows <= Own::kStreamRows) return stream<Own>(x, block, part, sums, finish);
    if constexpr (Own::kStreamRows < Own::kBlockRows) multiply(own, x, block, part, sums, finish);
  }

  // Takes every parts_-th panel, so that each stream runs on into the next task's.
  template <class Own, class Finish>
  void stream(const char* x, const RowBlock& block, int64_t part, Sums& sums, Finish finish) const {
    Streams streams{};
    for (int s = 0; s < kStreams; ++s) {
      if (part + s * parts_ < w_.panels) streams.count = s + 1;
      streams.panels[s] = w_.at(block.matrix, part + (streams.count - 1) * parts_);
      streams.sums[s] = sums[s];
    }
    Own::stream(x, block.rows, w_.shape, streams);
    for (int s = 0; s < streams.count; ++s) finish(block, part + s * parts_, sums[s]);
  }

  // Takes consecutive panels, a slab at a time.
  template <class Own, class Finish>
  void multiply(Own& own, const char* x, const RowBlock& block, int64_t part, Sums& sums,
                Finish finish) const {
    const PanelShape& shape = w_.shape;
    const int64_t first = w_.panels * part / parts_;
    const int64_t panels = w_.panels * (part + 1) / parts_ - first;
    for (int64_t k = 0; k < shape.depth; k += slab_) {
      const int64_t end = min(shape.depth, k + slab_);
      for (int64_t p = 0; p < panels; ++p) {
        const char* panel = w_.at(block.matrix, first + p);
        const char* after = p + 1 < panels      ? panel + shape.bytes + shape.offset(k)
                            : end < shape.depth ? w_.at(block.matrix, first) + shape.offset(end)
                                                : start_of(block, first + panels);
        own.multiply(x, block.rows, {shape, panel, k, end}, sums[p], after);
      }
    }
    for (int64_t p = 0; p < panels; ++p) finish(block, first + p, sums[p]);
  }

  template <class Own>
  VK_OUTLINE void stage(const Own&, char* block, StagedRow row, const void* x) const {
    with_half_type(dtype_, [&](auto t) {
      Own::stage(block, row, w_.shape.depth, static_cast<const decltype(t)*>(x), w_.in_features);
      return kOk;
    });
  }

  // That panel of the block's matrix or, past its end, the first of the next block's.
  const char* start_of(const RowBlock& block, int64_t panel) const {
    const int64_t next = &block - blocks_ + 1;
    return panel < w_.panels ? w_.at(block.matrix, panel)
                             : w_.at(blocks_[min(next, count_ - 1)].matrix, 0);
  }

  Matrices w_;
  int64_t dtype_, threads_;
  TaskQueue queue_;
  PerThread<char> staged_;
  const RowBlock* blocks_ = nullptr;
  int64_t count_ = 0, slab_ = 0, parts_ = 0;
};

}  // namespace vk::VK_TIER
