// The C ABI of the CUDA library, which adds to the CPU library's structs and follows their rules.
//
// An entry point takes its struct and a stream, and returns a cudaError_t. It only launches: it
// neither allocates nor waits. So it cannot report a bad index, and skips whatever has one.
#pragma once

#include "../../cpu/csrc/abi.h"

namespace vk {

// A tile of the widest heads just fits the shared memory that every kernel may have.
constexpr int64_t kWidestHead = 256;

struct KvGatherArgs : CacheArgs {
  void* key;
  void* value;
  const int64_t* slots;
  int64_t tokens;
  int64_t key_stride;
  int64_t value_stride;
};

struct KvCopyArgs : CacheArgs {
  const int64_t* sources;
  const int64_t* targets;
  int64_t count;
};

struct KvConvertArgs : CacheArgs {
  uint8_t* token_major;  // [count][block_size][kv_heads][slot_bytes]
  const int64_t* blocks;
  int64_t count;
};

}  // namespace vk
