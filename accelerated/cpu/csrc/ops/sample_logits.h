// One row of logits as the sampler sees it: a block at a time, widened, masked and edited on the
// way, with each block's maximum kept so that later passes can skip most blocks.
#pragma once

#include "core/vec.h"

namespace vk::VK_TIER {

constexpr float kLargest = __FLT_MAX__;
constexpr int32_t kLastId = __INT32_MAX__;

// A place in the order of tokens: highest logit first, then lowest id. Every filter keeps a prefix
// of that order, so a kept set is just its last place.
struct Place {
  float logit;
  int32_t id;

  // Whether a token is at this place or ahead of it.
  VK_INLINE bool keeps(float x, int32_t token) const {
    return x > logit || (x == logit && token <= id);
  }
  VK_INLINE f32v select(f32v x, i32v tokens, f32v if_kept, f32v otherwise) const {
    const f32v if_equal = tokens <= id ? if_kept : otherwise;
    return x > logit ? if_kept : x == logit ? if_equal : otherwise;
  }
  Place just_ahead() const { return {logit, id - 1}; }
};

constexpr Place kEveryValidToken = {-kLargest, kLastId};

// NaN becomes -inf, and +inf the largest finite value.
template <class Floats>
VK_INLINE Floats sanitize(Floats x) {
  x = x > -kInfinity ? x : -kInfinity - Floats{};
  return x < kLargest ? x : kLargest - Floats{};
}

// The highest of kCount lanes, by halves, so that it stays in vector registers.
template <int kCount, class Vector>
VK_INLINE float highest_lane(Vector x) {
  if constexpr (kCount == 2) {
    return x[0] > x[1] ? x[0] : x[1];
  } else {
    typedef float Half __attribute__((vector_size(kCount * 2)));
    Half low, high;
    std::memcpy(&low, &x, sizeof(Half));
    std::memcpy(&high, reinterpret_cast<const char*>(&x) + sizeof(Half), sizeof(Half));
    return highest_lane<kCount / 2>(low > high ? low : high);
  }
}

// A row's slice of the edit table.
struct Edits {
  const int32_t* ids = nullptr;
  const float* terms = nullptr;
  int64_t count = 0;
  bool ban_the_rest = false;

  float apply(int64_t edit, float x) const {
    const float bias = terms[3 * edit], repetition = terms[3 * edit + 1];
    x = sanitize(x + bias);
    x = sanitize(x > 0 ? x / repetition : x * repetition);
    return sanitize(x - terms[3 * edit + 2]);
  }
};

struct alignas(64) LogitBlock {
  float x[kSampleBlock];
};

// A row's bit for each token that a grammar allows. Without words it allows them all.
struct TokenMask {
  static constexpr int kWordBits = 32, kBlockWords = kSampleBlock / kWordBits;
  const uint32_t* words = nullptr;

  VK_INLINE bool allows_all(int32_t block) const { return !words || each_word_is(block, ~0u); }
  VK_INLINE bool allows_none(int32_t block) const { return words && each_word_is(block, 0); }

  VK_INLINE void apply(int32_t block, LogitBlock& logits) const {
    const u32v lane_bits = splat_bits(1) << (u32v)lane_indices();
    VK_UNROLL
    for (int i = 0; i < kSampleBlock; i += kLanes) {
      const u32v bits = splat_bits(words[block * kBlockWords + i / kWordBits] >> i % kWordBits);
      store(logits.x + i, (bits & lane_bits) == 0 ? splat(-kInfinity) : load(logits.x + i));
    }
  }

 private:
  VK_INLINE bool each_word_is(int32_t block, uint32_t value) const {
    uint32_t differs = 0;
    for (int i = 0; i < kBlockWords; ++i) differs |= words[block * kBlockWords + i] ^ value;
    return !differs;
  }
};

class LogitRow {
 public:
  // `maxima` holds the blocks, rounded up to whole vectors; `first_edits` holds one more than them.
  LogitRow(const SampleArgs& a, int64_t row, TokenMask mask, Edits edits, float* maxima,
           int32_t* first_edits)
      : a_(a),
        start_(row * a.logits_stride),
        blocks_(ceil_div(a.vocab_size, kSampleBlock)),
        mask_(mask),
        edits_(edits),
        maxima_(maxima),
        first_edits_(first_edits) {
    if (edits_.count) index_edits();
    with_logits([&](auto* logits) { find_maxima(logits); });
  }

  int32_t blocks() const { return blocks_; }
  const float* maxima() const { return maxima_; }
  float peak() const { return peak_; }

  // False only if `cut` keeps nothing in the block.
  VK_INLINE bool reaches(int32_t block, Place cut) const {
    return cut.keeps(maxima_[block], block * kSampleBlock);
  }

  // Tokens past the end of the vocabulary read as -inf.
  void read_block(int32_t block, LogitBlock& out) const {
    const int64_t first = block * kSampleBlock, count = min(kSampleBlock, a_.vocab_size - first);
    with_logits([&](auto* logits) {
      if (count == kSampleBlock) {
        VK_UNROLL
        for (int i = 0; i < kSampleBlock; i += kLanes)
          store(out.x + i, sanitize(load(logits + first + i)));
        return;
      }
      for (int64_t i = 0; i < count; i += kLanes)
        store(out.x + i, sanitize(load(logits + first + i, count - i)));
      for (int64_t i = count; i < kSampleBlock; ++i) out.x[i] = -kInfinity;
    });
    if (!mask_.allows_all(block)) mask_.apply(block, out);
    if (is_edited(block)) edit(block, out);
  }

  float logit(int32_t token) const {
    LogitBlock block;
    read_block(token / kSampleBlock, block);
    return block.x[token % kSampleBlock];
  }

  // Calls body(logits, tokens) for each vector of the block.
  template <class Body>
  VK_INLINE void each_vector(int32_t block, Body body) const {
    LogitBlock logits;
    read_block(block, logits);
    i32v tokens = lane_indices() + static_cast<int32_t>(block * kSampleBlock);
    for (int i = 0; i < kSampleBlock; i += kLanes, tokens += kLanes)
      body(load(logits.x + i), tokens);
  }

  // Calls body(place) for each token that `cut` keeps, in id order.
  template <class Body>
  VK_INLINE void each_kept(Place cut, Body body) const {
    LogitBlock logits;
    for (int32_t block = 0; block < blocks_; ++block) {
      if (!reaches(block, cut)) continue;
      read_block(block, logits);
      for (int32_t i = 0, token = block * kSampleBlock; i < kSampleBlock; ++i, ++token)
        if (logits.x[i] >= cut.logit && cut.keeps(logits.x[i], token))
          body(Place{logits.x[i], token});
    }
  }

 private:
  template <class Body>
  VK_INLINE void with_logits(Body body) const {
    if (a_.dtype == kBf16) return body(static_cast<const Bf16*>(a_.logits) + start_);
    if (a_.dtype == kFp16) return body(static_cast<const Fp16*>(a_.logits) + start_);
    body(static_cast<const float*>(a_.logits) + start_);
  }

  void index_edits() {
    int32_t edit = 0;
    for (int64_t block = 0; block <= blocks_; ++block) {
      while (edit < edits_.count && edits_.ids[edit] < block * kSampleBlock) ++edit;
      first_edits_[block] = edit;
    }
  }

  VK_INLINE bool has_edits(int32_t block) const {
    return edits_.count && first_edits_[block] < first_edits_[block + 1];
  }
  VK_INLINE bool is_edited(int32_t block) const {
    return edits_.count && (edits_.ban_the_rest || has_edits(block));
  }

  void edit(int32_t block, LogitBlock& logits) const {
    int64_t next = 0;
    auto leave_until = [&](int64_t end) {
      if (edits_.ban_the_rest)
        for (; next < end; ++next) logits.x[next] = -kInfinity;
    };
    for (int64_t e = first_edits_[block]; e < first_edits_[block + 1]; ++e) {
      const int64_t at = edits_.ids[e] % kSampleBlock;
      leave_until(at);
      logits.x[at] = edits_.apply(e, logits.x[at]);
      next = at + 1;
    }
    leave_until(kSampleBlock);
  }

  // max() gives its second argument for NaN, so these pass over NaN.
  template <class T>
  static VK_INLINE f32v lane_maxima(const T* block) {
    f32v even = splat(-kInfinity), odd = even;
    VK_UNROLL
    for (int i = 0; i < kSampleBlock; i += 2 * kLanes) {
      even = max(load(block + i), even);
      odd = max(load(block + i + kLanes), odd);
    }
    return max(even, odd);
  }

  // Order does not matter to a maximum, so bf16 can be widened in pairs, without a shuffle.
  static VK_INLINE f32v lane_maxima(const Bf16* block) {
    f32v even = splat(-kInfinity), odd = even;
    VK_UNROLL
    for (int i = 0; i < kSampleBlock; i += 2 * kLanes) {
      const u32v pairs = read<u32v>(block + i);
      even = max(from_bf16_pair(pairs, 0), even);
      odd = max(from_bf16_pair(pairs, 1), odd);
    }
    return max(even, odd);
  }

  // The hardware's own prefetcher stops at the end of each 4 KiB page.
  template <class T>
  static VK_INLINE void prefetch_past(const T* block) {
    constexpr uintptr_t kAhead = 2048, kLine = 64;
    VK_UNROLL
    for (uintptr_t at = kAhead; at < kAhead + kSampleBlock * sizeof(T); at += kLine)
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(block) + at));
  }

  // The one pass that every row makes over its logits.
  template <class T>
  void find_maxima(const T* logits) {
    const int32_t whole_blocks = a_.vocab_size / kSampleBlock;
    for (int32_t block = 0; block < blocks_; ++block, logits += kSampleBlock) {
      if (mask_.allows_none(block) || (edits_.ban_the_rest && !has_edits(block))) {
        maxima_[block] = -kInfinity;
        continue;
      }
      prefetch_past(logits);
      if (block < whole_blocks && !has_edits(block) && mask_.allows_all(block)) {
        maxima_[block] = highest_lane<kLanes>(lane_maxima(logits));
      } else {
        LogitBlock edited;
        read_block(block, edited);
        maxima_[block] = highest_lane<kLanes>(lane_maxima(edited.x));
      }
    }
    for (int32_t block = blocks_; block % kLanes; ++block) maxima_[block] = -kInfinity;
    f32v peak = splat(-kInfinity);
    for (int32_t block = 0; block < blocks_; block += kLanes) {
      const f32v maxima = sanitize(load(maxima_ + block));
      store(maxima_ + block, maxima);
      peak = max(maxima, peak);
    }
    peak_ = highest_lane<kLanes>(peak);
  }

  const SampleArgs& a_;
  const int64_t start_;
  const int32_t blocks_;
  const TokenMask mask_;
  const Edits edits_;
  float* const maxima_;
  int32_t* const first_edits_;
  float peak_;
};

}  // namespace vk::VK_TIER
