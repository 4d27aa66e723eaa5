// AVX-512 F, BW, DQ and VL; with VK_BF16_DOT, also AVX512-BF16.
#pragma once

// GCC 12 warns of the deliberately undefined values in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "isa/x86_integers.h"

#ifdef __AVX512F__  // tests also build these 16 lanes for AVX2
#define VK_VECTOR_REGISTER "+v"
#endif

namespace vk::VK_TIER {

constexpr int kRegisters = 32;

VK_INLINE f32v fma(f32v a, f32v b, f32v c) { return _mm512_fmadd_ps(a, b, c); }
VK_INLINE u32v widen(u16v x) { return (u32v)_mm512_cvtepu16_epi32((__m256i)x); }
VK_INLINE u16v narrow(u32v x) { return (u16v)_mm512_cvtepi32_epi16((__m512i)x); }
VK_INLINE f32v from_fp16(u16v x) { return _mm512_cvtph_ps((__m256i)x); }
VK_INLINE u16v to_fp16(f32v x) { return (u16v)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

VK_INLINE u16v half_of(i16w x, int half) {
  return (u16v)(half ? _mm512_extracti64x4_epi64((__m512i)x, 1)
                     : _mm512_castsi512_si256((__m512i)x));
}

VK_INLINE u32v load_bytes(const uint8_t* p) { return (u32v)_mm512_cvtepu8_epi32(read<__m128i>(p)); }

VK_INLINE void store_bytes(void* p, u32v x) { write(p, _mm512_cvtepi32_epi8((__m512i)x)); }

VK_INLINE u16v load_signed_bytes(const uint8_t* p) {
  return (u16v)_mm256_cvtepi8_epi16(read<__m128i>(p));
}

// Gives each lane the two bytes that its code lies in, and shifts the code down.
template <int kBits>
VK_INLINE u32v load_codes(const uint8_t* codes, uint64_t first) {
  const u32v bit = (u32v)lane_indices() * kBits;
  const __m512i all = _mm512_set1_epi64(read<int64_t>(codes + first / 8 * kBits));
  return (u32v)_mm512_shuffle_epi8(all, (__m512i)(bit / 8 * 0x0101 + 0x0100)) >> bit % 8;
}

template <int kBits>
VK_INLINE f32v look_up(const float* table, u32v index) {
  return _mm512_permutexvar_ps((__m512i)index, read<f32v>(table));
}

// Each word of `index` picks one of `table`'s 32.
VK_INLINE u16w look_up_words(u16w table, u16w index) {
  return (u16w)_mm512_permutexvar_epi16((__m512i)index, (__m512i)table);
}

VK_INLINE u16w load_signed_bytes_as_words(const char* p) {
  return (u16w)_mm512_cvtepi8_epi16(read<__m256i>(p));
}

#ifdef VK_BF16_DOT
// Each lane of a and b is a pair of bf16; adds both products to the lane of sum.
VK_INLINE f32v dot_bf16(u32v a, u32v b, f32v sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#endif

}  // namespace vk::VK_TIER
