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

// table[i] for each byte i, which must be below 16.
VK_INLINE u32v look_up_bytes(const uint8_t (&table)[16], u32v indices) {
  const __m256i twice = _mm256_broadcastsi128_si256(read<__m128i>(table));
  return (u32v)_mm256_shuffle_epi8(twice, (__m256i)indices);
}

VK_INLINE bool any_bits(u32v x) { return !_mm256_testz_si256((__m256i)x, (__m256i)x); }

// For |x| < 2^31, with ties to even.
VK_INLINE i32v nearest_int32(f32v x) { return (i32v)_mm256_cvtps_epi32(x); }

// planes[i] has byte i of 32 integers: the even ones in order, and then the odd ones.
VK_INLINE void byte_planes(u32v (&planes)[4], const i32v (&integers)[4]) {
  const __m256i by_parity = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
  const __m256i by_byte = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  __m256i v[4];
  for (int i = 0; i < 4; ++i)
    v[i] =
        _mm256_shuffle_epi8(_mm256_permutevar8x32_epi32((__m256i)integers[i], by_parity), by_byte);
  for (int i = 0; i < 4; i += 2) {
    const __m256i first = i ? _mm256_unpackhi_epi32(v[0], v[1]) : _mm256_unpacklo_epi32(v[0], v[1]);
    const __m256i last = i ? _mm256_unpackhi_epi32(v[2], v[3]) : _mm256_unpacklo_epi32(v[2], v[3]);
    planes[i] = (u32v)_mm256_unpacklo_epi64(first, last);
    planes[i + 1] = (u32v)_mm256_unpackhi_epi64(first, last);
  }
}

}  // namespace vk::VK_TIER
