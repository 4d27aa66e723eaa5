// How attention finds the keys and values of one segment in the paged cache.
#pragma once

#include "core/transpose.h"
#include "kv/codecs.h"
#include "runtime.h"

namespace vk::VK_TIER {

// Positions are cut into segments at multiples of kSegment, and those into strips, which never
// cross a page.
constexpr int64_t kSegment = 256;
constexpr int64_t kStrip = 16;
constexpr int64_t kStrips = kSegment / kStrip;

// A core reads several streams faster than one. So while attention reads two bands of strips, it
// prefetches the next two: their even strips side by side, then their odd ones. Neighbours would
// not do, as they often share a page of memory.
constexpr int64_t kBandStrips = 4, kBand = kBandStrips * kStrip, kLead = 2 * kBandStrips;

struct StripsAhead {
  const uint8_t* const* strips;

  VK_INLINE void prefetch(int64_t offset) const {
    VK_UNROLL
    for (int i = 0; i < kLead; i += 2) __builtin_prefetch(strips[i] + offset, 0, 3);
  }
};

struct Span {
  int64_t begin, end;
  bool empty() const { return begin >= end; }
};

// The part of `positions` in a segment, counted from the segment's start.
inline Span clip(Span positions, int64_t segment) {
  const int64_t start = segment * kSegment;
  return {max(positions.begin - start, 0), min(positions.end - start, kSegment)};
}

// The part of `span` from t to the end of t's band.
inline Span band_from(int64_t t, Span span) { return {t, min(span.end, round_up(t + 1, kBand))}; }

// Pointers to each strip's first token, and strides in bytes.
struct Segment {
  const uint8_t* keys[kStrips];        // rows key_stride apart, with a token in each column
  const uint8_t* values[kStrips];      // tokens value_stride apart
  const uint8_t* parameters[kStrips];  // rows parameter_stride apart, with a token in each column
  // The codes of the strips in the order they are read: keys, values, and the next segment's first.
  const uint8_t* reads[2 * kStrips + kLead];
  Span listed;  // the strips in use, widened to whole bands
  int64_t key_stride, value_stride, parameter_stride;
  int64_t value_parameters, parameters_end;  // the values' own come after the keys'

  int64_t count() const { return listed.end - listed.begin; }

  const uint8_t* value(uint64_t t) const { return values[t / kStrip] + t % kStrip * value_stride; }

  // Of the positions from t on, which is a multiple of kLanes.
  VK_INLINE f32v key_parameter(int index, uint64_t t) const {
    return parameter(index * parameter_stride, t);
  }
  VK_INLINE f32v value_parameter(int index, uint64_t t) const {
    return parameter(value_parameters + index * parameter_stride, t);
  }
  VK_INLINE f32v parameter(int64_t row, uint64_t t) const {
    return Plain<Bf16>::decode(parameters[t / kStrip] + row + t % kStrip * kParameterBytes);
  }

  // Of the strip that has position t.
  VK_INLINE void prefetch_parameters(uint64_t t) const {
    for (int64_t row = 0; row < parameters_end; row += parameter_stride)
      __builtin_prefetch(parameters[t / kStrip] + row, 0, 3);
  }

  // What to prefetch while reading position t.
  StripsAhead after_keys(uint64_t t) const {
    const uint64_t n = t / kStrip - listed.begin;
    return {reads + (n / kLead + 1) * kLead + n / kBandStrips % 2};
  }
  StripsAhead after_values(uint64_t t) const { return after_keys(t + count() * kStrip); }
};

class Pages {
 public:
  explicit Pages(const AttentionArgs& a)
      : a_(a),
        key_(key_shape(a)),
        value_(a.rope_query ? CodecShape{} : value_shape(a)),
        in_place_(a.block_size % kStrip == 0 && a.head_dim % kStrip == 0),
        stored_(a.block_size, a.head_dim, key_, value_),
        read_(in_place_ ? a.block_size : kStrip, round_up(a.head_dim, kStrip), key_, value_),
        latent_stride_(a.rope_query ? round_up(a.value_dim, kStrip) * read_.unit + kCacheLine : 0) {
  }

  // Where the kernels cannot read pages as they lie, open() copies a segment's codes into padded
  // pages of one strip each. After those it puts the values of latent pages, token by token.
  int64_t copy_bytes() const { return strips_bytes() + kSegment * latent_stride_; }

  // Points at the strips that hold `positions`. Only prefetches may use the others.
  void open(Segment& s, int64_t seq, int64_t head, int64_t segment, Span positions,
            uint8_t* copy) const {
    const Span span = clip(positions, segment);
    s.key_stride = read_.size * read_.unit;
    s.value_stride = latent_stride_ ? latent_stride_ : read_.value_bytes;
    s.parameter_stride = read_.size * kParameterBytes;
    s.value_parameters = key_.parameters * s.parameter_stride;
    s.parameters_end = read_.parameters * s.parameter_stride;
    s.listed = in_bands(span);
    for (int64_t n = 0; n < 2 * s.count() + kLead; ++n) s.reads[n] = a_.pages;  // any will do
    const int64_t start = segment * kSegment;
    for (int64_t i = span.begin / kStrip; i * kStrip < span.end; ++i) {
      const int64_t position = start + i * kStrip;
      const Span held{max(position, start + span.begin), min(position + kStrip, start + span.end)};
      const Place at = in_place_ ? place(seq, head, position)
                                 : copy_strip(copy + i * read_.bytes(), seq, head, held);
      Token first = read_.get(at.page, at.token);
      if (latent_stride_)
        first.value = values_of(first, copy + strips_bytes() + i * kStrip * latent_stride_);
      s.keys[i] = first.key;
      s.reads[i - s.listed.begin] = key_share(at);
      s.reads[i - s.listed.begin + s.count()] = s.values[i] = first.value;
      s.parameters[i] = first.parameters;
    }
  }

  // Aims the last prefetches of `s` at what is read first of another segment.
  void look_ahead(Segment& s, int64_t seq, int64_t head, int64_t segment, Span positions) const {
    if (!in_place_) return;
    const Span span = clip(positions, segment), listed = in_bands(span);
    const int64_t count = listed.end - listed.begin;
    const int64_t end = min(ceil_div(span.end, kStrip), listed.begin + kLead);
    for (int64_t i = span.begin / kStrip; i < end; ++i) {
      const Place at = place(seq, head, segment * kSegment + i * kStrip);
      const uint8_t** read = s.reads + 2 * s.count() + (i - listed.begin);
      *read = key_share(at);
      if (count < kLead) read[count] = at.page + read_.value(at.token);
    }
  }

 private:
  struct Place {
    const uint8_t* page;
    int64_t token;
  };

  int64_t strips_bytes() const { return in_place_ ? 0 : kStrips * read_.bytes(); }

  const uint8_t* values_of(const Token& latents, uint8_t* to) const {
    const auto turn = read_.unit == 1 ? transpose<uint8_t> : transpose<uint16_t>;
    turn(to, latent_stride_, latents.key, latents.key_step, round_up(a_.value_dim, kStrip), kStrip);
    return to;
  }

  static Span in_bands(Span span) {
    return {span.begin / kBand * kBandStrips, ceil_div(span.end, kBand) * kBandStrips};
  }

  // Positions fit in 32 bits, where division is several times faster on older CPUs.
  Place place(int64_t seq, int64_t head, uint32_t position) const {
    const uint32_t size = min(stored_.size, UINT32_MAX);
    const int32_t block = a_.block_tables[seq * a_.table_width + position / size];
    return {stored_.page(a_, block, head), position % size};
  }

  // A page's strips share its rows of keys, so each prefetches an equal run of their bytes.
  const uint8_t* key_share(const Place& at) const { return at.page + at.token * read_.key_bytes; }

  Token token_at(int64_t seq, int64_t head, int64_t position) const {
    const Place at = place(seq, head, position);
    return stored_.get(at.page, at.token);
  }

  Place copy_strip(uint8_t* copy, int64_t seq, int64_t head, Span positions) const {
    std::memset(copy, 0, read_.bytes());
    for (int64_t position = positions.begin; position < positions.end; ++position)
      read_.put(copy, position % kStrip, token_at(seq, head, position), stored_);
    return {copy, 0};
  }

  const AttentionArgs& a_;
  const CodecShape key_, value_;
  const bool in_place_;
  const PageShape stored_, read_;
  const int64_t latent_stride_;  // the extra cache line keeps tokens out of one cache set
};

}  // namespace vk::VK_TIER
