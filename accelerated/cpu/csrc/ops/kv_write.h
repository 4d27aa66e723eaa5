// Scatters keys and values into their pages (abi.h has the layout).
#pragma once

#include "core/threads.h"

namespace vk::VK_TIER {

inline int64_t kv_write(const KvWriteArgs& a, int threads) {
  for (int64_t t = 0; t < a.tokens; ++t)
    if (a.slots[t] < -1 || a.slots[t] >= a.num_blocks * a.block_size) return kBadIndex;
  const int64_t dim = a.head_dim, size = a.block_size;
  // Split by head: neighbouring tokens share the cache lines of a transposed key page.
  parallel_for(a.kv_heads, 2 * a.tokens * dim, threads, [&](int64_t head) {
    for (int64_t t = 0; t < a.tokens; ++t) {
      if (a.slots[t] < 0) continue;
      const int64_t block = a.slots[t] / size, offset = a.slots[t] % size;
      const auto* key = static_cast<const uint16_t*>(a.key) + t * a.key_stride + head * dim;
      const auto* value = static_cast<const uint16_t*>(a.value) + t * a.value_stride + head * dim;
      auto* page = static_cast<uint16_t*>(a.pages) + (block * a.kv_heads + head) * 2 * size * dim;
      for (int64_t i = 0; i < dim; ++i) page[i * size + offset] = key[i];
      std::memcpy(page + (size + offset) * dim, value, dim * sizeof(uint16_t));
    }
  });
  return kOk;
}

}  // namespace vk::VK_TIER
