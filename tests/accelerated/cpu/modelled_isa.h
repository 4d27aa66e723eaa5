// Takes the place of a tier's header in csrc/isa/, with VNNI, AVX512-BF16 and AMX done in software.
// So the kernels that use them run on any CPU with plain AVX2.
#pragma once

#include "instruction_models.h"

#if VK_LANES == 16
#define _mm512_dpbf16_ps(sum, a, b) (f32v) model::vdpbf16ps((u32v)(sum), (u32v)(a), (u32v)(b))
#include "isa/avx512.h"
#else
#include "isa/avx2.h"
#endif

namespace vk::VK_TIER {

VK_INLINE i32v dot_bytes(u32v a, u32v b, i32v sum) {
  model::vpdpbusd<sizeof(sum)>(&sum, &a, &b);
  return sum;
}

#ifdef VK_AMX
inline void configure_tiles(const void* config) { model::tiles.configure(config); }
inline void release_tiles() { model::tiles.release(); }

template <int kTile>
void zero_tile() {
  model::tiles.zero(kTile);
}

template <int kTile>
void load_tile(const void* from, int64_t stride) {
  model::tiles.load(kTile, from, stride);
}

template <int kTile>
void stream_tile(const void* from, int64_t stride) {
  model::tiles.load(kTile, from, stride);
}

template <int kTile>
void store_tile(void* to, int64_t stride) {
  model::tiles.store(kTile, to, stride);
}

template <int... kTiles>
void multiply_byte_tiles() {
  model::tiles.multiply(model::Product::kSignedByUnsigned, kTiles...);
}

template <int... kTiles>
void multiply_bf16_tiles() {
  model::tiles.multiply(model::Product::kBf16, kTiles...);
}

template <int... kTiles>
void multiply_fp16_tiles() {
  model::tiles.multiply(model::Product::kFp16, kTiles...);
}
#endif

}  // namespace vk::VK_TIER
