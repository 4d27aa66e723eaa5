// The gated delta rule. A task takes one head of one sequence through its tokens in order, so each
// value is the same chain of multiply-adds however the work is divided or chunked.
//
// The columns of a state do not meet until the norm. So a strip of them, small enough for the L1
// cache, goes through a tile of tokens before the next strip does. A token makes one pass over the
// strip, which updates it, and reads it with both this token's query and the next token's key.
#pragma once

#include "ops/recurrent.h"
#include "ops/rms_norm.h"

namespace vk::VK_TIER {

template <class T>
class DeltaHead {
  // With two sums for each vector, this hides the latency of a multiply-add.
  static constexpr int kVectors = 2;
  static constexpr int64_t kStrip = kVectors * kLanes;
  // A pass that only reads has one sum for each vector, and so takes several strips.
  static constexpr int kStripsRead = 4;
  static constexpr int64_t kTile = 32;
  static constexpr float kUnitEps = 1e-6f;

  // A head's state: row by row in a slot, and strip by strip in scratch. The rows of a slot's strip
  // would fall into few sets of the cache.
  struct State {
    float* data;
    int64_t row_stride, strip_stride;
    float* strip(int64_t column) const { return data + column / kStrip * strip_stride; }
  };

 public:
  static int64_t scratch_floats(const DeltaRuleArgs& a) {
    return (a.key_dim + kTile + 1) * round_up(a.value_dim, kStrip) + 2 * kTile * a.key_dim;
  }

  DeltaHead(const DeltaRuleArgs& a, int64_t head, float* scratch)
      : a_(a),
        head_(head),
        key_offset_(head / (a.value_heads / a.key_heads) * a.key_dim),
        width_(round_up(a.value_dim, kStrip)),
        spare_(scratch),
        recalled_(spare_ + a.key_dim * width_),
        outputs_(recalled_ + width_),
        queries_(outputs_ + kTile * width_),
        keys_(queries_ + kTile * a.key_dim) {}

  // The state moves from slot to slot, and is in scratch after a token that saves nothing.
  void run(int64_t slot, int64_t first, int64_t end) {
    if (slot < 0) std::memset(spare_, 0, a_.key_dim * width_ * sizeof(float));
    for (; first < end; first += kTile) {
      const int64_t count = min(kTile, end - first);
      for (int64_t t = 0; t < count; ++t) prepare(first + t, t);
      recall(state(slot));
      int64_t column = 0;
      for (; column + kStrip <= a_.value_dim; column += kStrip)
        advance<true>(slot, first, count, column);
      if (column < a_.value_dim) advance<false>(slot, first, count, column);
      for (int64_t t = 0; t < count; ++t) finish(first + t, outputs_ + t * width_);
      slot = a_.saves[first + count - 1];
    }
  }

 private:
  State state(int64_t slot) const {
    if (slot < 0) return {spare_, kStrip, a_.key_dim * kStrip};
    float* data = a_.states + slot * a_.state_stride + head_ * a_.key_dim * a_.value_dim;
    return {data, a_.value_dim, kStrip};
  }

  static const T* at(const void* tensor, int64_t offset) {
    return static_cast<const T*>(tensor) + offset;
  }

  // Puts a token's query, key and gates at place t of the tile.
  void prepare(int64_t token, int64_t t) {
    const int64_t dim = a_.key_dim;
    to_length(at(a_.query, token * a_.query_stride + key_offset_), queries_ + t * dim,
              1.0f / __builtin_sqrtf(dim));
    to_length(at(a_.key, token * a_.key_stride + key_offset_), keys_ + t * dim, 1.0f);
    const float x = load(at(a_.a, token * a_.a_stride + head_), 1)[0] + a_.dt_bias[head_];
    decays_[t] = decay_by(__builtin_expf(a_.a_log[head_]) * softplus(splat(x)))[0];
    rates_[t] = sigmoid(load(at(a_.b, token * a_.b_stride + head_), 1))[0];
  }

  void to_length(const T* x, float* out, float length) const {
    const int64_t dim = a_.key_dim;
    f32v squares = {};
    for (int64_t i = 0; i < dim; i += kLanes) {
      const f32v v = load(x + i, dim - i);
      squares = fma(v, v, squares);
    }
    const float factor = length / __builtin_sqrtf(sum_lanes(squares) + kUnitEps);
    for (int64_t i = 0; i < dim; i += kLanes)
      store(out + i, load(x + i, dim - i) * factor, dim - i);
  }

  // Reads the state with the tile's first key, to the same bits as `step` would.
  void recall(const State& from) const {
    constexpr int64_t kWide = kStripsRead * kStrip;
    int64_t column = 0;
    for (; column + kWide <= a_.value_dim; column += kWide)
      recall_strips<kStripsRead>(from, column, kWide);
    for (; column < a_.value_dim; column += kStrip)
      recall_strips<1>(from, column, a_.value_dim - column);
  }

  template <int kStrips>
  VK_INLINE void recall_strips(const State& from, int64_t column, int64_t left) const {
    f32v sums[kStrips * kVectors] = {};
    const float* row = from.strip(column);
    for (int64_t i = 0; i < a_.key_dim; ++i, row += from.row_stride) {
      const f32v key = splat(keys_[i]);
      VK_UNROLL
      for (int c = 0; c < kStrips * kVectors; ++c) {
        const float* part = row + c / kVectors * from.strip_stride + c % kVectors * kLanes;
        sums[c] = fma(key, load(part, left - c * kLanes), sums[c]);
      }
    }
    VK_UNROLL
    for (int c = 0; c < kStrips * kVectors; ++c) store(recalled_ + column + c * kLanes, sums[c]);
  }

  // Takes one strip through the tile.
  template <bool kWhole>
  void advance(int64_t slot, int64_t first, int64_t count, int64_t column) const {
    const int64_t left = kWhole ? kStrip : a_.value_dim - column;
    State from = state(slot);
    for (int64_t t = 0; t < count; ++t) {
      const State to = state(a_.saves[first + t]);
      if (t + 1 < count) {
        fetch_inputs(first + t, column);
        step<false>(from, to, first + t, t, column, left);
      } else {
        step<true>(from, to, first + t, t, column, left);
      }
      from = to;
    }
  }

  // A head's part of one row is too far from the next for the hardware to foresee.
  VK_INLINE void fetch_inputs(int64_t token, int64_t column) const {
    const int64_t keys = key_offset_ + column, values = head_ * a_.value_dim + column;
    fetch(a_.query, ((token + kTile) * a_.query_stride + keys) * sizeof(T));
    fetch(a_.key, ((token + kTile) * a_.key_stride + keys) * sizeof(T));
    fetch(a_.value, ((token + kTile) * a_.value_stride + values) * sizeof(T));
    fetch(a_.z, (token * a_.z_stride + values) * sizeof(T));
    fetch(a_.out, (token * a_.out_stride + values) * sizeof(T));
  }

  // The last token of a tile has no next key. It fetches the next head's state instead, since a
  // decode would otherwise wait for memory and compute in turns.
  template <bool kLast>
  VK_INLINE void step(const State& from, const State& to, int64_t token, int64_t t, int64_t column,
                      int64_t left) const {
    const int64_t dim = a_.key_dim, from_stride = from.row_stride, to_stride = to.row_stride;
    const T* value = at(a_.value, token * a_.value_stride + head_ * a_.value_dim + column);
    const float *query = queries_ + t * dim, *key = keys_ + t * dim;
    const f32v decay = splat(decays_[t]);
    f32v change[kVectors], output[kVectors] = {}, recalled[kVectors] = {};
    VK_UNROLL
    for (int c = 0; c < kVectors; ++c) {
      const f32v held = decay * load(recalled_ + column + c * kLanes);
      change[c] = (load(value + c * kLanes, left - c * kLanes) - held) * rates_[t];
    }
    const float* before = from.strip(column);
    float* after = to.strip(column);
    const int64_t ahead = (a_.value_dim + column) * dim * sizeof(float);
#pragma GCC unroll 2
    for (int64_t i = 0; i < dim; ++i, before += from_stride, after += to_stride) {
      const f32v k = splat(key[i]), q = splat(query[i]), next = kLast ? k : splat(key[dim + i]);
      VK_UNROLL
      for (int c = 0; c < kVectors; ++c) {
        const f32v s = fma(k, change[c], decay * load(before + c * kLanes, left - c * kLanes));
        store(after + c * kLanes, s, left - c * kLanes);
        output[c] = fma(q, s, output[c]);
        if (!kLast) recalled[c] = fma(next, s, recalled[c]);
        if (kLast && c * sizeof(f32v) % kCacheLine == 0)
          fetch(from.data, ahead + (i * kVectors + c) * sizeof(f32v));
      }
    }
    VK_UNROLL
    for (int c = 0; c < kVectors; ++c) {
      store(outputs_ + t * width_ + column + c * kLanes, output[c]);
      if (!kLast) store(recalled_ + column + c * kLanes, recalled[c]);
    }
  }

  void finish(int64_t token, float* output) const {
    const int64_t dim = a_.value_dim;
    const T* z = at(a_.z, token * a_.z_stride + head_ * dim);
    T* out = static_cast<T*>(a_.out) + token * a_.out_stride + head_ * dim;
    normalize(output, a_.weight, output, dim, a_.eps);
    for (int64_t i = 0; i < dim; i += kLanes)
      store(out + i, load(output + i) * silu(load(z + i, dim - i)), dim - i);
  }

  const DeltaRuleArgs& a_;
  const int64_t head_, key_offset_, width_;  // the width is of whole strips
  float* const spare_;
  float* const recalled_;  // [width]: the state, read with the next token's key
  float* const outputs_;   // [kTile][width]
  float* const queries_;   // [kTile][key_dim]
  float* const keys_;
  float decays_[kTile], rates_[kTile];
};

template <class T>
int64_t delta_rule(const DeltaRuleArgs& a, int threads) {
  Scratch scratch;
  const auto run = [&](int64_t head, float* floats, int64_t slot, int64_t first, int64_t end) {
    DeltaHead<T>(a, head, floats).run(slot, first, end);
  };
  return for_each_head(a, a.value_heads, scratch, DeltaHead<T>::scratch_floats(a), threads, run);
}

}  // namespace vk::VK_TIER
