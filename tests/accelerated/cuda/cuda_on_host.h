// Stands in for accelerated/cuda/csrc/launch.cuh, and runs the kernels' bodies as serial loops.
//
// Tasks run a step's cells in alternate directions, so a step that depends on their order shows.
// Shared memory starts as NaN, and has the size and the limit that it has on a GPU.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

#define VK_BODY inline
#define VK_STEP inline
#define VK_UNROLL
#define VK_NO_UNROLL

namespace vk {

constexpr int kMostSharedBytes = 48 << 10, kGuardBytes = 256, kPoison = 0xFF;
inline bool backwards = false;

template <class Step>
void for_each(int rows, int columns, Step step) {
  if (columns < 1) std::abort();  // the GPU's version divides by it
  for (int i = 0; i < rows * columns; ++i) {
    const int cell = backwards ? rows * columns - 1 - i : i;
    step(cell / columns, cell % columns);
  }
}

template <class Predicate>
bool all_of(int count, Predicate holds) {
  bool all = true;
  for (int i = 0; i < count; ++i) all &= holds(i);
  return all;
}

template <class Body>
int launch(const Body& body, int64_t tasks, int shared_bytes, void*) {
  alignas(16) static uint8_t shared[kMostSharedBytes + kGuardBytes];
  if (shared_bytes > kMostSharedBytes) return 1;
  for (int64_t task = 0; task < tasks; ++task) {
    std::memset(shared, kPoison, shared_bytes + kGuardBytes);
    backwards = !backwards;
    body(task, shared);
    for (int i = 0; i < kGuardBytes; ++i)
      if (shared[shared_bytes + i] != kPoison) return 1;
  }
  return 0;
}

inline const char* describe_error(int) { return "shared memory was overrun"; }

}  // namespace vk
