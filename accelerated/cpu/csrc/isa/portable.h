// Plain C++: the compiler maps four lanes to SSE2, NEON or scalars.
#pragma once

#include "isa/lanes.h"

namespace vk::VK_TIER {

constexpr int kRegisters = 16;

VK_INLINE f32v fma(f32v a, f32v b, f32v c) { return a * b + c; }
VK_INLINE u32v widen(u16v x) { return __builtin_convertvector(x, u32v); }
VK_INLINE u16v narrow(u32v x) { return __builtin_convertvector(x, u16v); }

VK_INLINE u16v half_of(i16w x, int half) {
  return read<u16v>(reinterpret_cast<const char*>(&x) + half * sizeof(u16v));
}

constexpr uint32_t kFp16Rebias = (127 - 15) << 23;

VK_INLINE f32v from_fp16(u16v half) {
  const u32v bits = widen(half);
  const i32v magnitude = (i32v)(bits & 0x7FFF);
  const u32v normal = ((u32v)magnitude << 13) + kFp16Rebias;
  const u32v subnormal = (u32v)(__builtin_convertvector(magnitude, f32v) * 0x1p-24f);
  const u32v finite = magnitude < 0x0400 ? subnormal : normal;
  return (f32v)((magnitude >= 0x7C00 ? normal + kFp16Rebias : finite) | (bits & 0x8000) << 16);
}

VK_INLINE u16v to_fp16(f32v x) {
  const u32v bits = (u32v)x & 0x7FFFFFFF;
  const f32v magnitude = (f32v)bits;
  const u32v normal = (bits - kFp16Rebias + 0xFFF + (bits >> 13 & 1)) >> 13;
  // Floats in [0.5, 1) are 2^-24 apart, as fp16 subnormals are, so the addition rounds for us.
  const u32v subnormal = (u32v)(magnitude + 0.5f) - (u32v)splat(0.5f);
  u32v half = magnitude < 0x1p-14f ? subnormal : normal;
  half = magnitude >= 65520.0f ? splat_bits(0x7C00) : half;
  half = x != x ? splat_bits(0x7E00) : half;
  return narrow(half | ((u32v)x >> 16 & 0x8000));
}

// One byte a lane, zero-extended and sign-extended.
VK_INLINE u32v load_bytes(const uint8_t* p) {
  u32v lanes = {};
  for (int i = 0; i < kLanes; ++i) lanes[i] = p[i];
  return lanes;
}

// Lanes must already fit in a byte.
VK_INLINE void store_bytes(void* p, u32v x) {
  for (int i = 0; i < kLanes; ++i) static_cast<uint8_t*>(p)[i] = x[i];
}

VK_INLINE u16v load_signed_bytes(const uint8_t* p) { return (narrow(load_bytes(p)) ^ 0x80) - 0x80; }

// Packed codes from number `first` on, a multiple of kLanes, each in the low bits of its lane. The
// bits above a code are arbitrary. Every tier may read 8 bytes from where the first code starts.
template <int kBits>
VK_INLINE u32v load_codes(const uint8_t* codes, uint64_t first) {
  u32v lanes = {};
  for (int i = 0; i < kLanes; ++i)
    lanes[i] = read<uint16_t>(codes + (first + i) * kBits / 8) >> (first + i) * kBits % 8;
  return lanes;
}

// table[index % 2^kBits] in each lane. The table has 16 entries, and repeats if it needs fewer.
template <int kBits>
VK_INLINE f32v look_up(const float* table, u32v index) {
  f32v lanes = {};
  for (int i = 0; i < kLanes; ++i) lanes[i] = table[index[i] % 16];
  return lanes;
}

// Adds to each lane its two products of signed words. `a` has the same two in every lane.
VK_INLINE u32v add_word_pairs(u32v a, u32v b, u32v sum) {
#ifdef __SSE2__
  return sum + (u32v)__builtin_ia32_pmaddwd128((i16w)a, (i16w)b);
#else
  const auto low = [](u32v x) { return (i32v)(x << 16) >> 16; };
  return sum + (u32v)(low(a) * low(b)) + (u32v)(((i32v)a >> 16) * ((i32v)b >> 16));
#endif
}

// table[i] for each byte i, which is below 16. The table repeats to fill its vector.
VK_INLINE u32v look_up_bytes(u32v table, u32v indices) {
  typedef uint8_t Bytes __attribute__((vector_size(sizeof(u32v))));
  Bytes found = {};
  for (unsigned i = 0; i < sizeof(Bytes); ++i) found[i] = ((Bytes)table)[((Bytes)indices)[i]];
  return (u32v)found;
}

}  // namespace vk::VK_TIER
