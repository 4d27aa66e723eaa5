// The fused MoE layer: group by expert, gate/up with the activation, down, combine.
#pragma once

#include "core/products.h"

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

class ExpertsPass {
 public:
  ExpertsPass(const ExpertsArgs& args, int threads) : a_(args), threads_(threads) {}

  int64_t run() {
    const int64_t choices = a_.tokens * a_.top_k, panels = a_.down->out_features / kPanelWidth;
    const WeightArgs& gates = a_.gate ? *a_.gate : *a_.up;
    const WeightArgs* const all[] = {&gates, a_.up, a_.down};
    for (const WeightArgs* weights : all)
      if (!product_for(*weights, a_.dtype)) return kBadIndex;
    Scratch scratch;
    const auto matmul = [&](const WeightArgs& weights) {
      return Matmul(weights, *product_for(weights, a_.dtype), a_.dtype, choices,
                    min(a_.experts, choices), scratch, threads_);
    };
    Matmul gate = matmul(gates), up = matmul(*a_.up), down = matmul(*a_.down);
    int64_t* cursors = scratch.take<int64_t>(a_.experts);
    choice_of_row_ = scratch.take<int64_t>(choices);
    activations_ = scratch.take<uint16_t>(choices * activation_stride());
    outputs_ = scratch.take<float>(choices * output_stride());
    gates_ = scratch.take<float>(a_.gate ? choices * activation_stride() : 1);
    if (!scratch.ok()) return kNoMemory;

    group_by_expert(cursors, [&](int64_t expert, int64_t first, int64_t rows) {
      if (a_.gate) gate.add(expert, first, rows);
      up.add(expert, first, rows);
      down.add(expert, first, rows);
    });
    const bool bf16 = a_.dtype == kBf16;
    const auto token_of = [&](int64_t row) { return input(row); };
    if (a_.gate)
      gate.run(token_of,
               [&](const RowBlock& block, int64_t p, const float* sums) { keep(block, p, sums); });
    up.run(token_of, [&](const RowBlock& block, int64_t p, const float* sums) {
      if (!a_.gated) return bf16 ? square<Bf16>(block, p, sums) : square<Fp16>(block, p, sums);
      bf16 ? activate<Bf16>(block, p, sums) : activate<Fp16>(block, p, sums);
    });
    down.run([&](int64_t row) { return activations_ + row * activation_stride(); },
             [&](const RowBlock& block, int64_t p, const float* sums) { scatter(block, p, sums); });
    parallel_for(a_.tokens * panels, a_.top_k * kPanelWidth, threads_, [&](int64_t i, int) {
      const int64_t token = i / panels, panel = i % panels;
      bf16 ? combine<Bf16>(token, panel) : combine<Fp16>(token, panel);
    });
    return kOk;
  }

 private:
  // The extra cache lines keep the rows of a block out of one cache set.
  int64_t activation_stride() const { return round_up(a_.intermediate, kChunk) + kChunk; }
  int64_t output_stride() const { return a_.down->out_features + kPanelWidth; }

  const uint16_t* input(int64_t row) const {
    return static_cast<const uint16_t*>(a_.x) + choice_of_row_[row] / a_.top_k * a_.x_stride;
  }

  // Sorts choices (token * top_k + rank) into rows by expert, and tells `take` each one's rows.
  template <class Take>
  void group_by_expert(int64_t* cursors, Take take) {
    const int64_t choices = a_.tokens * a_.top_k;
    std::memset(cursors, 0, a_.experts * sizeof(int64_t));
    for (int64_t i = 0; i < choices; ++i)
      if (a_.ids[i] >= 0) ++cursors[a_.ids[i]];
    for (int64_t e = 0, row = 0; e < a_.experts; ++e) {
      const int64_t rows = cursors[e];
      take(e, row, rows);
      cursors[e] = row;
      row += rows;
    }
    for (int64_t i = 0; i < choices; ++i)
      if (a_.ids[i] >= 0) choice_of_row_[cursors[a_.ids[i]]++] = i;
  }

  // A panel's sums, with any biases.
  struct Biased {
    const float *sums, *biases;

    Biased(const float* own, const float* all, const WeightArgs& w, const RowBlock& block,
           int64_t panel)
        : sums(own),
          biases(all ? all + block.matrix * w.out_features + panel * kPanelWidth : all) {}

    VK_INLINE f32v at(int64_t row, int column) const {
      const f32v y = load(sums + row * kPanelWidth + column);
      return biases ? y + load(biases + column) : y;
    }
  };

  VK_OUTLINE void keep(const RowBlock& block, int64_t panel, const float* sums) const {
    const Biased gate(sums, a_.gate_bias, *a_.gate, block, panel);
    float* to = gates_ + block.first * activation_stride() + panel * kPanelWidth;
    for (int64_t r = 0; r < block.rows; ++r, to += activation_stride())
      for (int c = 0; c < kPanelWidth; c += kLanes) store(to + c, gate.at(r, c));
  }

  template <class T>
  VK_OUTLINE void activate(const RowBlock& block, int64_t panel, const float* sums) const {
    const Biased y(sums, a_.up_bias, *a_.up, block, panel);
    const bool apart = a_.gate;
    const int64_t stride = activation_stride(), width = apart ? kPanelWidth : kGateWidth;
    const float limit = a_.limit, alpha = a_.alpha, beta = a_.beta, cubic = a_.cubic;
    T* const to = reinterpret_cast<T*>(activations_);
    for (int64_t r = 0, at = block.first * stride + panel * width; r < block.rows;
         ++r, at += stride) {
      for (int c = 0; c < width; c += kLanes) {
        const f32v gate = apart ? load(gates_ + at + c) : y.at(r, c);
        const f32v up = y.at(r, kPanelWidth - width + c);
        store(to + at + c, clamped_swiglu(gate, up, limit, alpha, beta, cubic));
      }
    }
  }

  template <class T>
  VK_OUTLINE void square(const RowBlock& block, int64_t panel, const float* sums) const {
    const Biased y(sums, a_.up_bias, *a_.up, block, panel);
    const int64_t stride = activation_stride();
    T* to = reinterpret_cast<T*>(activations_) + block.first * stride + panel * kPanelWidth;
    for (int64_t r = 0; r < block.rows; ++r, to += stride) {
      for (int c = 0; c < kPanelWidth; c += kLanes) {
        const f32v up = max(f32v{}, y.at(r, c));
        store(to + c, up * up);
      }
    }
  }

  VK_OUTLINE void scatter(const RowBlock& block, int64_t panel, const float* sums) const {
    const Biased y(sums, a_.down_bias, *a_.down, block, panel);
    for (int64_t r = 0; r < block.rows; ++r) {
      float* to =
          outputs_ + choice_of_row_[block.first + r] * output_stride() + panel * kPanelWidth;
      for (int c = 0; c < kPanelWidth; c += kLanes) store(to + c, y.at(r, c));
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
  int64_t* choice_of_row_ = nullptr;
  uint16_t* activations_ = nullptr;
  float *gates_ = nullptr, *outputs_ = nullptr;
};

inline int64_t experts(const ExpertsArgs& a, int threads) {
  for (int64_t i = 0; i < a.tokens * a.top_k; ++i)
    if (a.ids[i] < -1 || a.ids[i] >= a.experts) return kBadIndex;
  for (int64_t first = 0; first < a.tokens; first += kTokensPerPass) {
    ExpertsArgs pass = a;
    pass.tokens = min(kTokensPerPass, a.tokens - first);
    pass.x = static_cast<const uint16_t*>(a.x) + first * a.x_stride;
    pass.out = static_cast<uint16_t*>(a.out) + first * a.out_stride;
    pass.ids += first * a.top_k;
    pass.weights += first * a.top_k;
    if (const int64_t status = ExpertsPass(pass, threads).run()) return status;
  }
  return kOk;
}

}  // namespace vk::VK_TIER
