// Activations for TermProduct. A term is a block of one row, as signed bytes times a scale.
#pragma once

#include "core/blocks.h"
#include "core/steps.h"

namespace vk::VK_TIER {

static_assert(block_depth(4) == kChunk);

struct Term {
  // Those that meet the low nibbles of the block's four steps, then those for the high nibbles.
  int8_t digits[2][kTurnSteps][4];
  float scale;
  union {
    float negated_sum;  // of the digits
    uint32_t start;     // of each lane's two words of sums
  };
  int64_t sums;  // where its row's sums start
};

// A block is one term: the integers that the format defines.
struct Int4Terms {
  static constexpr int kLeast = 1, kMost = 1;
  static constexpr bool kAlwaysSplits = true;

  template <class T>
  static VK_INLINE int split(Term (&terms)[kMost], const T* x, int64_t width) {
    const IntegerBlock<kChunk> block(x, width);
    u32v planes[4];
    byte_planes(planes, block.codes);
    write(terms->digits, planes[0]);
    terms->scale = block.scale;
    terms->negated_sum = block.negated_sum;
    return 1;
  }

  static VK_INLINE u32v weights(u32v codes) { return codes; }
  static VK_INLINE i16w start(const Term&) { return i16w{}; }

  template <int C>
  static VK_INLINE f32v total(const i16w (*leading)[C], int c) {
    return Int4Step::total(leading[0][c]);
  }

  struct Factors {
    f32v scales, zeros;
  };

  static VK_INLINE Factors factors(const char* header, const PanelShape& shape, int64_t column) {
    return {load_scales(header, shape.scale_dtype, column),
            load_zero_points<4>(header, shape, column)};
  }

  static VK_INLINE f32v add(f32v running, f32v dot, const Term& x, const Factors& w) {
    return add_integer_block(running, dot, w.zeros, x.negated_sum, w.scales, x.scale);
  }
};

// Twice an MXFP4 value is a small integer. So a block of activations is written in 32-bit fixed
// point, and each byte of that is a term. The lower two are left out if they are zero, as they
// often are: a bf16 value has only 8 bits.
struct Mxfp4Terms {
  static constexpr int kLeast = 2, kMost = 4;
  static constexpr bool kAlwaysSplits = false;

  // Returns 0 if the block is huge or not finite, or has a value too small to be exact.
  template <class T>
  static VK_INLINE int split(Term (&terms)[kMost], const T* x, int64_t width) {
    const auto [values, top] = Block<kChunk>(x, width);
    if (!(top < 0x1p100f)) return 0;
    // The slack keeps the top digit below 128, and the least exponent keeps every scale normal.
    constexpr uint32_t kSlack = 1 << 16, kLeastExponent = 32;
    const uint32_t exponent = max((read<uint32_t>(&top) + kSlack) >> 23, kLeastExponent);
    const uint32_t unit_bits = (exponent - 6) << 23;
    const float unit = read<float>(&unit_bits), inverse = 1 / unit;  // of the top digit
    // With these added, a digit is its byte less 128, and the carries are in the bytes above.
    constexpr int32_t kHalves = 0x808080;
    i32v digits[4], inexact = {};
    for (int v = 0; v < 4; ++v) {
      const i32v fixed = nearest_int32(values[v] * inverse * 0x1p24f);
      inexact |= to_float(fixed) * 0x1p-24f * unit != values[v];
      digits[v] = (fixed + kHalves) ^ kHalves;
    }
    if (any_bits((u32v)inexact)) return 0;
    u32v planes[kMost];
    byte_planes(planes, digits);
    int count = 0;
    VK_UNROLL
    for (int i = 0; i < kMost; ++i) {
      const u32v plane = planes[kMost - 1 - i], bias = (u32v)-pair_bytes(weights(u32v{}), plane);
      Term& term = terms[count];
      write(term.digits, plane);
      term.scale = unit * (0.5f / (1 << 8 * i));
      term.start = fold_lanes(bias, [](u32v a, u32v b) { return (u32v)((u16w)a + (u16w)b); })[0];
      count += i < kLeast || any_bits(plane);
    }
    return count;
  }

  static VK_INLINE u32v weights(u32v codes) {
    static constexpr uint8_t kTwicePlusBias[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                   12, 11, 10, 9,  8,  6,  4,  0};
    return look_up_bytes(kTwicePlusBias, codes);
  }

  // A word's sum may wrap on its way. It starts without the bias, so it ends within 16 * 12 * 128.
  static VK_INLINE i16w start(const Term& x) { return (i16w)broadcast<u32v>(&x.start); }

  // It is below 2^24, and so exact.
  template <int C>
  static VK_INLINE f32v total(const i16w (*leading)[C], int c) {
    return to_float(pair_words((u32v)leading[0][c], splat_bits(0x01000100)) +
                    pair_words((u32v)leading[1][c], splat_bits(0x00010001)));
  }

  using Factors = f32v;

  static VK_INLINE f32v factors(const char* header, const PanelShape&, int64_t column) {
    return load_scales(header, kE8M0, column);
  }

  static VK_INLINE f32v add(f32v running, f32v dot, const Term& x, f32v scales) {
    return fma(dot * x.scale, scales, running);
  }
};

}  // namespace vk::VK_TIER
