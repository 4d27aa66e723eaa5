// The integer multiplications of AVX2 and AVX-512, and of VNNI. Include <immintrin.h> first.
#pragma once

#include "isa/lanes.h"

#define VK_X86

namespace vk::VK_TIER {

#if VK_LANES == 16
#define VK_WIDE(name, ...) _mm512_##name(__VA_ARGS__)
using Register = __m512i;
#else
#define VK_WIDE(name, ...) _mm256_##name(__VA_ARGS__)
using Register = __m256i;
#endif

// Each word is the sum of two products of an unsigned byte of `a` and a signed one of `b`.
VK_INLINE i16w pair_bytes(u32v a, u32v b) {
  return (i16w)VK_WIDE(maddubs_epi16, (Register)a, (Register)b);
}

// Each lane is the sum of two products of signed words.
VK_INLINE i32v pair_words(u32v a, u32v b) {
  return (i32v)VK_WIDE(madd_epi16, (Register)a, (Register)b);
}

// Each lane is the sum of its two signed words.
VK_INLINE u32v sum_word_pairs(u16w x) { return (u32v)pair_words((u32v)x, splat_bits(0x00010001)); }

// Adds pair_words to `sum`, where it is: GCC would move it between registers, and then to the
// stack.
VK_INLINE u32v add_word_pairs(u32v a, u32v b, u32v sum) {
#if VK_LANES == 8
  u32v products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=x"(products) : "x"(a), "x"(b));
#else
  sum += (u32v)pair_words(a, b);
#endif
  return sum;
}

// table[i] for each byte i, which is below 16. The table repeats to fill its vector.
VK_INLINE u32v look_up_bytes(u32v table, u32v indices) {
  return (u32v)VK_WIDE(shuffle_epi8, (Register)table, (Register)indices);
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
// Adds to each lane its four products of an unsigned byte of `a` and a signed one of `b`. GCC 12's
// intrinsic copies the sum to another register and back.
VK_INLINE i32v dot_bytes(u32v a, u32v b, i32v sum) {
#if VK_LANES == 16
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#endif
  return sum;
}
#endif

}  // namespace vk::VK_TIER
