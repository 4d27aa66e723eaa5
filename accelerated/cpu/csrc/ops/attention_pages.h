// How attention finds the keys and values of one segment in the paged cache.
#pragma once

#include "kv/codecs.h"
#include "runtime.h"

namespace vk::VK_TIER {

// Positions are cut into segments at multiples of kSegment, and those into strips, which never
// cross a page.
constexpr int64_t kSegment = 256;
constexpr int64_t kStrip = 16;
constexpr int64_t kStrips = kSegment / kStrip;

struct Span {
  int64_t begin, end;
  bool empty() const { return begin >= end; }
};

// The part of `positions` in a segment, counted from the segment's start.
inline Span clip(Span positions, int64_t segment) {
  const int64_t start = segment * kSegment;
  return {max(positions.begin - start, 0), min(positions.end - start, kSegment)};
}

// Pointers to each strip's first token, and strides in bytes.
struct Segment {
  const uint8_t* keys[kStrips];        // rows key_stride apart, with a token in each column
  const uint8_t* values[kStrips];      // tokens value_stride apart
  const uint8_t* parameters[kStrips];  // rows parameter_stride apart, with a token in each column
  const uint8_t* ahead[kStrips];       // keys to prefetch while reading this strip's values
  int64_t key_stride, value_stride, parameter_stride;
  int64_t value_parameters;  // where the values' own start, after the keys'
  int64_t value_pace;        // bytes of a strip's values to prefetch for each dimension of its keys
  int64_t key_pace;          // bytes of `ahead` to prefetch for each byte of values
};

class Pages {
 public:
  explicit Pages(const AttentionArgs& a)
      : a_(a),
        key_(key_shape(a)),
        value_(value_shape(a)),
        in_place_(a.block_size % kStrip == 0 && a.head_dim % kStrip == 0),
        stored_(a.block_size, a.head_dim, key_, value_),
        read_(in_place_ ? a.block_size : kStrip, round_up(a.head_dim, kStrip), key_, value_) {}

  // Where the kernels cannot read pages as they lie, open() copies a segment's codes into padded
  // pages of one strip each.
  int64_t copy_bytes() const { return in_place_ ? 0 : kStrips * read_.bytes(); }

  // Points at the strips that hold `positions`; the other entries are left as they were.
  void open(Segment& s, int64_t seq, int64_t head, int64_t segment, Span positions,
            uint8_t* copy) const {
    const Span span = clip(positions, segment);
    s.key_stride = read_.size * read_.unit;
    s.value_stride = read_.value_bytes;
    s.parameter_stride = read_.size * kParameterBytes;
    s.value_parameters = key_.parameters * s.parameter_stride;
    s.value_pace = kStrip * value_.bits / 8;
    s.key_pace = ceil_div(key_.bits, value_.bits);
    const int64_t start = segment * kSegment;
    for (int64_t i = span.begin / kStrip; i * kStrip < span.end; ++i) {
      const int64_t position = start + i * kStrip;
      const Span held{max(position, start + span.begin), min(position + kStrip, start + span.end)};
      const Token first = in_place_ ? token_at(seq, head, position)
                                    : copy_strip(copy + i * read_.bytes(), seq, head, held);
      s.ahead[i] = s.keys[i] = first.key;
      s.values[i] = first.value;
      s.parameters[i] = first.parameters;
    }
  }

  // Aims the prefetches of `s` at the keys of another segment.
  void look_ahead(Segment& s, int64_t seq, int64_t head, int64_t segment, Span positions) const {
    if (!in_place_) return;
    const Span span = clip(positions, segment);
    for (int64_t i = span.begin / kStrip; i * kStrip < span.end; ++i) {
      const Place at = place(seq, head, segment * kSegment + i * kStrip);
      s.ahead[i] = at.page + at.token * stored_.key_bytes;
      for (int64_t p = 0; p < stored_.parameters; ++p)
        __builtin_prefetch(at.page + stored_.parameter(p, at.token), 0, 2);
    }
  }

 private:
  struct Place {
    const uint8_t* page;
    int64_t token;
  };

  // Positions fit in 32 bits, where division is several times faster on older CPUs.
  Place place(int64_t seq, int64_t head, uint32_t position) const {
    const uint32_t size = min(stored_.size, UINT32_MAX);
    const int32_t block = a_.block_tables[seq * a_.table_width + position / size];
    return {stored_.page(a_, block, head), position % size};
  }

  Token token_at(int64_t seq, int64_t head, int64_t position) const {
    const Place at = place(seq, head, position);
    return stored_.get(at.page, at.token);
  }

  Token copy_strip(uint8_t* copy, int64_t seq, int64_t head, Span positions) const {
    std::memset(copy, 0, read_.bytes());
    for (int64_t position = positions.begin; position < positions.end; ++position)
      read_.put(copy, position % kStrip, token_at(seq, head, position), stored_);
    return read_.get(copy, 0);
  }

  const AttentionArgs& a_;
  const CodecShape key_, value_;
  const bool in_place_;
  const PageShape stored_, read_;
};

}  // namespace vk::VK_TIER
