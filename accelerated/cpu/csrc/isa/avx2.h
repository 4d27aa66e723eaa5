// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "isa/x86_integers.h"

#define VK_VECTOR_REGISTER "+v"
// Zen 3 widens fp16 from memory at three times the rate that it splits and widens a register.
#define VK_FP16_THROUGH_MEMORY
// One row reads its weights faster in half turns.
#define VK_HALF_TURNS

namespace vk::VK_TIER {

constexpr int kRegisters = 16;

VK_INLINE f32v fma(f32v a, f32v b, f32v c) { return _mm256_fmadd_ps(a, b, c); }
VK_INLINE u32v widen(u16v x) { return (u32v)_mm256_cvtepu16_epi32((__m128i)x); }

// Lanes must already fit in 16 bits.
VK_INLINE u16v narrow(u32v x) {
  return (u16v)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                _mm256_extracti128_si256((__m256i)x, 1));
}

VK_INLINE u16v half_of(i16w x, int half) {
  return (u16v)(half ? _mm256_extracti128_si256((__m256i)x, 1)
                     : _mm256_castsi256_si128((__m256i)x));
}

VK_INLINE f32v from_fp16(u16v x) { return _mm256_cvtph_ps((__m128i)x); }
VK_INLINE u16v to_fp16(f32v x) { return (u16v)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

VK_INLINE u32v load_bytes(const uint8_t* p) {
  return (u32v)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(p)));
}

VK_INLINE void store_bytes(void* p, u32v x) {
  write(p, _mm_cvtsi128_si64(_mm_packus_epi16((__m128i)narrow(x), __m128i{})));
}

VK_INLINE u16v load_signed_bytes(const uint8_t* p) {
  return (u16v)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(p)));
}

VK_INLINE u16w load_signed_bytes_as_words(const void* p) {
  return (u16w)_mm256_cvtepi8_epi16(read<__m128i>(p));
}

template <int kBits>
VK_INLINE u32v load_codes(const uint8_t* codes, uint64_t first) {
  return splat_bits(read<uint32_t>(codes + first / 8 * kBits)) >> (u32v)(lane_indices() * kBits);
}

template <int kBits>
VK_INLINE f32v look_up(const float* table, u32v index) {
  const f32v low = _mm256_permutevar8x32_ps(read<f32v>(table), (__m256i)index);
  if (kBits <= 3) return low;
  const f32v high = _mm256_permutevar8x32_ps(read<f32v>(table + kLanes), (__m256i)index);
  return _mm256_blendv_ps(low, high, (f32v)(index << 28));
}

}  // namespace vk::VK_TIER
