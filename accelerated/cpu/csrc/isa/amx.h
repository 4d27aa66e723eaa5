// AVX-512 and the tile instructions of AMX. Tiles are named by their numbers.
//
// These are not the compiler's intrinsics, which in GCC 12 do not declare the memory that they
// read, so that the stores which fill it can be deleted.
#pragma once

#include "isa/avx512.h"

namespace vk::VK_TIER {

VK_INLINE void configure_tiles(const void* config) {
  asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
}

VK_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
VK_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
VK_INLINE void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(kTile), "r"(from), "r"(stride) : "memory");
}

// A load of data that should not displace other data from L1.
template <int kTile>
VK_INLINE void stream_tile(const void* from, int64_t stride) {
  asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" : : "i"(kTile), "r"(from), "r"(stride) : "memory");
}

template <int kTile>
VK_INLINE void store_tile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(kTile), "r"(to), "r"(stride) : "memory");
}

// Each of these is sums += a b. The bytes of `a` are signed, and those of `b` unsigned.
template <int kSums, int kA, int kB>
VK_INLINE void multiply_byte_tiles() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
}

template <int kSums, int kA, int kB>
VK_INLINE void multiply_bf16_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
}

// TDPFP16PS, which assemblers before binutils 2.40 lack: VEX.128.F2.0F38.W0 5C, with `b` in vvvv.
template <int kSums, int kA, int kB>
VK_INLINE void multiply_fp16_tiles() {
  asm volatile(".byte 0xC4, 0xE2, %c0, 0x5C, %c1"
               :
               : "i"((15 - kB) << 3 | 3), "i"(0xC0 | kSums << 3 | kA));
}

}  // namespace vk::VK_TIER
