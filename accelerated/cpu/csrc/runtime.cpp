#include "runtime.h"

#include <cstdlib>
#include <cstring>

#include "abi.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace vk {
namespace {

struct Slot {
  void* data = nullptr;
  int64_t bytes = 0;
  ~Slot() { std::free(data); }
};

thread_local Slot slots[kScratchSlots];
thread_local bool poisoned = false;

}  // namespace

void* scratch_slot(int index, int64_t bytes) {
  Slot& slot = slots[index];
  bytes = (bytes / kCacheLine + 1) * kCacheLine;
  if (bytes > slot.bytes) {
    std::free(slot.data);
    slot.data = std::aligned_alloc(kCacheLine, bytes);
    slot.bytes = slot.data ? bytes : 0;
  }
  if (poisoned && slot.data) std::memset(slot.data, 0xFF, bytes);
  return slot.data;
}

}  // namespace vk

VK_EXPORT const char* vk_source_hash() { return VK_SOURCE_HASH; }

VK_EXPORT int64_t vk_replay(const vk::ReplayArgs* a, int64_t threads) {
  for (int64_t i = 0; i < a->count; ++i) {
    *a->reached = i;
    const auto entry = reinterpret_cast<int64_t (*)(const void*, int64_t)>(a->calls[2 * i]);
    if (const int64_t status = entry(reinterpret_cast<const void*>(a->calls[2 * i + 1]), threads))
      return status;
  }
  return vk::kOk;
}

// While on, this thread's scratch starts as NaN, so that reading it before writing it shows.
VK_EXPORT void vk_poison_scratch(int64_t on) { vk::poisoned = on; }

// Fills EAX, EBX, ECX and EDX of a CPUID leaf; zeros where the leaf or the instruction is absent.
VK_EXPORT void vk_cpuid([[maybe_unused]] int64_t leaf, [[maybe_unused]] int64_t subleaf,
                        uint32_t* words) {
  std::memset(words, 0, 4 * sizeof(uint32_t));
#if defined(__x86_64__)
  __get_cpuid_count(leaf, subleaf, words, words + 1, words + 2, words + 3);
#endif
}

// The register state that the operating system saves; 0 where XGETBV is not enabled.
VK_EXPORT int64_t vk_xcr0() {
#if defined(__x86_64__)
  uint32_t words[4];
  vk_cpuid(1, 0, words);
  if (words[2] & bit_OSXSAVE) {
    uint32_t low, high;
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
  }
#endif
  return 0;
}
