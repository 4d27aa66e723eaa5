// Sums over a prefix of the token order, and the search for where a prefix ends. Nothing is sorted.
#pragma once

#include "ops/sample_logits.h"

namespace vk::VK_TIER {

// Tokens' probabilities before they are normalised; the best token's is 1.
struct Masses {
  float peak, scale;
  VK_INLINE f32v log(f32v x) const { return (x - peak) * scale; }
  VK_INLINE f32v operator()(f32v x) const { return exp_nonpositive(log(x)); }
};

struct Tally {
  double kept = 0, leading = 0;
};

// The masses that `cut` and the earlier cut `lead` keep, within the blocks that `takes` accepts.
template <class Takes>
Tally tally(const LogitRow& row, Masses masses, Place cut, Place lead, Takes takes) {
  typedef double f64v __attribute__((vector_size(kLanes * 8)));
  f64v kept = {}, leading = {};
  for (int32_t block = 0; block < row.blocks(); ++block) {
    if (!row.reaches(block, cut) || !takes(block)) continue;
    f32v block_kept = {}, block_leading = {};
    row.each_vector(block, [&](f32v x, i32v tokens) {
      const f32v mass = masses(x);
      block_kept += cut.select(x, tokens, mass, f32v{});
      block_leading += lead.select(x, tokens, mass, f32v{});
    });
    kept += __builtin_convertvector(block_kept, f64v);
    leading += __builtin_convertvector(block_leading, f64v);
  }
  Tally sums;
  for (int i = 0; i < kLanes; ++i) sums.kept += kept[i], sums.leading += leading[i];
  return sums;
}

inline double mass_kept(const LogitRow& row, Masses masses, Place cut) {
  return tally(row, masses, cut, cut, [](int32_t) { return true; }).kept;
}

inline int64_t count_kept(const LogitRow& row, Place cut) {
  int64_t count = 0;
  for (int32_t block = 0; block < row.blocks(); ++block) {
    if (!row.reaches(block, cut)) continue;
    f32v ones = {};
    row.each_vector(block,
                    [&](f32v x, i32v tokens) { ones += cut.select(x, tokens, splat(1), f32v{}); });
    count += static_cast<int64_t>(sum_lanes(ones));
  }
  return count;
}

// A place as one integer, which is larger for earlier places. Adding 0 makes -0 equal to +0.
VK_INLINE uint64_t to_key(Place place) {
  const float logit = place.logit + 0.0f;
  const uint32_t bits = read<uint32_t>(&logit);
  const uint64_t ordered = bits >> 31 ? ~bits : bits | 1u << 31;
  return ordered << 32 | static_cast<uint32_t>(kLastId - place.id);
}

VK_INLINE Place from_key(uint64_t key) {
  const uint32_t ordered = key >> 32, bits = ordered >> 31 ? ordered ^ 1u << 31 : ~ordered;
  return {read<float>(&bits), kLastId - static_cast<int32_t>(key)};
}

// The first place at which the running total of the items' weights reaches `target`, or the last
// item's if it never does. each(cut, add) calls add(place, weight) for the items that `cut` keeps,
// of which there is at least one.
//
// Each round makes a histogram of the keys still in question, and narrows them to the extent of one
// bin. Equal logits differ in their keys' low bits, so ties need no special case.
template <class Each>
Place search(Place cut, float peak, double target, Each each) {
  constexpr int kBinBits = 9, kBins = 1 << kBinBits;
  struct Bin {
    double weight = 0;
    uint64_t low = ~uint64_t{0}, high = 0;
  };
  uint64_t low = to_key(cut), high = to_key({peak, 0});
  while (low < high) {
    const int shift = max(0, 64 - __builtin_clzll(high - low) - kBinBits);
    Bin bins[kBins];
    each(from_key(low), [&](Place place, double weight) {
      const uint64_t key = to_key(place);
      if (key > high) return;
      Bin& bin = bins[(key - low) >> shift];
      bin.weight += weight;
      bin.low = key < bin.low ? key : bin.low;
      bin.high = key > bin.high ? key : bin.high;
    });
    Bin chosen;
    for (int i = kBins - 1; i >= 0 && chosen.weight < target; --i) {
      if (bins[i].low > bins[i].high) continue;
      target -= chosen.weight;
      chosen = bins[i];
    }
    low = chosen.low, high = chosen.high;
  }
  return from_key(low);
}

// Narrows `cut` to its first k >= 1 tokens.
inline Place cut_by_count(const LogitRow& row, Place cut, int64_t k) {
  // The best k blocks hold k tokens ahead of the last of them, so no other block needs reading.
  auto each_block = [&](Place from, auto add) {
    for (int32_t block = 0; block < row.blocks(); ++block) {
      const Place place = {row.maxima()[block],
                           static_cast<int32_t>((block + 1) * kSampleBlock - 1)};
      if (from.keeps(place.logit, place.id)) add(place, 1);
    }
  };
  int64_t blocks = 0;
  each_block(cut, [&](Place, double) { ++blocks; });
  if (blocks >= k) cut = search(cut, row.peak(), k, each_block);
  return search(cut, row.peak(), k, [&](Place from, auto add) {
    row.each_kept(from, [&](Place place) { add(place, 1); });
  });
}

// Narrows `cut` to the fewest tokens that hold `share` of its mass.
inline Place cut_by_mass(const LogitRow& row, Masses masses, Place cut, double share) {
  return search(cut, row.peak(), share * mass_kept(row, masses, cut), [&](Place from, auto add) {
    for (int32_t block = 0; block < row.blocks(); ++block) {
      if (!row.reaches(block, from)) continue;
      row.each_vector(block, [&](f32v x, i32v tokens) {
        const f32v mass = masses(x);
        for (int i = 0; i < kLanes; ++i)
          if (from.keeps(x[i], tokens[i])) add(Place{x[i], tokens[i]}, mass[i]);
      });
    }
  });
}

}  // namespace vk::VK_TIER
