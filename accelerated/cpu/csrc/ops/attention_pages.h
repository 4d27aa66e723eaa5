// How attention finds the keys and values of one segment in the paged cache.
#pragma once

#include "core/vec.h"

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

template <class T>
struct Segment {
  const T* keys[kStrips];    // [head_dim][key_stride], a position in each column
  const T* values[kStrips];  // [kStrip][value_stride]
  const T* ahead[kStrips];   // as many bytes as a strip of values, to prefetch while reading it
  int64_t key_stride, value_stride;
};

// One sequence's pages.
template <class T>
class Pages {
 public:
  Pages(const AttentionArgs& a, int64_t seq)
      : a_(a), table_(a.block_tables + seq * a.table_width) {}

  // Whether the kernels can read pages where they lie. Otherwise open() needs `copy`.
  static bool in_place(const AttentionArgs& a) {
    return a.block_size % kStrip == 0 && a.head_dim % kStrip == 0;
  }

  static int64_t copy_elements(const AttentionArgs& a) {
    return in_place(a) ? 0 : 2 * kSegment * round_up(a.head_dim, kStrip);
  }

  // Points at the strips that hold `positions`; the other entries are left as they were.
  void open(Segment<T>& s, int64_t head, int64_t segment, Span positions, T* copy) const {
    const Span span = clip(positions, segment);
    if (!in_place(a_)) return open_copy(s, head, segment, span, copy);
    s.key_stride = a_.block_size;
    s.value_stride = a_.head_dim;
    for (int64_t i = span.begin / kStrip; i * kStrip < span.end; ++i) {
      const int64_t position = segment * kSegment + i * kStrip, offset = position % a_.block_size;
      const T* page = page_at(head, position);
      s.keys[i] = page + offset;
      s.ahead[i] = s.values[i] = page + (a_.block_size + offset) * a_.head_dim;
    }
  }

  // Aims the prefetches of `s` at the keys of another segment.
  void look_ahead(Segment<T>& s, int64_t head, int64_t segment, Span positions) const {
    if (!in_place(a_)) return;
    const Span span = clip(positions, segment);
    for (int64_t i = span.begin / kStrip; i * kStrip < span.end; ++i) {
      const int64_t position = segment * kSegment + i * kStrip;
      s.ahead[i] = page_at(head, position) + position % a_.block_size * a_.head_dim;
    }
  }

 private:
  const T* page_at(int64_t head, int64_t position) const {
    const int64_t block = table_[position / a_.block_size];
    return static_cast<const T*>(a_.pages) +
           (block * a_.kv_heads + head) * 2 * a_.block_size * a_.head_dim;
  }

  void open_copy(Segment<T>& s, int64_t head, int64_t segment, Span span, T* copy) const {
    const int64_t dim = a_.head_dim, padded = round_up(dim, kStrip);
    s.key_stride = kStrip;
    s.value_stride = padded;
    for (int64_t i = span.begin / kStrip; i * kStrip < span.end; ++i) {
      T* keys = copy + 2 * i * kStrip * padded;
      T* values = keys + kStrip * padded;
      std::memset(keys, 0, 2 * kStrip * padded * sizeof(T));
      for (int64_t t = max(span.begin, i * kStrip); t < min(span.end, (i + 1) * kStrip); ++t) {
        const int64_t position = segment * kSegment + t, offset = position % a_.block_size;
        const T* page = page_at(head, position);
        for (int64_t d = 0; d < dim; ++d)
          keys[d * kStrip + t % kStrip] = page[d * a_.block_size + offset];
        std::memcpy(values + t % kStrip * padded, page + (a_.block_size + offset) * dim,
                    dim * sizeof(T));
      }
      s.keys[i] = keys;
      s.ahead[i] = s.values[i] = values;
    }
  }

  const AttentionArgs& a_;
  const int32_t* table_;
};

}  // namespace vk::VK_TIER
