// Attention's two products in integers, for the codecs with kIntegral.
//
// A row's query is rounded to 16 bits, and so are its weights in each segment. Each lane then adds
// two products at a time: of two of a key's dimensions, or of two tokens' values. The sums are
// exact, so their order is free, and a position that a row may not see just gets a weight of 0.
#pragma once

#include "ops/attention_softmax.h"

namespace vk::VK_TIER {

constexpr int32_t kHighestWord = 32767;
constexpr float kLeastRounded = 0x1p-112f;  // kHighestWord over anything less could overflow

// Beside the sums, each vector of codes takes a register, and a few more are temporary.
constexpr int word_vectors_for(int rows) {
  return 4 * rows <= min(kAccumulators, kRegisters - 8) ? 4 : 2;
}

template <int R, int C>
VK_INLINE void add_pairs(u32v (&sums)[R][C], const void* factors, int64_t stride,
                         const u32v (&codes)[C]) {
  outer_product(sums, static_cast<const uint32_t*>(factors), stride, codes,
                [](u32v a, u32v b, u32v sum)
                    __attribute__((always_inline)) { return add_word_pairs(a, b, sum); });
}

// In the place of a query's floats: its words, and then these.
struct RoundedQuery {
  float step, total;  // what a word stands for, and the sum of the rounded elements
};

// The `depth` floats after the query are used as scratch.
template <class K>
void round_query(float* query, int64_t depth) {
  constexpr int kFields = 16 / K::kBits;
  const float top = min(kHighestWord, INT32_MAX / (255 * depth)), peak = peak_of(query, depth);
  const float inverse = peak >= kLeastRounded ? top / peak : 0;
  int16_t* const words = reinterpret_cast<int16_t*>(query + depth);
  for (int64_t d = 0; d < depth; d += kLanes)
    store_int(words + d, nearest_int(load(query + d) * inverse));
  int64_t total = 0;
  for (int64_t i = 0; i < depth; ++i) {
    const int64_t in_unit = i % (2 * kFields);
    const int16_t word = read<int16_t>(words + i - in_unit + in_unit % 2 * kFields + in_unit / 2);
    write(reinterpret_cast<int16_t*>(query) + i, word);
    total += word;
  }
  write(query + depth / 2, RoundedQuery{peak / top, peak / top * total});
}

// As score_keys.
template <class K, int R>
VK_OUTLINE void score_key_codes(const float* queries, int64_t depth, const Segment& s, Span span,
                                const void* levels, float* scores) {
  constexpr int C = word_vectors_for(R), kFields = 16 / K::kBits;
  const int64_t last = (span.end - 1) / kLanes * kLanes, units = depth / (2 * kFields);
  const int64_t stride = s.key_stride;
  for (int64_t first = span.begin / kStrip * kStrip; first < span.end; first += C * kLanes) {
    const uint8_t* keys[C];
    VK_UNROLL
    for (int c = 0; c < C; ++c) {
      const uint64_t t = min(first + c * kLanes, last);
      keys[c] = s.keys[t / kStrip] + t % kStrip * K::kUnit;
      if (c * kLanes % kStrip == 0) s.prefetch_parameters(t);
    }
    const StripsAhead ahead = s.after_keys(first);
    uint64_t fetched = first % kBand * units;
    u32v tile[R][C] = {};
    for (int64_t unit = 0, at = 0; unit < units; ++unit, at += stride, fetched += C * kLanes) {
      if (fetched % kCacheLine == 0) ahead.prefetch(fetched);
      VK_UNROLL
      for (int f = 0; f < kFields; ++f) {
        if (C * R + 8 > kRegisters || !kMemoryOperands) reload();
        u32v codes[C];
        VK_UNROLL
        for (int c = 0; c < C; ++c) codes[c] = K::field(read<u32v>(keys[c] + at), f, levels);
        add_pairs(tile, queries + unit * kFields + f, depth, codes);
      }
    }
    VK_UNROLL
    for (int r = 0; r < R; ++r) {
      VK_UNROLL
      for (int c = 0; c < C; ++c) write(scores + r * kScoreStride + first + c * kLanes, tile[r][c]);
    }
  }
  for (int64_t t = span.begin / kLanes * kLanes; t < span.end; t += kLanes) {
    const f32v step = s.key_parameter(0, t), low = s.key_parameter(K::kParameters - 1, t);
    VK_UNROLL
    for (int r = 0; r < R; ++r) {
      const auto query = read<RoundedQuery>(queries + r * depth + depth / 2);
      float* const score = scores + r * kScoreStride + t;
      store(score, K::product(to_float(read<i32v>(score)) * query.step, query.total, step, low));
    }
  }
}

// Two tokens' vectors of codes make 2 * kFields vectors of pairs, whose lanes are in this order.
inline int64_t place_of_value(int64_t dim, int64_t bits) {
  const int64_t fields = 16 / bits, word = dim / fields, own = word % (2 * kLanes);
  const int64_t vector = (word / (2 * kLanes) * 2 + own / 4 % 2) * fields + dim % fields;
  return vector * kLanes + own / 8 * 4 + own % 4;
}

// Adds words[r][t] * codes[t] to the integers of R consecutive partials, for the vectors from
// kFirst on of the codes at `byte`. `span` is in one band, and its ends are even. It reads past a
// value's end, but not past its page's parameters.
template <class V, int R, int kFirst = 0>
VK_OUTLINE void add_value_codes(const int16_t* words, const Segment& s, Span span, float* partials,
                                int64_t padded, int64_t byte) {
  constexpr int C = word_vectors_for(R), kFields = 16 / V::kBits;
  const int64_t row_stride = Partial::size(padded), stride = s.value_stride;
  float* const sums = partials + byte * 8 / V::kBits + kFirst * kLanes;
  u32v tile[R][C];
  VK_UNROLL
  for (int r = 0; r < R; ++r) {
    VK_UNROLL
    for (int c = 0; c < C; ++c) tile[r][c] = read<u32v>(sums + r * row_stride + c * kLanes);
  }
  const StripsAhead ahead = s.after_values(span.begin);
  uint64_t fetched = (byte + kFirst * kLanes * V::kBits / 8) * kStrip;
  for (int64_t t = span.begin; t < span.end;) {
    const int64_t end = min(span.end, round_up(t + 1, kStrip));
    for (const uint8_t* at = s.value(t) + byte; t < end; t += 2, at += 2 * stride) {
      if (fetched % kCacheLine == 0) ahead.prefetch(fetched);
      fetched += C * kLanes / kFields;
      u32v codes[C];
      VK_UNROLL
      for (int c = 0; c < C; ++c) {
        const int v = kFirst + c;
        const u32v both = zip_words(read<u32v>(at), read<u32v>(at + stride), v / kFields);
        codes[c] = V::field(both, v % kFields, nullptr);
      }
      add_pairs(tile, words + t, kSegment / 2, codes);
    }
  }
  VK_UNROLL
  for (int r = 0; r < R; ++r) {
    VK_UNROLL
    for (int c = 0; c < C; ++c) write(sums + r * row_stride + c * kLanes, tile[r][c]);
  }
  if constexpr (kFirst + C < 2 * kFields)
    add_value_codes<V, R, kFirst + C>(words, s, span, partials, padded, byte);
}

// A row's weighted values are its integer sums * top / kHighestWord + middles. Codes count
// from the middle of their range, so that a weight's rounding moves no output by an offset.
struct RoundedWeights {
  float top, middles;
  uint32_t words;  // their sum
};

// Rounds a row's weights, each times its value's step. `scores` are overwritten.
VK_OUTLINE inline RoundedWeights round_weights(int16_t* words, float* scores, Span span,
                                               const float* steps, const float* middles,
                                               const Partial& partial) {
  f32v tops = {}, sums = {};
  weigh_scores(scores, span, partial, [&](int64_t t, f32v weights) __attribute__((always_inline)) {
    const f32v stepped = weights * within(span, t, load(steps + t));
    store(scores + t, stepped);
    tops = max(stepped, tops);
    sums = fma(weights, within(span, t, load(middles + t)), sums);
  });
  const float top = max_lanes(tops);
  const f32v inverse = splat(top >= kLeastRounded ? kHighestWord / top : 0);
  u32v total = {};
  for (int64_t t = span.begin / kLanes * kLanes; t < span.end; t += kLanes) {
    const u32v rounded = (u32v)fma(load(scores + t), inverse, splat(kRounder)) & 0xFFFF;
    write(words + t, narrow(rounded));
    total += rounded;
  }
  return {top, sum_lanes(sums), fold_lanes(total, [](u32v a, u32v b) { return a + b; })[0]};
}

// As mix_values, but each partial's sums are in the order of place_of_value.
template <class V>
void mix_value_codes(int rows, float* scores, const Segment& s, const Span* spans, float* partials,
                     int64_t padded) {
  constexpr uint32_t kMiddle = 1 << (V::kBits - 1);
  const Span all{spans[0].begin / 2 * 2, round_up(spans[rows - 1].end, 2)};
  alignas(kCacheLine) float steps[kSegment], middles[kSegment];
  for (int64_t t = all.begin / kLanes * kLanes; t < all.end; t += kLanes) {
    const f32v step = s.value_parameter(0, t), low = s.value_parameter(1, t);
    store(steps + t, step);
    store(middles + t, fma(step, splat(kMiddle / kUniformGain), low * (1 / kUniformGain)));
  }
  alignas(kCacheLine) int16_t words[kQueryRows][kSegment];
  RoundedWeights rounded[kQueryRows] = {};
  const auto partial = [&](int r) { return Partial{partials + r * Partial::size(padded), padded}; };
  for (int r = 0; r < rows; ++r) {
    if (spans[r].begin > all.begin || spans[r].end < all.end)
      std::memset(words[r], 0, sizeof(words[r]));
    if (!spans[r].empty())
      rounded[r] =
          round_weights(words[r], scores + r * kScoreStride, spans[r], steps, middles, partial(r));
  }
  with_constant<kQueryRows>(rows, [&](auto n) {
    for (int64_t t = all.begin; t < all.end; t = round_up(t + 1, kBand))
      for (int64_t byte = 0; byte < padded * V::kBits / 8; byte += sizeof(u32v))
        add_value_codes<V, n.value>(words[0], s, band_from(t, all), partials, padded, byte);
  });
  for (int r = 0; r < rows; ++r) {
    for (float *at = partial(r).sums, *end = at + padded; at < end; at += kLanes) {
      const f32v sums = to_float((i32v)(read<u32v>(at) - kMiddle * rounded[r].words));
      store(at, fma(sums * (1 / kUniformGain / kHighestWord), splat(rounded[r].top),
                    splat(rounded[r].middles)));
    }
  }
}

}  // namespace vk::VK_TIER
