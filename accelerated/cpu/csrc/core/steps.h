// Weight decoders: how one step of a matrix product reads a panel (abi.h has the layouts).
//
// A step adds kStepDepth consecutive depths to the sums of R rows by C vectors of output features.
// The operations on one sum are the same for every R and C, which is what makes results independent
// of the batch. `x` points into a staged chunk, whose rows are kChunk apart.
#pragma once

#include "core/dots.h"
#include "core/tile.h"

namespace vk::VK_TIER {

// A step is Self::kPasses passes. Pass i multiplies one decoded vector of weights for each column
// by the i-th 32 bits of each row of activations.
template <class Self, int kWidth, class Element>
struct BasicStep {
  using Staged = Element;
  static constexpr int kBits = kWidth, kStepDepth = 32 / kBits;
  static constexpr int kFields = 4 / sizeof(Staged), kPasses = kStepDepth / kFields;
  static constexpr float kGain = 1;  // what a decoded weight is still to be multiplied by
  static constexpr bool kPairsRows = false;

  // Calls use(pass, weights[C]) for each pass in order.
  template <int C, class Use>
  static VK_INLINE void decode_all(const char* w, int64_t column, Use use) {
    VK_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      typename Self::Vector weights[C];
      VK_UNROLL
      for (int c = 0; c < C; ++c) weights[c] = Self::decode(w, pass, column, c);
      use(pass, weights);
    }
  }

  template <class Sum, int R, int C>
  static VK_INLINE void step(Sum (&sums)[R][C], const Staged* x, const char* w, int64_t column) {
    const auto add = [](auto a, auto b, Sum sum)
                         __attribute__((always_inline)) { return Self::add(a, b, sum); };
    const auto multiply = [&](int pass, const auto& weights) __attribute__((always_inline)) {
      outer_product(sums, x + pass * kFields, kChunk, weights, add);
    };
    Self::template decode_all<C>(w, column, multiply);
  }
};

// The same step, from weights that were decoded beforehand for several tiles to share.
template <class Step>
struct DecodedStep : BasicStep<DecodedStep<Step>, Step::kBits, typename Step::Staged> {
  using Vector = typename Step::Vector;
  static constexpr int64_t kBytes = Step::kPasses * kStepBytes;

  template <class Sum>
  static VK_INLINE Sum add(Vector x, Vector weights, Sum sum) {
    return Step::add(x, weights, sum);
  }

  template <int C, class Use>
  static VK_INLINE void decode_all(const char* w, int64_t column, Use use) {
#pragma GCC unroll 1  // or GCC 12 spills sums
    for (int pass = 0; pass < Step::kPasses; ++pass, w += kStepBytes) {
      Vector weights[C];
      VK_UNROLL
      for (int c = 0; c < C; ++c) weights[c] = (Vector)load_lanes(w, column + c * kLanes);
      use(pass, weights);
    }
  }

  // Decodes one step of a panel into kBytes.
  static VK_INLINE void fill(char* to, const char* w) {
    Step::template decode_all<kPanelVectors>(
        w, 0, [&](int pass, const auto& weights) __attribute__((always_inline)) {
          VK_UNROLL
          for (int c = 0; c < kPanelVectors; ++c)
            write(to + pass * kStepBytes + c * kLanes * 4, weights[c]);
        });
  }
};

// Widens weights to fp32 in registers and multiplies them by fp32 activations.
template <class Self, int kWidth>
struct WidenedStep : BasicStep<Self, kWidth, float> {
  using Vector = f32v;
  using Sum = f32v;
  static VK_INLINE f32v add(f32v x, f32v weights, f32v sum) { return fma(x, weights, sum); }
  static VK_INLINE f32v total(f32v sum) { return sum; }
};

struct Fp16Step : WidenedStep<Fp16Step, 16> {
  static VK_INLINE f32v decode(const char* w, int k, int64_t column, int c) {
    return load(reinterpret_cast<const Fp16*>(w) + k * kPanelWidth + column + c * kLanes);
  }
};

struct Bf16Step : WidenedStep<Bf16Step, 16> {
  static VK_INLINE f32v decode(const char* w, int k, int64_t column, int c) {
    return from_bf16_pair(load_lanes(w, column + c * kLanes), k);
  }
};

// A code is read as fp16, whose exponent bias is 8 more and whose subnormals line up with its own.
// Two vectors' codes are moved into place at once. No weight is NaN.
struct Fp8Step : WidenedStep<Fp8Step, 8> {
  static constexpr float kGain = 256;

  static VK_INLINE i16w as_fp16(const char* w, int k, int64_t column) {
    const i16w pairs = read<i16w>(w + (k / 2 * kPanelWidth + column) * 2);
    constexpr auto kKept = static_cast<int16_t>(0xBF80);
#ifdef VK_FP16_THROUGH_MEMORY
    // One load serves both codes, and one multiplication is the low code's two shifts.
    const i16w held = in_register(pairs);
    return (k % 2 ? held >> 1 : pair_bytes(splat_bits(0x00800080), (u32v)held)) & kKept;
#else
    return (k % 2 ? pairs : pairs << 8) >> 1 & kKept;
#endif
  }

  static VK_INLINE f32v decode(const char* w, int k, int64_t column, int c) {
    return from_fp16(half_of(as_fp16(w, k, column + c / 2 * 2 * kLanes), c % 2));
  }

#ifdef VK_FP16_THROUGH_MEMORY
  // Writes the step's weights out as a panel of fp16.
  template <int C, class Use>
  static VK_INLINE void decode_all(const char* w, int64_t column, Use use) {
    i16w panel[kStepDepth][kPanelVectors / 2];
    for_tile<kStepDepth, C / 2>(
        [&](int k, int c) { in_memory(panel[k][c] = as_fp16(w, k, column + c * 2 * kLanes)); });
    VK_UNROLL
    for (int k = 0; k < kStepDepth; ++k) {
      f32v weights[C];
      load_fp16(weights, panel[k]);
      use(k, weights);
    }
  }
#endif
};

#ifdef VK_BF16_DOT
// Decodes weights to pairs of bf16, exactly, and multiplies them by pairs of bf16 activations.
template <class Self, int kWidth>
struct PairStep : BasicStep<Self, kWidth, Bf16> {
  using Vector = u32v;
  using Sum = f32v;
  static VK_INLINE f32v add(u32v x, u32v weights, f32v sum) { return dot_bf16(weights, x, sum); }
  static VK_INLINE f32v total(f32v sum) { return sum; }
};

struct Bf16PairStep : PairStep<Bf16PairStep, 16> {
  static VK_INLINE u32v decode(const char* w, int, int64_t column, int c) {
    return load_lanes(w, column + c * kLanes);
  }
};

struct Fp8PairStep : PairStep<Fp8PairStep, 8> {
  static VK_INLINE u32v decode(const char* w, int pair, int64_t column, int c) {
    return load_e4m3_as_bf16(w + (pair * kPanelWidth + column + c * kLanes) * 2);
  }
};
#endif

struct Int8Step : BasicStep<Int8Step, 8, Dot<255>::Staged> {
  using D = Dot<255>;
  using Vector = D::Vector;
  using Sum = D::Sum;
  static constexpr bool kPairsRows = D::kPairsRows;
  static VK_INLINE Sum add(Vector x, Vector weights, Sum sum) { return D::add(x, weights, sum); }
  static VK_INLINE f32v total(Sum sum) { return D::total(sum); }

  static VK_INLINE Vector decode(const char* w, int pass, int64_t column, int c) {
    return D::operand(load_lanes(w, column + c * kLanes), pass);
  }
};

}  // namespace vk::VK_TIER
