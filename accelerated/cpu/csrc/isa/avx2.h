// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "isa/lanes.h"

namespace vk::VK_TIER {

constexpr int kRegisters = 16;

VK_INLINE f32v fma(f32v a, f32v b, f32v c) { return _mm256_fmadd_ps(a, b, c); }
VK_INLINE u32v widen(u16v x) { return (u32v)_mm256_cvtepu16_epi32((__m128i)x); }

// Lanes must already fit in 16 bits.
VK_INLINE u16v narrow(u32v x) {
  return (u16v)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                _mm256_extracti128_si256((__m256i)x, 1));
}

VK_INLINE f32v from_fp16(u16v x) { return _mm256_cvtph_ps((__m128i)x); }
VK_INLINE u16v to_fp16(f32v x) { return (u16v)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

}  // namespace vk::VK_TIER
