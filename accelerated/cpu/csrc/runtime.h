// Services that every tier shares, compiled once for the baseline CPU.
#pragma once

#include <cstdint>

namespace vk {

constexpr int kScratchSlots = 16;
constexpr int64_t kCacheLine = 64;

// The calling thread's buffer number `slot`, grown to `bytes` and aligned to a cache line. It is
// kept between calls and its contents are undefined. Null if memory ran out.
void* scratch_slot(int slot, int64_t bytes);

}  // namespace vk
