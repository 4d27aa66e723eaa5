// Blocking and threading for products of row blocks with packed matrices. A linear layer has one
// matrix; an MoE layer has one for each expert. The arithmetic is a product's (tile.h has one).
// Each thread makes its own product, and keeps it while it works.
#pragma once

#include "core/threads.h"
#include "core/tile.h"

namespace vk::VK_TIER {

// In multiply(), a block's staged rows, kSlabDepth deep, stay in L2 while panels pass them.
constexpr int64_t kSlabDepth = 1024;
constexpr int64_t kPanelsPerTask = kStreams;  // at most

// Stands for a callable that outlives it, so that a product is compiled once for all its callers.
template <class Result, class... Arguments>
class Callback {
 public:
  template <class Body>
  Callback(const Body& body)
      : body_(&body), call_([](const void* own, Arguments... arguments) -> Result {
          return (*static_cast<const Body*>(own))(arguments...);
        }) {}

  Result operator()(Arguments... arguments) const { return call_(body_, arguments...); }

 private:
  const void* body_;
  Result (*call_)(const void*, Arguments...);
};

// Consecutive rows that multiply the same matrix.
struct RowBlock {
  int64_t matrix, first, rows;
};

// Points at a row's 16-bit activations.
using RowAt = Callback<const uint16_t*, int64_t>;
// Receives a block's finished sums[rows][kPanelWidth] for one panel.
using Finish = Callback<void, const RowBlock&, int64_t, const float*>;

class Matmul;

// What Matmul needs of one of the product classes.
struct Product {
  int64_t row_step, block_rows, stream_rows;
  int64_t (*staged_bytes)(int64_t depth);
  void (Matmul::*work)(TaskQueue&, int thread, const RowAt&, const Finish&);
};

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
template <class Own, class Body>
VK_INLINE void for_rows(Own& product, int64_t, Body body) {
  body(product);
}

template <int kFewRows, class Few, class Many, class Body>
VK_INLINE void for_rows(ByRows<kFewRows, Few, Many>& product, int64_t rows, Body body) {
  rows <= kFewRows ? body(product.few) : body(product.many);
}

class Matmul {
 public:
  // For `rows` rows in all, which multiply up to `matrices` different matrices. Each thread stages
  // its own copy of a block: that needs no barrier, and lands in its own L2.
  Matmul(const WeightArgs& weights, const Product& product, int64_t dtype, int64_t rows,
         int64_t matrices, Scratch& scratch, int threads)
      : w_(weights),
        shape_(weights),
        product_(product),
        panels_(weights.out_features / kPanelWidth),
        gathered_bytes_(weights.order ? shape_.depth * sizeof(uint16_t) : 0),
        dtype_(dtype),
        threads_(threads),
        staged_(scratch.take_per_thread<char>(gathered_bytes_ + product.staged_bytes(shape_.depth),
                                              threads)),
        blocks_(scratch.take<RowBlock>(rows / product.block_rows + matrices)) {}

  // Cuts a matrix's rows into blocks of whole tiles and near-equal size.
  void add(int64_t matrix, int64_t first, int64_t rows) {
    if (!rows) return;
    const int64_t step = product_.row_step;
    if (rows <= product_.block_rows) return void(blocks_[count_++] = {matrix, first, rows});
    const int64_t count = ceil_div(rows, product_.block_rows), tiles = ceil_div(rows, step);
    for (int64_t b = 0; b < count; ++b) {
      const int64_t start = tiles * b / count * step;
      blocks_[count_++] = {matrix, first + start,
                           min(rows, tiles * (b + 1) / count * step) - start};
    }
  }

  // Call after the last add().
  void run(const RowAt& input, const Finish& finish) {
    constexpr int64_t kLeastCost = 4;  // fewer rows than this wait for memory anyway
    int64_t tallest = 0;
    for (int64_t b = 0; b < count_; ++b) tallest = max(tallest, blocks_[b].rows);
    const bool streamed = tallest <= product_.stream_rows, one_tile = tallest <= product_.row_step;
    slab_ = streamed || one_tile ? shape_.depth : kSlabDepth;
    // A task's panels share a slab of rows, or are read together: it then pays to have several.
    const bool shared = slab_ < shape_.depth || (streamed && one_tile);
    const int64_t tasks = (shared ? 1 : 4) * kTasksPerThread * threads_;
    // Tasks have the same number of panels, as the queue takes them to cost the same.
    parts_ = ceil_div(panels_, max(1, min(count_ * panels_ / tasks, kPanelsPerTask)));
    TaskQueue queue(threads_, count_, parts_,
                    [&](int64_t b) { return max(blocks_[b].rows, kLeastCost); });
    queue.run([&](int thread) { (this->*product_.work)(queue, thread, input, finish); });
  }

  template <class Whole>
  void work(TaskQueue& queue, int thread, const RowAt& input, const Finish& finish) {
    alignas(kCacheLine) float sums[kPanelsPerTask][Whole::kBlockRows * kPanelWidth];
    Whole product;
    const RowBlock* staged = nullptr;
    char* const x = staged_[thread] + gathered_bytes_;
    queue.drain(thread, [&](int64_t task) {
      const RowBlock& block = blocks_[task / parts_];
      const bool ready = staged == &block || (staged && same_rows(*staged, block, input));
      staged = &block;
      for_rows(product, block.rows, [&](auto& own) {
        for (int64_t r = 0; !ready && r < block.rows; ++r)
          stage(own, x, {r, block.rows}, in_order(input(block.first + r), block.matrix, thread));
        take_part(own, x, block, task % parts_, sums, finish);
      });
    });
  }

 private:
  const char* at(int64_t matrix, int64_t panel) const {
    return static_cast<const char*>(w_.panels) + (matrix * panels_ + panel) * shape_.bytes;
  }

  // True of one token's experts, whose shared input is then staged once.
  bool same_rows(const RowBlock& a, const RowBlock& b, const RowAt& input) const {
    bool same = a.rows == b.rows && !w_.order;
    for (int64_t r = 0; same && r < a.rows; ++r) same = input(a.first + r) == input(b.first + r);
    return same;
  }

  // A row in the order of the matrix's depths.
  const uint16_t* in_order(const uint16_t* x, int64_t matrix, int thread) const {
    if (!w_.order) return x;
    auto* const gathered = reinterpret_cast<uint16_t*>(staged_[thread]);
    const int32_t* const order = w_.order + matrix * w_.in_features;
    for (int64_t k = 0; k < w_.in_features; ++k) gathered[k] = x[order[k]];
    return gathered;
  }

  template <class Own, class Sums>
  void take_part(Own& own, const char* x, const RowBlock& block, int64_t part, Sums& sums,
                 const Finish& finish) const {
    if constexpr (Own::kStreamRows > 0)
      if (block.rows <= Own::kStreamRows) return stream<Own>(x, block, part, sums, finish);
    if constexpr (Own::kStreamRows < Own::kBlockRows) multiply(own, x, block, part, sums, finish);
  }

  // Takes every parts_-th panel, so that each stream runs on into the next task's.
  template <class Own, class Sums>
  void stream(const char* x, const RowBlock& block, int64_t part, Sums& sums,
              const Finish& finish) const {
    Streams streams{};
    for (int s = 0; s < kStreams; ++s) {
      if (part + s * parts_ < panels_) streams.count = s + 1;
      streams.panels[s] = at(block.matrix, part + (streams.count - 1) * parts_);
      streams.sums[s] = sums[s];
    }
    Own::stream(x, block.rows, shape_, streams);
    for (int s = 0; s < streams.count; ++s) finish(block, part + s * parts_, sums[s]);
  }

  // Takes consecutive panels, a slab at a time.
  template <class Own, class Sums>
  void multiply(Own& own, const char* x, const RowBlock& block, int64_t part, Sums& sums,
                const Finish& finish) const {
    const PanelShape& shape = shape_;
    const int64_t first = panels_ * part / parts_;
    const int64_t panels = panels_ * (part + 1) / parts_ - first;
    for (int64_t k = 0; k < shape.depth; k += slab_) {
      const int64_t end = min(shape.depth, k + slab_);
      for (int64_t p = 0; p < panels; ++p) {
        const char* panel = at(block.matrix, first + p);
        const char* after = p + 1 < panels      ? panel + shape.bytes + shape.offset(k)
                            : end < shape.depth ? at(block.matrix, first) + shape.offset(end)
                                                : start_of(block, first + panels);
        own.multiply(x, block.rows, {shape, panel, k, end}, sums[p], after);
      }
    }
    for (int64_t p = 0; p < panels; ++p) finish(block, first + p, sums[p]);
  }

  template <class Own>
  VK_OUTLINE void stage(const Own&, char* block, StagedRow row, const void* x) const {
    with_half_type(dtype_, [&](auto t) {
      Own::stage(block, row, shape_, static_cast<const decltype(t)*>(x), w_.in_features);
      return kOk;
    });
  }

  // That panel of the block's matrix or, past its end, the first of the next block's.
  const char* start_of(const RowBlock& block, int64_t panel) const {
    const int64_t next = &block - blocks_ + 1;
    return panel < panels_ ? at(block.matrix, panel) : at(blocks_[min(next, count_ - 1)].matrix, 0);
  }

  const WeightArgs& w_;
  const PanelShape shape_;
  const Product& product_;
  const int64_t panels_;  // in each matrix
  const int64_t gathered_bytes_, dtype_, threads_;
  const PerThread<char> staged_;
  RowBlock* const blocks_;
  int64_t count_ = 0, slab_ = 0, parts_ = 0;
};

template <class Own>
const Product* product() {
  static constexpr Product kOwn = {Own::kRowStep, Own::kBlockRows, Own::kStreamRows,
                                   Own::staged_bytes, &Matmul::work<Own>};
  return &kOwn;
}

}  // namespace vk::VK_TIER
