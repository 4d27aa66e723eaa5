// How this tier multiplies unsigned integer weights by activations from -127 to 127.
//
// Weights come as quads: four bytes of one output feature in each lane. A Dot makes kOperands of a
// quad, and multiplies each by 32 bits of staged activations. Every Dot's sums are exact.
#pragma once

#include "core/tile.h"

namespace vk::VK_TIER {

// A block's sum stays below 2^24, so fp32 holds it.
struct FloatDot {
  using Staged = float;
  using Vector = f32v;
  using Sum = f32v;
  static constexpr int kOperands = 4, kRun = 0, kBias = 0;
  static constexpr bool kPairsRows = false;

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
  static constexpr int kBias = 0;            // what `operand` takes off each weight
  static constexpr bool kPairsRows = false;  // as MatrixDot does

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

// Each Dot below is for weights of at most kHighest, which is one less than a power of two.
#if defined(VK_BYTE_DOT) || defined(VK_NEON)
template <int kHighest>
struct ByteDot : IntegerDot<int8_t> {
#ifdef VK_SIGNED_BYTES
  static constexpr int kBias = kHighest < 128 ? 0 : 128;
  static VK_INLINE u32v operand(u32v quad, int) { return quad ^ kBias * 0x01010101u; }
#endif
  static VK_INLINE u32v add(u32v x, u32v weights, u32v sum) {
    return (u32v)dot_bytes(weights, x, (i32v)sum);
  }
};
#endif

// A quad's even bytes as words, and then its odd ones.
struct InWords : IntegerDot<int16_t> {
  static VK_INLINE u32v operand(u32v quad, int i) {
    return i ? (u32v)((u16w)quad >> 8) : quad & 0x00FF00FF;
  }
};

#if defined(VK_X86) || defined(VK_NEON)
// Each word of a sum gets two products of every quad, for as long as they fit.
template <int kHighest, class Base>
struct ShortSums : Base {
  using Sum = u16w;
  static constexpr int kRun = 128 / (kHighest + 1);
  static VK_INLINE u32v widened(u16w sum) { return sum_word_pairs(sum); }
};
#endif

#if defined(VK_BYTE_MATRICES)
// Multiplies two rows by two quads at once. Meanwhile two rows' sums lie zipped together.
struct MatrixDot : ByteDot<255> {
  static constexpr bool kPairsRows = true;

  // quad(i, c) is the i-th of the two, for vector c. The rows of `x` are `stride` apart.
  template <int R, int C, class Quad>
  static VK_INLINE void add_two(u32v (&tile)[R][C], const int8_t* x, int64_t stride, Quad quad) {
    u32v weights[C][2];
    VK_UNROLL
    for (int c = 0; c < C; ++c) {
      VK_UNROLL
      for (int i = 0; i < 2; ++i) {
        weights[c][i] = in_turn(quad(i, c));
        if (R % 2 == 0) continue;
        const u32v values = broadcast<u32v>(x + (R - 1) * stride + 4 * i);
        tile[R - 1][c] = in_turn(add(values, weights[c][i], tile[R - 1][c]));
      }
      zip(weights[c][0], weights[c][1]);
    }
    VK_UNROLL
    for (int r = 0; r + 1 < R; r += 2) {
      const u32v rows = load_halves(x + r * stride, x + (r + 1) * stride);
      for_tile<2, C>([&](int i, int c) __attribute__((always_inline)) {
        tile[r + i][c] = in_turn(multiply_bytes(weights[c][i], rows, tile[r + i][c]));
      });
    }
  }

  template <int R, int C>
  static VK_INLINE void pair(u32v (&tile)[R][C]) {
    for_tile<R / 2, C>([&](int r, int c) { zip(tile[2 * r][c], tile[2 * r + 1][c]); });
  }

  template <int R, int C>
  static VK_INLINE void unpair(u32v (&tile)[R][C]) {
    for_tile<R / 2, C>([&](int r, int c) {
      const u32v a = tile[2 * r][c], b = tile[2 * r + 1][c];
      tile[2 * r][c] = permuted(a, b, u32v{0, 2, 4, 6});
      tile[2 * r + 1][c] = permuted(a, b, u32v{1, 3, 5, 7});
    });
  }

 private:
  static VK_INLINE void zip(u32v& a, u32v& b) {
    const u32v low = permuted(a, b, u32v{0, 4, 1, 5});
    b = permuted(a, b, u32v{2, 6, 3, 7});
    a = low;
  }
};

template <int kHighest>
using Dot = MatrixDot;
#elif defined(VK_BYTE_DOT)
template <int kHighest>
using Dot = ByteDot<kHighest>;
#elif defined(VK_NEON)
template <int kHighest>
struct ShortDot : ShortSums<kHighest, InWords> {
  static VK_INLINE u16w add(u32v x, u32v weights, u16w sum) {
    return sum + (u16w)x * (u16w)weights;
  }
};

template <int kHighest>
using Dot = typename Either<(kHighest < 128), ShortDot<kHighest>, ByteDot<kHighest> >::Type;
#elif defined(VK_X86)
template <int kHighest>
struct PairDot : ShortSums<kHighest, IntegerDot<int8_t> > {
  static VK_INLINE u16w add(u32v x, u32v weights, u16w sum) {
    return sum + (u16w)pair_bytes(weights, x);
  }
};

// For weights so large that a pair of byte products would saturate.
struct WordDot : InWords {
  static VK_INLINE u32v add(u32v x, u32v weights, u32v sum) {
    return sum + (u32v)pair_words(weights, x);
  }
};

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
