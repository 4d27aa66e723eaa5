// Mamba-2's scan. A task takes one head of one sequence through its tokens in order, so each value
// is the same chain of multiply-adds however the work is divided or chunked.
//
// No element of a state depends on another. So a patch of them stays in registers through a tile of
// tokens, and adds its part to each token's output. The norm spans heads, and is a second pass.
#pragma once

#include "ops/recurrent.h"
#include "ops/rms_norm.h"

namespace vk::VK_TIER {

template <class T>
class ScanHead {
  // A patch takes half of the registers.
  static constexpr int kRows = kRegisters / 4, kVectors = 2;
  static constexpr int64_t kColumns = kVectors * kLanes;
  static constexpr int64_t kTile = 32;
  static constexpr int64_t kBytesAhead = 4096;

  // A token's b and then its c. The padding spreads the tokens over the sets of the cache.
  static int64_t pitch(const SelectiveScanArgs& a) {
    return 2 * a.state_dim + kCacheLine / sizeof(float);
  }

 public:
  static int64_t scratch_floats(const SelectiveScanArgs& a) {
    return kTile * (2 * round_up(a.head_dim, kColumns) + pitch(a)) + a.state_dim * a.head_dim;
  }

  ScanHead(const SelectiveScanArgs& a, int64_t head, float* scratch)
      : a_(a),
        head_(head),
        width_(round_up(a.head_dim, kColumns)),
        inputs_(scratch),
        outputs_(inputs_ + kTile * width_),
        factors_(outputs_ + kTile * width_),
        spare_(factors_ + kTile * pitch(a)) {}

  // gated: [tokens][heads][head_dim].
  void run(int64_t slot, int64_t first, int64_t end, float* gated) {
    if (slot < 0) std::memset(spare_, 0, a_.state_dim * a_.head_dim * sizeof(float));
    const float* from = slot < 0 ? spare_ : state(slot);
    for (; first < end; first += kTile) {
      const int64_t count = min(kTile, end - first);
      find_steps(first, count);
      for (int64_t t = 0; t < count; ++t) prepare(first + t, t);
      if (!targets_[count - 1]) targets_[count - 1] = spare_;
      int64_t row = 0;
      for (; row + kRows <= a_.state_dim; row += kRows) advance_rows<kRows>(from, row, count);
      for (; row < a_.state_dim; ++row) advance_rows<1>(from, row, count);
      for (int64_t t = 0; t < count; ++t) finish(first + t, t, gated);
      from = targets_[count - 1];
    }
  }

 private:
  float* state(int64_t slot) const {
    return a_.states + slot * a_.state_stride + head_ * a_.state_dim * a_.head_dim;
  }

  static const T* at(const void* tensor, int64_t offset) {
    return static_cast<const T*>(tensor) + offset;
  }

  // With a token in each lane.
  void find_steps(int64_t first, int64_t count) {
    T raw[kTile];
    for (int64_t t = 0; t < count; ++t) raw[t] = *at(a_.dt, (first + t) * a_.dt_stride + head_);
    const f32v least = splat(a_.min_step), most = splat(a_.max_step);
    const float speed = __builtin_expf(a_.a_log[head_]);
    for (int64_t t = 0; t < count; t += kLanes) {
      f32v step = softplus(load(raw + t, count - t) + a_.dt_bias[head_]);
      step = step < least ? least : step > most ? most : step;
      store(steps_ + t, step);
      store(decays_ + t, decay_by(speed * step));
    }
  }

  // Puts a token at place t of the tile.
  void prepare(int64_t token, int64_t t) {
    const int64_t dim = a_.state_dim, group = head_ / (a_.heads / a_.groups);
    const T* x = at(a_.x, token * a_.x_stride + head_ * a_.head_dim);
    for (int64_t i = 0; i < width_; i += kLanes) {
      const f32v v = load(x + i, a_.head_dim - i);
      store(inputs_ + t * width_ + i, v * steps_[t]);
      store(outputs_ + t * width_ + i, v * a_.d[head_]);
    }
    const T* b = at(a_.b, token * a_.b_stride + group * dim);
    const T* c = at(a_.c, token * a_.c_stride + group * dim);
    float* factors = factors_ + t * pitch(a_);
    for (int64_t i = 0; i < dim; i += kLanes) {
      store(factors + i, load(b + i, dim - i), dim - i);
      store(factors + dim + i, load(c + i, dim - i), dim - i);
    }
    targets_[t] = a_.saves[token] < 0 ? nullptr : state(a_.saves[token]);
    fetch(a_.z, (token * a_.z_stride + head_ * a_.head_dim) * sizeof(T));
  }

  template <int kHeight>
  void advance_rows(const float* from, int64_t row, int64_t count) const {
    int64_t column = 0;
    for (; column + kColumns <= a_.head_dim; column += kColumns)
      advance<kHeight>(from, row, column, kColumns, count);
    if (column < a_.head_dim) advance<kHeight>(from, row, column, a_.head_dim - column, count);
  }

  // Takes one patch through the tile. It has `left` columns.
  template <int kHeight>
  VK_INLINE void advance(const float* from, int64_t row, int64_t column, int64_t left,
                         int64_t count) const {
    const int64_t dim = a_.head_dim, corner = row * dim + column, width = width_, next = pitch(a_);
    f32v patch[kHeight][kVectors];
    VK_UNROLL
    for (int r = 0; r < kHeight; ++r) {
      VK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const float* part = from + corner + r * dim + v * kLanes;
        patch[r][v] = load(part, left - v * kLanes);
        if (v * sizeof(f32v) % kCacheLine == 0) fetch(part, kBytesAhead);
      }
    }
    const float *b = factors_ + row, *c = b + a_.state_dim, *input = inputs_ + column;
    float* output = outputs_ + column;
    for (int64_t t = 0; t < count; ++t, b += next, c += next, input += width, output += width) {
      const f32v decay = splat(decays_[t]);
      f32v x[kVectors], sums[kVectors];
      VK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        x[v] = load(input + v * kLanes);
        sums[v] = load(output + v * kLanes);
      }
      VK_UNROLL
      for (int r = 0; r < kHeight; ++r) {
        VK_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          patch[r][v] = fma(splat(b[r]), x[v], decay * patch[r][v]);
          sums[v] = fma(splat(c[r]), patch[r][v], sums[v]);
        }
      }
      VK_UNROLL
      for (int v = 0; v < kVectors; ++v) store(output + v * kLanes, sums[v]);
      float* const to = targets_[t];
      if (!to) continue;
      VK_UNROLL
      for (int r = 0; r < kHeight; ++r) {
        VK_UNROLL
        for (int v = 0; v < kVectors; ++v)
          store(to + corner + r * dim + v * kLanes, patch[r][v], left - v * kLanes);
      }
    }
  }

  void finish(int64_t token, int64_t t, float* gated) const {
    const int64_t dim = a_.head_dim;
    const T* z = at(a_.z, token * a_.z_stride + head_ * dim);
    float* out = gated + (token * a_.heads + head_) * dim;
    for (int64_t i = 0; i < dim; i += kLanes)
      store(out + i, load(outputs_ + t * width_ + i) * silu(load(z + i, dim - i)), dim - i);
  }

  const SelectiveScanArgs& a_;
  const int64_t head_, width_;  // the width is of whole patches
  float* const inputs_;         // [kTile][width]: x times the step
  float* const outputs_;        // [kTile][width]
  float* const factors_;        // [kTile][pitch]
  float* const spare_;          // holds the state after a tile whose last token saves nothing
  float steps_[kTile], decays_[kTile];
  float* targets_[kTile];  // where each token leaves the state, or null
};

template <class T>
int64_t selective_scan(const SelectiveScanArgs& a, int threads) {
  Scratch scratch;
  float* gated = scratch.take<float>(a.tokens * a.heads * a.head_dim);
  const auto scan = [&](int64_t head, float* floats, int64_t slot, int64_t first, int64_t end) {
    ScanHead<T>(a, head, floats).run(slot, first, end, gated);
  };
  const int64_t status =
      for_each_head(a, a.heads, scratch, ScanHead<T>::scratch_floats(a), threads, scan);
  if (status != kOk) return status;

  const int64_t width = a.heads / a.groups * a.head_dim;
  parallel_for(a.tokens * a.groups, width, threads, [&](int64_t row, int) {
    const int64_t offset = row % a.groups * width;
    T* out = static_cast<T*>(a.out) + row / a.groups * a.out_stride + offset;
    normalize(gated + row * width, a.weight + offset, out, width, a.eps);
  });
  return kOk;
}

}  // namespace vk::VK_TIER
