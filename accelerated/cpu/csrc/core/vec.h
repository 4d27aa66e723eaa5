// The vector layer that kernels are written over: loads and stores by element type, reductions
// and exp.
//
// Tier code calls no templates or inline functions from the standard library. The linker keeps one
// copy of each, and could pick the one compiled with instructions that the CPU lacks.
#pragma once

#include "abi.h"
#include VK_ISA_HEADER

namespace vk::VK_TIER {

struct Bf16 {
  uint16_t bits;
};
struct Fp16 {
  uint16_t bits;
};

constexpr float kInfinity = __builtin_inff();
constexpr float kRounder = 0x1.8p23f;     // adding it leaves the nearest integer in the low bits
constexpr float kNegligible = 0x1p-100f;  // a group with nothing larger is quantized as zeros

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

VK_INLINE f32v from_bf16_pair(u32v pairs, int which) {
  return (f32v)(which == 0 ? pairs << 16 : pairs & 0xFFFF0000);
}

VK_INLINE f32v load(const float* p) { return read<f32v>(p); }
VK_INLINE f32v load(const Bf16* p) { return (f32v)(widen(read<u16v>(p)) << 16); }
VK_INLINE f32v load(const Fp16* p) { return from_fp16(read<u16v>(p)); }

// Widens C consecutive vectors of fp16.
template <int C>
VK_INLINE void load_fp16(f32v (&vectors)[C], const void* halves) {
  VK_UNROLL
  for (int c = 0; c < C; ++c) vectors[c] = load(static_cast<const Fp16*>(halves) + c * kLanes);
}

#if defined(VK_BF16_DOT) || defined(VK_AMX)
// Two vectors' worth of e4m3 codes, none of them NaN. Their subnormals are normal numbers in bf16,
// and come from a table.
VK_INLINE u32v load_e4m3_as_bf16(const char* p) {
  constexpr u16w kSubnormals = {0, 0x3B00, 0x3B80, 0x3BC0, 0x3C00, 0x3C20, 0x3C40, 0x3C60};
  constexpr uint16_t kRebias = (127 - 7) << 7;
  const u16w codes = load_signed_bytes_as_words(p), size = codes & 0x7F;
  return (u32v)((size < 8 ? look_up_words(kSubnormals, size) : (size << 4) + kRebias) |
                (codes & 0x8000));
}
#endif

// Stores round to nearest, ties to even.
VK_INLINE void store(float* p, f32v x) { write(p, x); }
VK_INLINE void store(Fp16* p, f32v x) { write(p, to_fp16(x)); }
VK_INLINE void store(Bf16* p, f32v x) {
  const u32v bits = (u32v)x;
  const u32v rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  write(p, narrow(x != x ? splat_bits(0x7FC0) : rounded));
}

// Loads min(count, kLanes) elements and zeroes the other lanes. Touches nothing beyond them.
template <class T>
VK_INLINE f32v load(const T* p, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(p);
  T part[kLanes] = {};
  if (count > 0) std::memcpy(part, p, count * sizeof(T));
  return load(part);
}

template <class T>
VK_INLINE void store(T* p, f32v x, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(p, x);
  T part[kLanes];
  store(part, x);
  if (count > 0) std::memcpy(p, part, count * sizeof(T));
}

template <class T>
VK_INLINE f32v round_to(f32v x) {
  T rounded[kLanes];
  store(rounded, x);
  return load(rounded);
}

// Gives b where either is NaN.
VK_INLINE f32v max(f32v a, f32v b) { return a > b ? a : b; }
VK_INLINE f32v min(f32v a, f32v b) { return a < b ? a : b; }
VK_INLINE i32v max(i32v a, i32v b) { return a > b ? a : b; }
VK_INLINE f32v magnitude(f32v x) { return (f32v)((u32v)x & 0x7FFFFFFF); }

// For |x| < 2^22, with ties to even.
VK_INLINE i32v nearest_int(f32v x) { return (i32v)((u32v)(x + kRounder) - (u32v)splat(kRounder)); }

// Stores each lane as a float, or its low bits as an integer.
VK_INLINE void store_int(float* p, i32v x) { store(p, to_float(x)); }
VK_INLINE void store_int(int16_t* p, i32v x) { write(p, narrow((u32v)x & 0xFFFF)); }
VK_INLINE void store_int(int8_t* p, i32v x) { store_bytes(p, (u32v)x & 0xFF); }

// x[order[i]] in each lane i.
template <class Vector, class Order>
VK_INLINE Vector permuted(Vector x, Order order) {
#ifdef __clang__
  Vector y = x;
  for (unsigned i = 0; i < sizeof(x) / sizeof(x[0]); ++i) y[i] = x[order[i]];
  return y;
#else
  return __builtin_shuffle(x, order);
#endif
}

// The same, of the lanes of a followed by those of b.
template <class Vector>
VK_INLINE Vector permuted(Vector a, Vector b, Vector order) {
#ifdef __clang__
  constexpr unsigned kCount = sizeof(a) / sizeof(a[0]);
  Vector y = a;
  for (unsigned i = 0; i < kCount; ++i) y[i] = (order[i] < kCount ? a : b)[order[i] % kCount];
  return y;
#else
  return __builtin_shuffle(a, b, order);
#endif
}

// Pairs each 16-bit word of a with the same of b. Of every eight words, `half` picks four.
VK_INLINE u32v zip_words(u32v a, u32v b, int half) {
  u16w y = {};
#pragma GCC unroll 32
  for (int i = 0; i < 2 * kLanes; ++i) y[i] = i / 8 * 8 + half * 4 + i % 8 / 2 + i % 2 * 2 * kLanes;
  return (u32v)permuted((u16w)a, (u16w)b, y);
}

// Leaves in every lane the combination of all, for a combination whose order does not matter.
template <class Vector, class Combine>
VK_INLINE Vector fold_lanes(Vector x, Combine combine) {
  VK_UNROLL
  for (int width = kLanes / 2; width > 0; width /= 2)
    x = combine(x, permuted(x, lane_indices() ^ width));
  return x;
}

// Folds the lanes pairwise, always in the same order.
template <class Combine>
VK_INLINE float reduce(f32v x, Combine combine) {
  float lanes[kLanes];
  store(lanes, x);
  VK_UNROLL
  for (int width = kLanes / 2; width > 0; width /= 2) {
    VK_UNROLL
    for (int i = 0; i < width; ++i) lanes[i] = combine(lanes[i], lanes[i + width]);
  }
  return lanes[0];
}

VK_INLINE float sum_lanes(f32v x) {
  return reduce(x, [](float a, float b) { return a + b; });
}

VK_INLINE float max_lanes(f32v x) {
  return reduce(x, [](float a, float b) { return a > b ? a : b; });
}

// e^x for x <= 0, within 3 ulp. Exactly 1 at 0, exactly 0 below -87, and NaN for NaN. Several
// vectors go in step, as one is a longer chain than a core can overlap with the next.
template <int N>
VK_INLINE void exponentiate(f32v (&x)[N]) {
  constexpr float kLowest = -87.0f;
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  f32v series[N], r[N];
  VK_UNROLL
  for (int i = 0; i < N; ++i) {
    const f32v shifted = fma(x[i], splat(kLog2E), splat(kRounder)), n = shifted - kRounder;
    r[i] = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x[i]));
    r[i] = x[i] < kLowest ? f32v{} : r[i];
    x[i] = x[i] < kLowest ? f32v{} : (f32v)(((u32v)shifted + 127) << 23);
    series[i] = splat(kTerms[0]);
  }
  VK_UNROLL
  for (int term = 1; term < 7; ++term) {
    VK_UNROLL
    for (int i = 0; i < N; ++i) series[i] = fma(series[i], r[i], splat(kTerms[term]));
  }
  VK_UNROLL
  for (int i = 0; i < N; ++i) x[i] *= series[i];
}

VK_INLINE f32v exp_nonpositive(f32v x) {
  f32v one[] = {x};
  exponentiate(one);
  return one[0];
}

VK_INLINE float exp_nonpositive(float x) { return exp_nonpositive(splat(x))[0]; }

VK_INLINE f32v sigmoid(f32v x) {
  const f32v e = exp_nonpositive(-magnitude(x));
  return (x < 0.0f ? e : splat(1.0f)) / (e + 1.0f);
}

// Calls body with a value of the 16-bit element type that `dtype` names.
template <class Body>
VK_INLINE int64_t with_half_type(int64_t dtype, Body body) {
  return dtype == kBf16 ? body(Bf16{}) : body(Fp16{});
}

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<n>) for a run-time n in 1..kMax.
template <int kMax, class Body>
VK_INLINE void with_constant(int64_t n, Body body) {
  if constexpr (kMax > 1)
    if (n < kMax) return with_constant<kMax - 1>(n, body);
  body(Constant<kMax>{});
}

// sums[r][c] = add(factor r, vectors[c], sums[r][c]), for 32-bit factors that are `stride` apart.
template <class Sum, int R, int C, class Factor, class Vector, class Add>
VK_INLINE void outer_product(Sum (&sums)[R][C], const Factor* factors, int64_t stride,
                             const Vector (&vectors)[C], Add add) {
  VK_UNROLL
  for (int r = 0; r < R; ++r) {
    const Vector factor = broadcast<Vector>(factors + r * stride);
    VK_UNROLL
    for (int c = 0; c < C; ++c) sums[r][c] = add(factor, vectors[c], sums[r][c]);
  }
}

template <int R, int C>
VK_INLINE void outer_product(f32v (&sums)[R][C], const float* factors, int64_t stride,
                             const f32v (&vectors)[C]) {
  outer_product(sums, factors, stride, vectors,
                [](f32v a, f32v b, f32v c) __attribute__((always_inline)) { return fma(a, b, c); });
}

// Whether arithmetic takes an operand from memory. If not, constants need registers too.
#ifdef VK_NEON
constexpr bool kMemoryOperands = false;
#else
constexpr bool kMemoryOperands = true;
#endif

// Registers left for sums in an outer-product loop, once its operands have theirs.
constexpr int kAccumulators = kRegisters * (kMemoryOperands ? 3 : 2) / 4;

}  // namespace vk::VK_TIER
