// How a kernel's body runs on the GPU.
//
// A body is a series of steps, each a loop whose iterations are independent and which ends in a
// barrier. It knows nothing else of threads, so the tests can swap this file for serial loops.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define VK_BODY __host__ __device__ __forceinline__
#define VK_STEP __device__ __forceinline__
#define VK_UNROLL _Pragma("unroll")
#define VK_NO_UNROLL _Pragma("unroll 1")

namespace vk {

constexpr int kThreads = 256;

// Calls step(row, column) for each cell. Neighbouring threads take neighbouring columns.
template <class Step>
VK_STEP void for_each(int rows, int columns, Step step) {
  const int down = kThreads / columns, across = kThreads % columns;
  for (int row = threadIdx.x / columns, column = threadIdx.x % columns; row < rows;) {
    step(row, column);
    row += down;
    if ((column += across) >= columns) column -= columns, ++row;
  }
  __syncthreads();
}

// count is at most kThreads.
template <class Predicate>
VK_STEP bool all_of(int count, Predicate holds) {
  return __syncthreads_and(int(threadIdx.x) >= count || holds(threadIdx.x));
}

template <class Body>
__global__ void __launch_bounds__(kThreads) run(const __grid_constant__ Body body) {
  extern __shared__ uint4 shared[];
  body(blockIdx.x, reinterpret_cast<uint8_t*>(shared));
}

// Runs body(task, shared memory) for each task, one thread block each.
template <class Body>
int launch(const Body& body, int64_t tasks, int shared_bytes, void* stream) {
  if (tasks == 0) return cudaSuccess;
  if (tasks > INT32_MAX) return cudaErrorInvalidConfiguration;
  run<<<tasks, kThreads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(body);
  return cudaGetLastError();
}

inline const char* describe_error(int status) { return cudaGetErrorString(cudaError_t(status)); }

}  // namespace vk
