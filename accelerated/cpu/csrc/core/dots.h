// How this tier multiplies unsigned integer weights by activations from -127 to 127.
//
// Weights come as quads: four bytes of one output feature in each lane. A Dot makes kOperands of a
// quad, and multiplies each by 32 bits of staged activations. Every Dot's sums are exact.
#pragma once

#include "core/vec.h"

namespace vk::VK_TIER {

// A block's sum stays below 2^24, so fp32 holds it.
struct FloatDot {
  using Staged = float;
  using Vector = f32v;
  using Sum = f32v;
  static constexpr int kOperands = 4, kRun = 0;

  static VK_INLINE f32v operand(u32v quad, int i) { return to_float((i32v)(quad >> 8 * i & 0xFF)); }
  static VK_INLINE f32v start(u32v sum) { return to_float((i32v)sum); }
  static VK_INLINE f32v add(f32v x, f32v weights, f32v sum) { return fma(x, weights, sum); }
  static VK_INLINE f32v total(f32v sum) { return sum; }
};

// Sums are unsigned because those of a block with NaN, whose integers are arbitrary, may wrap.
template <class Element>
struct IntegerDot {
  using Staged = Element;
  using Vector = u32v;
  using Sum = u32v;
  static constexpr int kOperands = sizeof(Staged);
  // If not 0, a Sum holds only this many quads, and then `widened` gives it as a total.
  static constexpr int kRun = 0;

  static VK_INLINE u32v operand(u32v quad, int) { return quad; }
  static VK_INLINE u32v start(u32v sum) { return sum; }
  static VK_INLINE f32v total(u32v sum) { return to_float((i32v)sum); }
};

template <bool kFirst, class First, class Second>
struct Either {
  using Type = First;
};

template <class First, class Second>
struct Either<false, First, Second> {
  using Type = Second;
};

#if defined(VK_VNNI)
struct ByteDot : IntegerDot<int8_t> {
  static VK_INLINE u32v add(u32v x, u32v weights, u32v sum) {
    return (u32v)dot_bytes(weights, x, (i32v)sum);
  }
};

template <int kHighest>
using Dot = ByteDot;
#elif defined(__AVX2__)
// Pairs of byte products, summed in words for as long as they fit.
template <int kHighest>
struct PairDot : IntegerDot<int8_t> {
  using Sum = u16w;
  static constexpr int kRun = 128 / (kHighest + 1);

  static VK_INLINE u16w add(u32v x, u32v weights, u16w sum) {
    return sum + (u16w)pair_bytes(weights, x);
  }
  static VK_INLINE u32v widened(u16w sum) {
    return (u32v)pair_words((u32v)sum, splat_bits(0x00010001));
  }
};

// For weights so large that a pair of byte products would saturate.
struct WordDot : IntegerDot<int16_t> {
  static VK_INLINE u32v operand(u32v quad, int i) {
    return i ? (u32v)((u16w)quad >> 8) : quad & 0x00FF00FF;
  }
  static VK_INLINE u32v add(u32v x, u32v weights, u32v sum) {
    return sum + (u32v)pair_words(weights, x);
  }
};

// For weights of at most kHighest, which is one less than a power of two.
template <int kHighest>
using Dot = typename Either<(kHighest < 128), PairDot<kHighest>, WordDot>::Type;
#else
template <int kHighest>
using Dot = FloatDot;
#endif

// The depth of a quad's byte. Of codes in nibbles, one quad has the low ones of eight depths, and
// the next the high ones.
constexpr int depth_of(int bits, int quad, int byte) {
  return bits == 8 ? 4 * quad + byte : quad / 2 * 8 + 2 * byte + quad % 2;
}

// Stages kChunk integers in the order in which the operands of kBits-bit codes meet them.
template <int kBits, class Staged>
VK_INLINE void stage_integers(Staged* to, const i32v* integers) {
  constexpr int kSize = sizeof(Staged), kFields = 4 / kSize;
  const auto source = [](int place) {
    return depth_of(kBits, place / 4, place % kFields * kSize + place % 4 / kFields);
  };
  if constexpr (kSize == 4) {
    for (int i = 0; i < kChunk; ++i) to[i] = integers[source(i) / kLanes][source(i) % kLanes];
  } else {
    VK_UNROLL
    for (int i = 0; i < kChunk; i += kLanes) store_int(to + i, integers[i / kLanes]);
    if (kBits == 8 && kSize == 1) return;
    typedef uint8_t Bytes __attribute__((vector_size(16)));
    Bytes order = {};
    VK_UNROLL
    for (int byte = 0; byte < 16; ++byte) order[byte] = source(byte / kSize) * kSize + byte % kSize;
    VK_UNROLL
    for (Staged* at = to; at < to + kChunk; at += 16 / kSize)
      write(at, permuted(read<Bytes>(at), order));
  }
}

}  // namespace vk::VK_TIER
