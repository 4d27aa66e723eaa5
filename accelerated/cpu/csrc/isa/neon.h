// Arm's Advanced SIMD, and whichever of its dot-product, i8mm and bf16 extensions are enabled.
#pragma once

#include <arm_neon.h>

#include "isa/lanes.h"

#define VK_NEON
#define VK_VECTOR_REGISTER "+w"

namespace vk::VK_TIER {

constexpr int kRegisters = 32;

VK_INLINE f32v fma(f32v a, f32v b, f32v c) { return vfmaq_f32(c, a, b); }
VK_INLINE u32v widen(u16v x) { return vmovl_u16(x); }
VK_INLINE u16v narrow(u32v x) { return vmovn_u32(x); }
VK_INLINE f32v from_fp16(u16v x) { return vcvt_f32_f16((float16x4_t)x); }
VK_INLINE u16v to_fp16(f32v x) { return (u16v)vcvt_f16_f32(x); }

VK_INLINE u16v half_of(i16w x, int half) {
  return (u16v)(half ? vget_high_s16(x) : vget_low_s16(x));
}

VK_INLINE u32v load_bytes(const uint8_t* p) {
  return widen(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32(read<uint32_t>(p)))));
}

VK_INLINE void store_bytes(void* p, u32v x) {
  write(p, ((uint32x2_t)vmovn_u16(vcombine_u16(narrow(x), u16v{})))[0]);
}

VK_INLINE u16v load_signed_bytes(const uint8_t* p) {
  return (u16v)vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(read<uint32_t>(p))));
}

VK_INLINE u16w load_signed_bytes_as_words(const void* p) {
  return (u16w)vmovl_s8(read<int8x8_t>(p));
}

template <int kBits>
VK_INLINE u32v load_codes(const uint8_t* codes, uint64_t first) {
  const uint32_t all = read<uint32_t>(codes + first * kBits / 8) >> first * kBits % 8;
  return splat_bits(all) >> (u32v)(lane_indices() * kBits);
}

template <int kBits>
VK_INLINE f32v look_up(const float* table, u32v index) {
  const uint8_t* const bytes = reinterpret_cast<const uint8_t*>(table);
  const uint8x16_t at = (uint8x16_t)(index % (1 << kBits) * 0x04040404 + 0x03020100);
  return (f32v)(kBits <= 3 ? vqtbl2q_u8(vld1q_u8_x2(bytes), at)
                           : vqtbl4q_u8(vld1q_u8_x4(bytes), at));
}

VK_INLINE u32v look_up_bytes(u32v table, u32v indices) {
  return (u32v)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

VK_INLINE u16w look_up_words(u16w table, u16w index) {
  return (u16w)look_up_bytes((u32v)table, (u32v)(index * 0x0202 + 0x0100));
}

VK_INLINE u32v add_word_pairs(u32v a, u32v b, u32v sum) {
  constexpr uint8x16_t kEvenThenOdd = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  const i16w words = (i16w)vqtbl1q_u8((uint8x16_t)b, kEvenThenOdd);
  asm volatile("smlal %0.4s, %1.4h, %2.h[0]\n\tsmlal2 %0.4s, %1.8h, %2.h[1]"
               : "+w"(sum)
               : "w"(words), "x"(a[0]));
  return sum;
}

// Each lane is the sum of its two signed words.
VK_INLINE u32v sum_word_pairs(u16w x) { return (u32v)vpaddlq_s16((i16w)x); }

#ifndef __ARM_FEATURE_MATMUL_INT8
#define VK_SIGNED_BYTES  // dot_bytes takes those of `a` as signed too
#endif

// Adds to each lane its four products of a byte of `a` and a signed one of `b`, which is not -128.
// `b` has the same four in every lane. Given the intrinsics, GCC would really copy them to each.
VK_INLINE i32v dot_bytes(u32v a, u32v b, i32v sum) {
#if defined(__ARM_FEATURE_MATMUL_INT8)
  asm("usdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(a), "w"(b[0]));
#elif defined(__ARM_FEATURE_DOTPROD)
  asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(a), "w"(b[0]));
#else
  const int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
  sum = vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y)));
#endif
  return sum;
}

#ifdef __ARM_FEATURE_MATMUL_INT8
#define VK_BYTE_MATRICES

// Each half of `a` is eight unsigned bytes, and each of `b` eight signed ones. Adds to lane 2i + j
// the products of half i of `a` and half j of `b`.
VK_INLINE u32v multiply_bytes(u32v a, u32v b, u32v sum) {
  return (u32v)vusmmlaq_s32((i32v)sum, (uint8x16_t)a, (int8x16_t)b);
}

VK_INLINE u32v load_halves(const void* low, const void* high) {
  return vcombine_u32(read<uint32x2_t>(low), read<uint32x2_t>(high));
}
#endif

#ifdef VK_BF16_DOT
// `b` has the same pair in every lane. Unlike a multiply-add, this rounds each of its sums to odd.
VK_INLINE f32v dot_bf16(u32v a, u32v b, f32v sum) {
  asm("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sum) : "w"(a), "w"(b[0]));
  return sum;
}
#endif

}  // namespace vk::VK_TIER
