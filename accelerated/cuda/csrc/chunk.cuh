// Eight elements of a vector, as floats, as 16-bit values and as packed codes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

#include "tile.cuh"

#define VK_EACH(i) \
  VK_UNROLL        \
  for (int i = 0; i < kChunkSize; ++i)

namespace vk {

constexpr float kLargestBf16 = 0x1.FEp127f, kLargestFp16 = 65504;

struct alignas(kWord) Chunk {
  float x[kChunkSize];
};

VK_STEP Chunk& chunk_of(const float* vector, int c) { return as<Chunk>(vector + c * kChunkSize); }

// One head of the call's keys or values: rows of 16-bit elements in global memory.
struct Vectors {
  uint8_t* data;
  int64_t stride;  // in bytes
  int aligned;

  Vectors(const void* start, int64_t elements, int64_t dim)
      : data(&as<uint8_t>(start)),
        stride(2 * elements),
        aligned(alignment(data, stride, 2 * dim)) {}

  VK_STEP uint8_t* row(const Tile& tile, int t) const {
    return data + (tile.first + t) * stride + 2 * tile.head * tile.shape.dim;
  }

  // Elements past the vector's end are zero.
  VK_STEP Chunk load(const Tile& tile, int t, int c) const {
    const uint16_t* from = &as<uint16_t>(row(tile, t)) + c * kChunkSize;
    Halves halves = {};
    if (aligned == kWord) {
      halves.word = as<uint4>(from);
    } else {
      VK_EACH(i) halves.bits[i] = c * kChunkSize + i < tile.shape.dim ? from[i] : 0;
    }
    Chunk chunk;
    if (tile.shape.cache.dtype == kBf16) {
      VK_EACH(i) chunk.x[i] = __bfloat162float(__nv_bfloat16_raw{halves.bits[i]});
    } else {
      VK_EACH(i) chunk.x[i] = __half2float(__half_raw{halves.bits[i]});
    }
    return chunk;
  }

  // Saturates; NaN stays.
  VK_STEP void store(const Tile& tile, int t, int c, const Chunk& chunk) const {
    const bool bf16 = tile.shape.cache.dtype == kBf16;
    const float largest = bf16 ? kLargestBf16 : kLargestFp16;
    Halves halves;
    VK_EACH(i) {
      const float x = fabsf(chunk.x[i]) > largest ? copysignf(largest, chunk.x[i]) : chunk.x[i];
      halves.bits[i] =
          bf16 ? __nv_bfloat16_raw(__float2bfloat16(x)).x : __half_raw(__float2half(x)).x;
    }
    uint16_t* to = &as<uint16_t>(row(tile, t)) + c * kChunkSize;
    if (aligned == kWord) {
      as<uint4>(to) = halves.word;
    } else {
      VK_EACH(i) if (c * kChunkSize + i < tile.shape.dim) to[i] = halves.bits[i];
    }
  }

 private:
  union Halves {
    uint4 word;
    uint16_t bits[kChunkSize];
  };
};

// Stores code_of(i) for each element of a chunk, little-endian, with zeros past the vector's end.
template <int kBits, class CodeOf>
VK_STEP void pack(const Tile& tile, const Part& part, int t, int c, CodeOf code_of) {
  uint64_t codes = 0;
  VK_EACH(i) if (c * kChunkSize + i < tile.shape.dim) codes |= uint64_t(code_of(i)) << i * kBits;
  uint8_t* to = tile.row(t) + part.codes_at + c * kBits;
  if constexpr (kBits == 8) as<uint64_t>(to) = codes;
  if constexpr (kBits == 4) as<uint32_t>(to) = codes;
  if constexpr (kBits == 3) to[0] = codes, to[1] = codes >> 8, to[2] = codes >> 16;
}

// value_of(code) for each element of a chunk, with zeros past the vector's end.
template <int kBits, class ValueOf>
VK_STEP Chunk unpack(const Tile& tile, const Part& part, int t, int c, ValueOf value_of) {
  const uint8_t* from = tile.row(t) + part.codes_at + c * kBits;
  uint64_t codes;
  if constexpr (kBits == 8) codes = as<uint64_t>(from);
  if constexpr (kBits == 4) codes = as<uint32_t>(from);
  if constexpr (kBits == 3) codes = from[0] | from[1] << 8 | from[2] << 16;
  Chunk chunk;
  VK_EACH(i) {
    const int code = codes >> i * kBits & ((1 << kBits) - 1);
    chunk.x[i] = c * kChunkSize + i < tile.shape.dim ? value_of(code) : 0;
  }
  return chunk;
}

VK_STEP __nv_bfloat16& parameter(const Tile& tile, const Part& part, int t, int index) {
  return as<__nv_bfloat16>(tile.row(t) + part.parameters_at + index * kParameterBytes);
}

}  // namespace vk
