// The fused MoE layer: group by expert, gate/up with the activation, down, combine.
#pragma once

#include "core/matmul.h"

namespace vk::VK_TIER {

constexpr int64_t kGateWidth = kPanelWidth / 2;
constexpr int64_t kTokensPerPass = 1024;  // bounds the scratch memory

VK_INLINE f32v silu(f32v x) {
  const f32v e = exp_nonpositive(x < 0.0f ? x : -x);
  return x * (x < 0.0f ? e : splat(1.0f)) / (e + 1.0f);
}

// Sorts choices (token * top_k + rank) by expert. Each expert's rows start on a tile boundary of
// `choice_of_row`, so that row numbers also address the staged activations. Returns the number of
// blocks.
inline int64_t group_by_expert(const int32_t* ids, int64_t choices, int64_t experts,
                               int64_t* cursors, int64_t* choice_of_row, RowBlock* blocks) {
  std::memset(cursors, 0, experts * sizeof(int64_t));
  for (int64_t i = 0; i < choices; ++i)
    if (ids[i] >= 0) ++cursors[ids[i]];
  int64_t count = 0;
  for (int64_t e = 0, row = 0; e < experts; ++e) {
    const int64_t rows = cursors[e];
    count += cut_rows(blocks + count, e, row, rows);
    cursors[e] = row;
    row += round_up(rows, kTileRows);
  }
  for (int64_t i = 0; i < choices; ++i)
    if (ids[i] >= 0) choice_of_row[cursors[ids[i]]++] = i;
  return count;
}

template <class T>
class ExpertsPass {
 public:
  ExpertsPass(const ExpertsArgs& args, int threads)
      : a_(args),
        threads_(threads),
        gate_up_(a_.gate_up, 2 * round_up(a_.intermediate, kChunk), a_.hidden),
        down_(a_.down, a_.hidden, a_.intermediate) {}

  int64_t run() {
    const int64_t choices = a_.tokens * a_.top_k, used = min(a_.experts, choices);
    const int64_t rows = choices + used * kTileRows;
    Scratch scratch;
    Matmul<W> first(gate_up_, scratch, threads_), second(down_, scratch, threads_);
    int64_t* cursors = scratch.take<int64_t>(a_.experts);
    RowBlock* blocks = scratch.take<RowBlock>(choices / kBlockRows + used);
    const auto inputs = scratch.take_per_thread<Staged>(kBlockRows * gate_up_.depth, threads_);
    choice_of_row_ = scratch.take<int64_t>(rows);
    activations_ = scratch.take<Staged>(rows * down_.depth);
    outputs_ = scratch.take<float>(choices * output_stride());
    if (!scratch.ok()) return kNoMemory;

    const int64_t count =
        group_by_expert(a_.ids, choices, a_.experts, cursors, choice_of_row_, blocks);
    first.plan(blocks, count);
    second.plan(blocks, count);
    parallel(threads_, [&](int thread) {
      first.run(
          thread, [&](const RowBlock& block) { return gather(block, inputs[thread]); },
          [&](const RowBlock& block, int64_t p, const float* sums) { activate(block, p, sums); });
      barrier();
      second.run(
          thread, [&](const RowBlock& block) { return activations_ + block.first * down_.depth; },
          [&](const RowBlock& block, int64_t p, const float* sums) { scatter(block, p, sums); });
      barrier();
      share(a_.tokens * down_.panels,
            [&](int64_t i) { combine(i / down_.panels, i % down_.panels); });
    });
    return kOk;
  }

 private:
  using W = Weights<T>;
  using Staged = typename W::Staged;

  // The extra panel keeps the rows of a block out of one cache set.
  int64_t output_stride() const { return (down_.panels + 1) * kPanelWidth; }

  const Staged* gather(const RowBlock& block, Staged* staged) const {
    for (int64_t r = 0; r < block.rows; ++r) {
      const int64_t token = choice_of_row_[block.first + r] / a_.top_k;
      stage_row(staged, r, gate_up_.depth, static_cast<const T*>(a_.x) + token * a_.x_stride,
                a_.hidden);
    }
    return staged;
  }

  void activate(const RowBlock& block, int64_t panel, const float* sums) const {
    const int64_t bias_at = (block.matrix * gate_up_.panels + panel) * kPanelWidth;
    const int64_t first = panel * kGateWidth;
    for (int64_t r = 0; r < block.rows; ++r, sums += kPanelWidth) {
      Staged* to = activations_ + staged_offset(block.first + r, first, down_.depth);
      for (int c = 0; c < kGateWidth; c += kLanes) {
        f32v gate = load(sums + c), up = load(sums + kGateWidth + c);
        if (a_.gate_up_bias) {
          gate += load(a_.gate_up_bias + bias_at + c);
          up += load(a_.gate_up_bias + bias_at + kGateWidth + c);
        }
        store(to + c, round_to<T>(silu(gate) * up));
      }
    }
  }

  void scatter(const RowBlock& block, int64_t panel, const float* sums) const {
    const int64_t bias_at = (block.matrix * down_.panels + panel) * kPanelWidth;
    for (int64_t r = 0; r < block.rows; ++r, sums += kPanelWidth) {
      float* to =
          outputs_ + choice_of_row_[block.first + r] * output_stride() + panel * kPanelWidth;
      for (int c = 0; c < kPanelWidth; c += kLanes) {
        f32v y = load(sums + c);
        if (a_.down_bias) y += load(a_.down_bias + bias_at + c);
        store(to + c, y);
      }
    }
  }

  // Adds a token's experts in the order it chose them.
  void combine(int64_t token, int64_t panel) const {
    const int64_t first = panel * kPanelWidth;
    f32v total[kPanelVectors] = {};
    for (int64_t i = token * a_.top_k; i < (token + 1) * a_.top_k; ++i) {
      if (a_.ids[i] < 0) continue;
      const float* y = outputs_ + i * output_stride() + first;
      for (int v = 0; v < kPanelVectors; ++v)
        total[v] = fma(splat(a_.weights[i]), load(y + v * kLanes), total[v]);
    }
    T* out = static_cast<T*>(a_.out) + token * a_.out_stride + first;
    for (int v = 0; v < kPanelVectors; ++v)
      store(out + v * kLanes, total[v], a_.hidden - first - v * kLanes);
  }

  const ExpertsArgs a_;
  const int threads_;
  const Matrices gate_up_, down_;
  int64_t* choice_of_row_ = nullptr;
  Staged* activations_ = nullptr;
  float* outputs_ = nullptr;
};

template <class T>
int64_t experts(const ExpertsArgs& a, int threads) {
  for (int64_t i = 0; i < a.tokens * a.top_k; ++i)
    if (a.ids[i] < -1 || a.ids[i] >= a.experts) return kBadIndex;
  for (int64_t first = 0; first < a.tokens; first += kTokensPerPass) {
    ExpertsArgs pass = a;
    pass.tokens = min(kTokensPerPass, a.tokens - first);
    pass.x = static_cast<const T*>(a.x) + first * a.x_stride;
    pass.out = static_cast<T*>(a.out) + first * a.out_stride;
    pass.ids += first * a.top_k;
    pass.weights += first * a.top_k;
    if (const int64_t status = ExpertsPass<T>(pass, threads).run()) return status;
  }
  return kOk;
}

}  // namespace vk::VK_TIER
