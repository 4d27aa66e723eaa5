// AVX-512 F, BW, DQ and VL; with VK_BF16_DOT, also AVX512-BF16.
#pragma once

// GCC 12 warns of the deliberately undefined values in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "isa/lanes.h"

namespace vk::VK_TIER {

constexpr int kRegisters = 32;

VK_INLINE f32v fma(f32v a, f32v b, f32v c) { return _mm512_fmadd_ps(a, b, c); }
VK_INLINE u32v widen(u16v x) { return (u32v)_mm512_cvtepu16_epi32((__m256i)x); }
VK_INLINE u16v narrow(u32v x) { return (u16v)_mm512_cvtepi32_epi16((__m512i)x); }
VK_INLINE f32v from_fp16(u16v x) { return _mm512_cvtph_ps((__m256i)x); }
VK_INLINE u16v to_fp16(f32v x) { return (u16v)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

#ifdef VK_BF16_DOT
// Each lane of a and b is a pair of bf16; adds both products to the lane of sum.
VK_INLINE f32v dot_bf16(u32v a, u32v b, f32v sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#endif

}  // namespace vk::VK_TIER
