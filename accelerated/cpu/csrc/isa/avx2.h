// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "isa/integers.h"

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

// Has `x` stored, and read back by its next uses. Zen 3 widens fp16 from memory at three times the
// rate that it splits and widens a register.
template <class T>
VK_INLINE void in_memory(T& x) {
  asm("" : "+m"(x));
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

// Looks up the low or the high nibble of every byte in a table of 16 words, which is given as its
// low bytes and its high bytes. words[half] has, in each lane, those for that half of the lane.
VK_INLINE void look_up_nibbles(u32v (&words)[2], const uint8_t (&table)[2][16], u32v codes,
                               bool high) {
  static constexpr uint8_t kByHalves[16] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  const auto twice = [](const uint8_t* p) { return _mm256_broadcastsi128_si256(read<__m128i>(p)); };
  const u32v sorted = (u32v)_mm256_shuffle_epi8((__m256i)codes, twice(kByHalves));
  const __m256i index = (__m256i)(sorted >> 4 * high & 0x0F0F0F0F);
  const __m256i bottom = _mm256_shuffle_epi8(twice(table[0]), index);
  const __m256i top = _mm256_shuffle_epi8(twice(table[1]), index);
  words[0] = (u32v)_mm256_unpacklo_epi8(bottom, top);
  words[1] = (u32v)_mm256_unpackhi_epi8(bottom, top);
}

}  // namespace vk::VK_TIER
