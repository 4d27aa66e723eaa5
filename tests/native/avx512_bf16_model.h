// The AVX-512 tier with VDPBF16PS done in software, so that the BF16 kernels run on any AVX-512
// CPU.
#pragma once

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "isa/lanes.h"

namespace vk::VK_TIER {

VK_INLINE f32v flush_subnormal(u32v bits) {
  return (f32v)((bits & 0x7F800000) == 0 ? bits & 0x80000000 : bits);
}

// Two fused multiply-adds, the pair's upper element first. Each rounds to nearest even, and takes
// subnormal inputs and results as zero.
VK_INLINE f32v model_dpbf16ps(f32v sum, u32v a, u32v b) {
  const auto add_product = [&](u32v x, u32v y) {
    sum = _mm512_fmadd_ps(flush_subnormal(x), flush_subnormal(y), flush_subnormal((u32v)sum));
  };
  add_product(a & 0xFFFF0000, b & 0xFFFF0000);
  add_product(a << 16, b << 16);
  return flush_subnormal((u32v)sum);
}

}  // namespace vk::VK_TIER

#define _mm512_dpbf16_ps(sum, a, b) model_dpbf16ps(sum, (u32v)(a), (u32v)(b))
#include "isa/avx512.h"
