// A few query rows against one segment, in the arithmetic that suits a cache's codecs.
#pragma once

#include "ops/attention_floats.h"
#include "ops/attention_integers.h"

namespace vk::VK_TIER {

class TileKernels {
 public:
  explicit TileKernels(const CacheArgs& a) {
    with_key_codec(a, [&](auto codec) {
      using K = decltype(codec);
      for (int i = 0; i < kQueryRows; ++i) {
        with_constant<kQueryRows>(i + 1, [&](auto rows) {
          if constexpr (K::kIntegral) {
            score_[i] = &score_key_codes<K, rows.value>;
          } else {
            score_[i] = &score_keys<K, rows.value>;
          }
        });
      }
      if constexpr (K::kIntegral) round_query_ = &round_query<K>;
      key_gain_ = K::kIntegral ? 1 : K::kGain;
    });
    with_value_codec(a, [&](auto codec) {
      using V = decltype(codec);
      if constexpr (V::kIntegral) {
        mix_ = &mix_value_codes<V>;
        zipped_bits_ = V::kBits;
      } else {
        mix_ = &mix_values<V>;
      }
    });
    if (a.key_codec == kRotated4) {
      key_gain_ = Rotated4::tabulate(levels_, a.centroids);
    } else if (a.centroids) {
      std::memcpy(levels_, a.centroids, sizeof(levels_));
    }
  }

  // Multiplies a query by `scale`, and leaves it as attend() takes it. The `depth` floats after it
  // are scratch, and may be `from`.
  void stage_query(float* query, const float* from, int64_t dim, int64_t depth,
                   double scale) const {
    const float factor = scale * key_gain_;
    for (int64_t d = 0; d < dim; d += kLanes) store(query + d, load(from + d) * factor);
    if (round_query_) round_query_(query, depth);
  }

  // The sums that a partial needs for values of `dim` elements, and where each element's is.
  int64_t padded(int64_t dim) const {
    return round_up(dim, zipped_bits_ ? 8 * sizeof(u32v) / zipped_bits_ : kStrip);
  }
  int64_t place(int64_t dim) const {
    return zipped_bits_ ? place_of_value(dim, zipped_bits_) : dim;
  }

  // Fills consecutive partials with the rows' softmax over their spans of one segment. Both ends of
  // the spans rise with the row.
  void attend(int rows, const float* queries, int64_t depth, const Segment& s, const Span* spans,
              float* partials, int64_t padded) const {
    alignas(kCacheLine) float scores[kQueryRows * kScoreStride];
    score_[rows - 1](queries, depth, s, {spans[0].begin, spans[rows - 1].end}, levels_, scores);
    for (int r = 0; r < rows; ++r) Partial{partials + r * Partial::size(padded), padded}.clear();
    mix_(rows, scores, s, spans, partials, padded);
  }

 private:
  alignas(kCacheLine) uint8_t levels_[16 * sizeof(float)] = {};  // of rotated keys
  float key_gain_;
  void (*round_query_)(float*, int64_t) = nullptr;
  decltype(&score_keys<E4M3, 1>) score_[kQueryRows];  // by the number of rows less one
  decltype(&mix_values<E4M3>) mix_;
  int64_t zipped_bits_ = 0;
};

}  // namespace vk::VK_TIER
