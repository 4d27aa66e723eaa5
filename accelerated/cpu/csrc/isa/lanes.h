// The vector types of a tier, VK_LANES wide. Arithmetic on them is the compiler's own; the other
// headers in this folder add the few operations that need a particular instruction, and define a
// macro for each trait that kernels ask about. Kernels never tell instruction sets by their lanes.
#pragma once

#include <cstdint>
#include <cstring>

#define VK_INLINE inline __attribute__((always_inline))
#define VK_OUTLINE __attribute__((noinline))
#define VK_UNROLL _Pragma("GCC unroll 16")

namespace vk::VK_TIER {

constexpr int kLanes = VK_LANES;

typedef float f32v __attribute__((vector_size(kLanes * 4)));
typedef int32_t i32v __attribute__((vector_size(kLanes * 4)));
typedef uint32_t u32v __attribute__((vector_size(kLanes * 4)));
typedef uint16_t u16v __attribute__((vector_size(kLanes * 2)));
typedef int16_t i16w __attribute__((vector_size(kLanes * 4)));  // two words a lane
typedef uint16_t u16w __attribute__((vector_size(kLanes * 4)));

// An unaligned load of any type.
template <class T>
VK_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
VK_INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

// Has `x` stored, and read back by its next uses.
template <class T>
VK_INLINE void in_memory(T& x) {
  asm("" : "+m"(x));
}

// What was read from memory is read again after this, and not kept in registers.
VK_INLINE void reload() { asm volatile("" ::: "memory"); }

// Subtracting +0 changes no value, -0 included, so the compiler emits just a broadcast.
VK_INLINE f32v splat(float x) { return x - f32v{}; }
VK_INLINE u32v splat_bits(uint32_t x) { return x + u32v{}; }

// The 32 bits at `from`, in every lane.
template <class Vector>
VK_INLINE Vector broadcast(const void* from) {
  return read<decltype(+Vector{}[0])>(from) - Vector{};
}

VK_INLINE f32v to_float(i32v x) { return __builtin_convertvector(x, f32v); }

VK_INLINE i32v lane_indices() {
  i32v indices = {};
  VK_UNROLL
  for (int i = 0; i < kLanes; ++i) indices[i] = i;
  return indices;
}

}  // namespace vk::VK_TIER
