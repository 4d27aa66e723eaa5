// The fused MoE layer: group by expert, gate/up with the activation, down, combine.
#pragma once

#include "core/matmul.h"

namespace vk::VK_TIER {

constexpr int64_t kGateWidth = kPanelWidth / 2;
constexpr int64_t kTokensPerPass = 1024;  // bounds the scratch memory

// The comparisons let NaN through.
VK_INLINE f32v clamped_swiglu(f32v gate, f32v up, float limit, float alpha, float beta,
                              float cubic) {
  gate = min(splat(limit), gate);
  up = max(splat(-limit), min(splat(limit), up));
  f32v z = gate * alpha;
  if (cubic != 0) z *= gate * cubic * gate + 1.0f;
  const f32v e = exp_nonpositive(-magnitude(z));
  return gate * (z < 0.0f ? e : splat(1.0f)) / (e + 1.0f) * (up + beta);
}

// Sorts choices (token * top_k + rank) into rows by expert. Returns the number of blocks.
template <class Product>
int64_t group_by_expert(const int32_t* ids, int64_t choices, int64_t experts, int64_t* cursors,
                        int64_t* choice_of_row, RowBlock* blocks) {
  std::memset(cursors, 0, experts * sizeof(int64_t));
  for (int64_t i = 0; i < choices; ++i)
    if (ids[i] >= 0) ++cursors[ids[i]];
  int64_t count = 0;
  for (int64_t e = 0, row = 0; e < experts; ++e) {
    const int64_t rows = cursors[e];
    count += cut_rows<Product>(blocks + count, e, row, rows);
    cursors[e] = row;
    row += rows;
  }
  for (int64_t i = 0; i < choices; ++i)
    if (ids[i] >= 0) choice_of_row[cursors[ids[i]]++] = i;
  return count;
}

class ExpertsPass {
 public:
  ExpertsPass(const ExpertsArgs& args, int threads)
      : a_(args),
        threads_(threads),
        gate_up_(a_, a_.gate_up, a_.gate_up_panel_bytes,
                 a_.gated ? 2 * round_up(a_.intermediate, kGateWidth) : a_.intermediate, a_.hidden),
        down_(a_, a_.down, a_.down_panel_bytes, a_.hidden, a_.intermediate) {}

  template <class Product>
  int64_t run() {
    const int64_t choices = a_.tokens * a_.top_k, used = min(a_.experts, choices);
    Scratch scratch;
    Matmul<Product> first(gate_up_, a_.dtype, scratch, threads_);
    Matmul<Product> second(down_, a_.dtype, scratch, threads_);
    int64_t* cursors = scratch.take<int64_t>(a_.experts);
    RowBlock* blocks = scratch.take<RowBlock>(choices / Product::kBlockRows + used);
    choice_of_row_ = scratch.take<int64_t>(choices);
    activations_ = scratch.take<uint16_t>(choices * activation_stride());
    outputs_ = scratch.take<float>(choices * output_stride());
    if (!scratch.ok()) return kNoMemory;

    const int64_t count =
        group_by_expert<Product>(a_.ids, choices, a_.experts, cursors, choice_of_row_, blocks);
    first.plan(blocks, count);
    second.plan(blocks, count);
    const bool bf16 = a_.dtype == kBf16;
    parallel(threads_, [&](int thread) {
      first.run(
          thread, [&](int64_t row) { return input(row); },
          [&](const RowBlock& block, int64_t p, const float* sums) {
            if (!a_.gated)
              return bf16 ? square<Bf16>(block, p, sums) : square<Fp16>(block, p, sums);
            bf16 ? activate<Bf16>(block, p, sums) : activate<Fp16>(block, p, sums);
          });
      barrier();
      second.run(
          thread, [&](int64_t row) { return activations_ + row * activation_stride(); },
          [&](const RowBlock& block, int64_t p, const float* sums) { scatter(block, p, sums); });
      barrier();
      share(a_.tokens * down_.panels, [&](int64_t i) {
        const int64_t token = i / down_.panels, panel = i % down_.panels;
        bf16 ? combine<Bf16>(token, panel) : combine<Fp16>(token, panel);
      });
    });
    return kOk;
  }

 private:
  // The extra cache lines keep the rows of a block out of one cache set.
  int64_t activation_stride() const { return round_up(a_.intermediate, kChunk) + kChunk; }
  int64_t output_stride() const { return (down_.panels + 1) * kPanelWidth; }

  const uint16_t* input(int64_t row) const {
    return static_cast<const uint16_t*>(a_.x) + choice_of_row_[row] / a_.top_k * a_.x_stride;
  }

  template <class T>
  VK_OUTLINE void activate(const RowBlock& block, int64_t panel, const float* sums) const {
    const int64_t bias_at = (block.matrix * gate_up_.panels + panel) * kPanelWidth;
    const int64_t stride = activation_stride();
    const float limit = a_.limit, alpha = a_.alpha, beta = a_.beta, cubic = a_.cubic;
    T* to = reinterpret_cast<T*>(activations_) + block.first * stride + panel * kGateWidth;
    for (int64_t r = 0; r < block.rows; ++r, sums += kPanelWidth, to += stride) {
      for (int c = 0; c < kGateWidth; c += kLanes) {
        f32v gate = load(sums + c), up = load(sums + kGateWidth + c);
        if (a_.gate_up_bias) {
          gate += load(a_.gate_up_bias + bias_at + c);
          up += load(a_.gate_up_bias + bias_at + kGateWidth + c);
        }
        store(to + c, clamped_swiglu(gate, up, limit, alpha, beta, cubic));
      }
    }
  }

  template <class T>
  VK_OUTLINE void square(const RowBlock& block, int64_t panel, const float* sums) const {
    const int64_t bias_at = (block.matrix * gate_up_.panels + panel) * kPanelWidth;
    const int64_t stride = activation_stride();
    T* to = reinterpret_cast<T*>(activations_) + block.first * stride + panel * kPanelWidth;
    for (int64_t r = 0; r < block.rows; ++r, sums += kPanelWidth, to += stride) {
      for (int c = 0; c < kPanelWidth; c += kLanes) {
        f32v up = load(sums + c);
        if (a_.gate_up_bias) up += load(a_.gate_up_bias + bias_at + c);
        up = max(f32v{}, up);
        store(to + c, up * up);
      }
    }
  }

  VK_OUTLINE void scatter(const RowBlock& block, int64_t panel, const float* sums) const {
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
  template <class T>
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
  uint16_t* activations_ = nullptr;
  float* outputs_ = nullptr;
};

template <class Product>
int64_t experts(const ExpertsArgs& a, int threads) {
  for (int64_t i = 0; i < a.tokens * a.top_k; ++i)
    if (a.ids[i] < -1 || a.ids[i] >= a.experts) return kBadIndex;
  for (int64_t first = 0; first < a.tokens; first += kTokensPerPass) {
    ExpertsArgs pass = a;
    pass.tokens = min(kTokensPerPass, a.tokens - first);
    pass.x = static_cast<const uint16_t*>(a.x) + first * a.x_stride;
    pass.out = static_cast<uint16_t*>(a.out) + first * a.out_stride;
    pass.ids += first * a.top_k;
    pass.weights += first * a.top_k;
    if (const int64_t status = ExpertsPass(pass, threads).run<Product>()) return status;
  }
  return kOk;
}

}  // namespace vk::VK_TIER
