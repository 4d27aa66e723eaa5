// Attention's two products in fp32, for a few query rows and one segment.
//
// A score sums over the head dimension in ascending order, and an output over positions in
// ascending order (after the lows of uniform values), whichever rows share the tile. Positions that
// a row may not see never enter its sums, so stale or NaN slots do no harm.
#pragma once

#include "ops/attention_softmax.h"

namespace vk::VK_TIER {

constexpr int vectors_for(int rows) { return rows <= 2 || rows * 4 <= kAccumulators ? 4 : 2; }

// For decode_pairs: the codes of one dimension of some vectors of keys.
struct KeyCodes {
  const uint8_t* const* keys;
  int64_t stride, at = 0;

  VK_INLINE void move_to(uint64_t d) { at = d * stride; }
  VK_INLINE const uint8_t* vector(int c) const { return keys[c] + at; }
};

// scores[r][t] = queries[r] . key[t], for at least the positions in `span`.
template <class K, int R>
VK_OUTLINE void score_keys(const float* queries, int64_t padded, const Segment& s, Span span,
                           const void* centroids, float* scores) {
  constexpr int C = vectors_for(R);
  const int64_t last = (span.end - 1) / kLanes * kLanes;
  // A pass takes about a cache line of each of the tile's strips, and kTurn passes a band's worth.
  constexpr int kTurn = kBand / (C * kLanes);
  constexpr int kBytesPerDim = kStrip * K::kBits / 8;
  constexpr int kDims = K::kBits < 8 ? 8 : kCacheLine / kBytesPerDim;
  const int64_t stride = s.key_stride;
  for (int64_t first = span.begin / kStrip * kStrip; first < span.end; first += C * kLanes) {
    const uint8_t *keys[C], *factors[C];
    VK_UNROLL
    for (int c = 0; c < C; ++c) {
      const int64_t t = min(first + c * kLanes, last);
      keys[c] = s.keys[t / kStrip] + t % kStrip * K::kUnit;
      if (c * kLanes % kStrip == 0) s.prefetch_parameters(t);
      factors[c] = s.parameters[t / kStrip] + t % kStrip * kParameterBytes;
    }
    const StripsAhead ahead = s.after_keys(first);
    const int64_t fetched = first % kBand * padded * kBytesPerDim / kBand;
    f32v tile[R][C] = {};
    const auto prefetch = [&](uint64_t d) __attribute__((always_inline)) {
      if (d % (kTurn * kDims) == 0) ahead.prefetch(fetched + d * kBytesPerDim / kTurn);
    };
    if constexpr (K::kPaired) {
      K::template decode_pairs<C>(0, padded, KeyCodes{keys, stride},
                                  [&](uint64_t d, const auto& key) __attribute__((always_inline)) {
                                    prefetch(d);
                                    outer_product(tile, queries + d, padded, key);
                                  });
    } else {
      for (int64_t pass = 0, at = 0; pass < padded; pass += kDims) {
        prefetch(pass);
        VK_UNROLL
        for (int done = 0; done < kDims; done += K::kGroup, at += K::kRows * stride) {
          decltype(K::fetch(nullptr, 0)) group[C];
          VK_UNROLL
          for (int c = 0; c < C; ++c) group[c] = K::fetch(keys[c] + at, stride);
          VK_UNROLL
          for (int i = 0; i < K::kGroup; ++i) {
            f32v key[C];
            VK_UNROLL
            for (int c = 0; c < C; ++c)
              key[c] = K::pick(group[c], i, static_cast<const float*>(centroids));
            outer_product(tile, queries + pass + done + i, padded, key);
          }
        }
      }
    }
    VK_UNROLL
    for (int r = 0; r < R; ++r) {
      VK_UNROLL
      for (int c = 0; c < C; ++c) {
        if (K::kParameters) tile[r][c] *= Plain<Bf16>::decode(factors[c]);
        store(scores + r * kScoreStride + first + c * kLanes, tile[r][c]);
      }
    }
  }
}

VK_OUTLINE inline void scores_to_weights(float* scores, Span span, const Partial& partial) {
  weigh_scores(scores, span, partial, [&](int64_t t, f32v weights) { store(scores + t, weights); });
}

// For values that are code * step + low. Multiplies one row's weights by the steps, so that only
// the codes are left to add, and starts its sums from the weighted lows.
VK_OUTLINE inline void fold_parameters(float* weights, const Segment& s, Span span,
                                       const Partial& partial) {
  f32v lows = {};
  for (int64_t t = span.begin / kLanes * kLanes; t < span.end; t += kLanes) {
    const f32v weight = load(weights + t) * (1 / kUniformGain);
    lows = fma(weight, within(span, t, s.value_parameter(1, t)), lows);
    store(weights + t, weight * s.value_parameter(0, t));
  }
  const f32v total = splat(sum_lanes(lows));
  for (int64_t i = 0; i < partial.dim; i += kLanes) store(partial.sums + i, total);
}

// For decode_pairs: the one-byte codes of consecutive positions' values, from `column` on.
class ValueCodes {
 public:
  VK_INLINE ValueCodes(const Segment& s, uint64_t first, int64_t column)
      : strips_(s.values),
        stride_(s.value_stride),
        column_(column),
        next_(s.value(first) + column) {}

  VK_INLINE void move_to(uint64_t t) {
    at_ = __builtin_expect(t % kStrip == 0, 0) ? strips_[t / kStrip] + column_ : next_;
    next_ = at_ + stride_;
  }

  VK_INLINE const uint8_t* vector(int c) const { return at_ + c * kLanes; }

 private:
  const uint8_t* const* strips_;
  int64_t stride_, column_;
  const uint8_t *next_, *at_ = nullptr;
};

// Adds weights[r][t] * value[t] to R consecutive partials, from `column` on. `span` is in one band.
template <class V, int R, int C = vectors_for(R)>
VK_OUTLINE void add_values(const float* weights, const Segment& s, Span span, float* partials,
                           int64_t padded, int64_t column) {
  constexpr int kBytes = C * kLanes * V::kBits / 8;  // that a pass takes of each token
  // The tokens that are worth at least a line of each strip ahead.
  constexpr int kTurn = kBandStrips * (kBytes > 32 ? 1 : kBytes > 16 ? 2 : 4);
  const int64_t row_stride = Partial::size(padded), stride = s.value_stride;
  const StripsAhead ahead = s.after_values(span.begin);
  for (; column + C * kLanes <= padded; column += C * kLanes) {
    f32v tile[R][C];
    VK_UNROLL
    for (int r = 0; r < R; ++r) {
      VK_UNROLL
      for (int c = 0; c < C; ++c)
        tile[r][c] = load(partials + r * row_stride + column + c * kLanes);
    }
    int64_t fetched = column * kStrip * V::kBits / 8;
    const auto add = [&](uint64_t t, const auto& value) __attribute__((always_inline)) {
      if (t % kTurn == 0) {
        VK_UNROLL
        for (int line = 0; line < kBytes; line += kCacheLine) ahead.prefetch(fetched + line);
        fetched += kBytes * kTurn / kBandStrips;
      }
      outer_product(tile, weights + t, kScoreStride, value);
    };
    if constexpr (V::kPaired && C > 1) {
      V::template decode_pairs<C>(span.begin, span.end, ValueCodes(s, span.begin, column), add);
    } else {
      for (int64_t t = span.begin; t < span.end;) {
        const int64_t end = min(span.end, round_up(t + 1, kStrip));
        for (const uint8_t* values = s.value(t); t < end; ++t, values += stride) {
          f32v value[C];
          VK_UNROLL
          for (int c = 0; c < C; ++c) value[c] = V::along(values, column + c * kLanes);
          add(t, value);
        }
      }
    }
    VK_UNROLL
    for (int r = 0; r < R; ++r) {
      VK_UNROLL
      for (int c = 0; c < C; ++c)
        store(partials + r * row_stride + column + c * kLanes, tile[r][c]);
    }
  }
  if constexpr (C > 1)
    if (column < padded) add_values<V, R, C / 2>(weights, s, span, partials, padded, column);
}

// Fills consecutive partials, which are clear, from the rows' scores in their spans.
template <class V>
void mix_values(int rows, float* scores, const Segment& s, const Span* spans, float* partials,
                int64_t padded) {
  const auto add = [&](int r, int count, Span span) {
    with_constant<kQueryRows>(count, [&](auto n) {
      for (int64_t t = span.begin; t < span.end; t = round_up(t + 1, kBand))
        add_values<V, n.value>(scores + r * kScoreStride, s, band_from(t, span),
                               partials + r * Partial::size(padded), padded, 0);
    });
  };
  const Span shared{spans[rows - 1].begin, spans[0].end};
  for (int r = 0; r < rows; ++r) {
    if (spans[r].empty()) continue;
    const Partial partial{partials + r * Partial::size(padded), padded};
    scores_to_weights(scores + r * kScoreStride, spans[r], partial);
    if (V::kParameters) fold_parameters(scores + r * kScoreStride, s, spans[r], partial);
    add(r, 1, shared.empty() ? spans[r] : Span{spans[r].begin, shared.begin});
  }
  if (shared.empty()) return;
  add(0, rows, shared);
  for (int r = 0; r < rows; ++r) add(r, 1, {shared.end, spans[r].end});
}

}  // namespace vk::VK_TIER
