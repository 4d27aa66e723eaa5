// The arithmetic of attention: a few query rows against one segment, and the merging of segments.
//
// A score sums over the head dimension in ascending order, and an output over positions in
// ascending order (after the lows of uniform values), whichever rows share the tile. Positions that
// a row may not see never enter its sums, so stale or NaN slots do no harm.
#pragma once

#include "ops/attention_pages.h"
#include "runtime.h"

namespace vk::VK_TIER {

constexpr int kQueryRows = 6;
constexpr int64_t kScoreStride = kSegment + 4 * kLanes;  // room for the last tile to overhang

constexpr int vectors_for(int rows) { return rows <= 2 || rows * 4 <= kAccumulators ? 4 : 2; }

// A row's softmax over some positions, as floats: the values weighted by exp(score - peak), then
// peak, then the total of the weights.
struct Partial {
  float* sums;
  int64_t dim;  // padded

  static int64_t size(int64_t dim) { return dim + kStrip; }
  float& peak() const { return sums[dim]; }
  float& total() const { return sums[dim + 1]; }

  void clear() const {
    std::memset(sums, 0, size(dim) * sizeof(float));
    peak() = -kInfinity;
  }

  // Takes in the next segment. Merging into a cleared partial copies it exactly.
  void merge(const Partial& next) const {
    if (next.total() == 0) return;
    const float top = peak() > next.peak() ? peak() : next.peak();
    const float mine = exp_nonpositive(peak() - top), theirs = exp_nonpositive(next.peak() - top);
    for (int64_t i = 0; i < dim; i += kLanes)
      store(sums + i, load(sums + i) * mine + load(next.sums + i) * theirs);
    total() = total() * mine + next.total() * theirs;
    peak() = top;
  }
};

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
                           const float* centroids, float* scores) {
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
      keys[c] = s.keys[t / kStrip] + t % kStrip * unit_bytes(K::kBits);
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
            for (int c = 0; c < C; ++c) key[c] = K::pick(group[c], i, centroids);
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

// Turns one row's scores in `span` into weights, and records their peak and total.
VK_OUTLINE inline void weigh_scores(float* scores, Span span, const Partial& partial) {
  const int64_t begin = span.begin / kLanes * kLanes, end = round_up(span.end, kLanes);
  for (int64_t t = begin; t < span.begin; ++t) scores[t] = -kInfinity;
  for (int64_t t = span.end; t < end; ++t) scores[t] = -kInfinity;
  f32v peaks = splat(-__FLT_MAX__), totals = {};  // finite, so that scores of -inf weigh nothing
  for (int64_t t = begin; t < end; t += kLanes) peaks = max(load(scores + t), peaks);
  const float peak = max_lanes(peaks);
  for (int64_t t = begin; t < end; t += kLanes) {
    const f32v weights = exp_nonpositive(load(scores + t) - peak);
    store(scores + t, weights);
    totals += weights;
  }
  partial.peak() = peak;
  partial.total() = sum_lanes(totals);
}

// For values that are code * step + low. Multiplies one row's weights by the steps, so that only
// the codes are left to add, and starts its sums from the weighted lows.
VK_OUTLINE inline void fold_parameters(float* weights, const Segment& s, Span span,
                                       const Partial& partial) {
  const int32_t begin = span.begin, end = span.end;
  f32v lows = {};
  for (int32_t t = begin / kLanes * kLanes; t < end; t += kLanes) {
    const uint8_t* step =
        s.parameters[t / kStrip] + s.value_parameters + t % kStrip * kParameterBytes;
    const i32v at = lane_indices() + t, seen = (at >= begin) & (at < end);  // others may be NaN
    const f32v weight = load(weights + t) * (1 / kUniformGain);
    const f32v low = Plain<Bf16>::decode(step + s.parameter_stride);
    lows = fma(weight, (f32v)((i32v)low & seen), lows);
    store(weights + t, weight * Plain<Bf16>::decode(step));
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

// The inner loops for one cache's codecs, by the number of rows less one.
struct TileKernels {
  decltype(&score_keys<E4M3, 1>) score[kQueryRows];
  decltype(&add_values<E4M3, 1>) add[kQueryRows];
  bool values_have_parameters;

  explicit TileKernels(const CacheArgs& a) : values_have_parameters(value_shape(a).parameters) {
    for (int i = 0; i < kQueryRows; ++i) {
      with_constant<kQueryRows>(i + 1, [&](auto rows) {
        constexpr int R = decltype(rows)::value;
        score[i] = with_key_codec(a, [](auto k) { return &score_keys<decltype(k), R>; });
        add[i] = with_value_codec(a, [](auto v) { return &add_values<decltype(v), R>; });
      });
    }
  }
};

// Fills consecutive partials with the rows' softmax over their spans of one segment. Both ends of
// the spans rise with the row.
inline void attend_tile(const TileKernels& kernels, int rows, const float* queries, int64_t depth,
                        const Segment& s, const Span* spans, const float* centroids,
                        float* partials, int64_t padded) {
  alignas(kCacheLine) float scores[kQueryRows * kScoreStride];
  const int last = rows - 1;
  kernels.score[last](queries, depth, s, {spans[0].begin, spans[last].end}, centroids, scores);
  const auto add = [&](int r, int count, Span span) {
    for (int64_t t = span.begin, end; t < span.end; t = end) {
      end = min(span.end, round_up(t + 1, kBand));
      kernels.add[count - 1](scores + r * kScoreStride, s, {t, end},
                             partials + r * Partial::size(padded), padded, 0);
    }
  };
  const Span shared{spans[last].begin, spans[0].end};
  for (int r = 0; r < rows; ++r) {
    const Partial partial{partials + r * Partial::size(padded), padded};
    partial.clear();
    if (spans[r].empty()) continue;
    weigh_scores(scores + r * kScoreStride, spans[r], partial);
    if (kernels.values_have_parameters)
      fold_parameters(scores + r * kScoreStride, s, spans[r], partial);
    add(r, 1, shared.empty() ? spans[r] : Span{spans[r].begin, shared.begin});
  }
  if (shared.empty()) return;
  add(0, rows, shared);
  for (int r = 0; r < rows; ++r) add(r, 1, {shared.end, spans[r].end});
}

}  // namespace vk::VK_TIER
